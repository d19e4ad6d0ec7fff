"""Writes one JSON object a line."""

import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO


def write_line(record: Mapping[str, object], file: TextIO) -> None:
    print(json.dumps(record, allow_nan=False), file=file, flush=True)


def append_line(path: Path, record: Mapping[str, object]) -> None:
    """The file is opened each time, so it may be rotated. A line that a full disk cut short is taken out again."""
    with path.open("ab", buffering=0) as file:
        size, line = file.tell(), f"{json.dumps(record, allow_nan=False)}\n".encode()
        if file.write(line) < len(line):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.fsync(file.fileno())
