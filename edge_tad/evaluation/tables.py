"""Reads a table as a spreadsheet or a person saves it."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from edge_tad.errors import ManifestError

T = TypeVar("T")
_MAX_BYTES = 64_000_000
_LINES_ABOVE_HEADER = 100


@contextmanager
def reading(path: Path) -> Iterator[str]:
    """The file's text. Errors inside the block get its path."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ManifestError(f"it is past the limit of {_MAX_BYTES // 1_000_000} MB")
        yield path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ManifestError(f"{path}: it is not UTF-8 text; save it as CSV UTF-8") from None
    except (ManifestError, csv.Error) as error:
        raise ManifestError(f"{path}: {error}") from None


def has_columns(text: str, wanted: Sequence[str]) -> bool:
    return any(set(wanted) <= set(names) for _, _, names in _headers(text))


def read_rows(
    text: str, required: Sequence[str], optional: Sequence[str], make: Callable[[dict[str, str]], T]
) -> list[T]:
    above, delimiter, names = min(
        _headers(text), key=lambda header: len(set(required) - set(header[2])), default=(0, ",", [])
    )
    if missing := [name for name in required if name not in names]:
        raise ManifestError(f"the header has no column named {', '.join(missing)}")
    if twice := [name for name in (*required, *optional) if names.count(name) > 1]:
        raise ManifestError(f"line {above}: there are two columns named {twice[0]}")
    reader = csv.reader(io.StringIO(text).readlines()[above:], delimiter=delimiter, skipinitialspace=True)
    made = []
    for cells in reader:
        row = dict(zip(names, (cell.strip() for cell in cells), strict=False))
        if not any(row.values()) or [plain_name(cell) for cell in cells] == names:
            continue
        try:
            if empty := [name for name in required if not row.get(name)]:
                raise ManifestError(f"{empty[0]} is empty")
            made.append(make(row))
        except ManifestError as error:
            raise ManifestError(f"line {above + reader.line_num}: {error}") from None
    return made


def plain_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _headers(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each way to read one of the first lines as the header: its number, the separator, and the columns' names."""
    for number, line in enumerate(text.split("\n", _LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            yield number, delimiter, [plain_name(cell) for cell in cells]
