"""Reads a table of labelled clips, as a spreadsheet or a person saves it."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from edge_tad.errors import ManifestError

CAMERAS = ("dashcam", "fixed")
_REQUIRED = ("file", "camera", "kind", "scene")
_FRAMES = ("start_frame", "impact_frame", "end_frame")
_MAX_BYTES = 64_000_000
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:[.,]00?)?")  # a column with blanks comes back from pandas as 12.0


@dataclass(frozen=True)
class CrashLabel:
    """Frames counted from 0, the end included."""

    start_frame: int
    impact_frame: int
    end_frame: int


@dataclass(frozen=True)
class Clip:
    path: Path
    camera: str
    scene: str
    crash: CrashLabel | None


def read_manifest(path: Path) -> list[Clip]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ManifestError(f"it is past the limit of {_MAX_BYTES // 1_000_000} MB")
        return _clips(path.read_text(encoding="utf-8-sig"), path.parent)
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ManifestError(f"{path}: it is not UTF-8 text; save it as CSV UTF-8") from None
    except (ManifestError, csv.Error) as error:
        raise ManifestError(f"{path}: {error}") from None


def _clips(text: str, folder: Path) -> list[Clip]:
    lines = io.StringIO(text).readlines()
    above, delimiter, names = _header(lines)
    reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True)
    clips: dict[Path, Clip] = {}
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if not any(cells) or [_column(cell) for cell in cells] == names:
            continue
        try:
            clip = _clip(dict(zip(names, cells, strict=False)), folder)
            if clip.path in clips:
                raise ManifestError(f"{clip.path.name} is listed twice")
        except ManifestError as error:
            raise ManifestError(f"line {above + reader.line_num}: {error}") from None
        clips[clip.path] = clip
    if not clips:
        raise ManifestError("it lists no clips")
    return list(clips.values())


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """How many lines come before the first row, the separator, and the columns' names."""
    missing = list(_REQUIRED)
    for index, line in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            names = [_column(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            missing = min(missing, [name for name in _REQUIRED if name not in names], key=len)
            if not missing:
                if twice := [name for name in _REQUIRED + _FRAMES if names.count(name) > 1]:
                    raise ManifestError(f"line {index + 1}: there are two columns named {twice[0]}")
                return index + 1, delimiter, names
    raise ManifestError(f"the header has no column named {', '.join(missing)}")


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _clip(row: dict[str, str], folder: Path) -> Clip:
    if empty := [name for name in _REQUIRED if not row.get(name)]:
        raise ManifestError(f"{empty[0]} is empty")
    camera, kind = row["camera"].lower(), row["kind"].lower()
    if camera not in CAMERAS:
        raise ManifestError(f"camera is {row['camera']!r}, and should be dashcam or fixed")
    if kind not in ("crash", "normal"):
        raise ManifestError(f"kind is {row['kind']!r}, and should be crash or normal")
    crash = CrashLabel(*(_frame_number(row, name) for name in _FRAMES)) if kind == "crash" else None
    if crash and not crash.start_frame <= crash.impact_frame <= crash.end_frame:
        raise ManifestError("start_frame, impact_frame and end_frame should be in that order")
    return Clip(folder / row["file"].replace("\\", "/"), camera, row["scene"].casefold(), crash)


def _frame_number(row: dict[str, str], name: str) -> int:
    if not (match := _WHOLE_NUMBER.fullmatch(row.get(name, ""))):
        raise ManifestError(f"{name} is {row.get(name, '')!r}; a crash needs a frame number there, in digits alone")
    return int(match[1])
