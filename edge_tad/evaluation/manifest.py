"""Our own table of labelled clips."""

import csv
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from edge_tad.bundle.manifest import Camera
from edge_tad.errors import ManifestError
from edge_tad.evaluation.tables import plain_name, read_rows

Category = Literal["vehicle", "pedestrian", "obstacle", "out_of_control", "unknown"]
_REQUIRED = ("file", "camera", "kind", "scene")
_FRAMES = ("start_frame", "impact_frame", "end_frame")
_OPTIONAL = (*_FRAMES, "ego_involved", "category")
_YES, _NO = ("1", "1.0", "yes", "y", "true"), ("0", "0.0", "no", "n", "false")
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:[.,]00?)?")  # a column with blanks comes back from pandas as 12.0


@dataclass(frozen=True)
class CrashLabel:
    """Frames counted from 0, the end included."""

    start_frame: int
    impact_frame: int
    end_frame: int
    ego: bool = True  # whether the filming vehicle is in it
    category: Category = "unknown"

    def __post_init__(self) -> None:
        if not self.start_frame <= self.impact_frame <= self.end_frame:
            raise ManifestError("the frames of the start, the impact and the end should be in that order")


@dataclass(frozen=True)
class Clip:
    path: Path
    camera: str
    scene: str
    crash: CrashLabel | None
    fps: float | None = None  # of a folder of frames, where its data set fixes that


def manifest_clips(text: str, folder: Path) -> list[Clip]:
    seen: set[Path] = set()

    def clip(row: dict[str, str]) -> Clip:
        if (path := folder / row["file"].replace("\\", "/")) in seen:
            raise ManifestError(f"{path.name} is listed twice")
        seen.add(path)
        crash = _label(row) if _choice(row, "kind", ("crash", "normal")) == "crash" else None
        return Clip(path, _choice(row, "camera", get_args(Camera)), row["scene"].casefold(), crash)

    return read_rows(text, _REQUIRED, _OPTIONAL, clip)


def write_manifest(clips: Sequence[Clip], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_REQUIRED + _OPTIONAL)
        for clip in clips:
            kind, label = ("crash", astuple(clip.crash)) if clip.crash else ("normal", ("",) * len(_OPTIONAL))
            writer.writerow([clip.path.resolve(), clip.camera, kind, clip.scene, *label])


def frame_number(row: dict[str, str], name: str) -> int:
    if not (match := _WHOLE_NUMBER.fullmatch(row.get(name, ""))):
        raise ManifestError(f"{name} is {row.get(name, '')!r}, and should be a whole number, in digits alone")
    return int(match[1])


def _label(row: dict[str, str]) -> CrashLabel:
    start, impact, end = (frame_number(row, name) for name in _FRAMES)
    ego = not row.get("ego_involved") or _choice(row, "ego_involved", _YES + _NO) in _YES
    category: Category = _choice(row, "category", get_args(Category)) if row.get("category") else "unknown"
    return CrashLabel(start, impact, end, ego, category)


def _choice(row: dict[str, str], name: str, allowed: Sequence[str]) -> Any:
    if (value := plain_name(row[name])) not in allowed:
        raise ManifestError(f"{name} is {row[name]!r}, and should be one of {', '.join(allowed)}")
    return value
