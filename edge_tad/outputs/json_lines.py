"""Writes one JSON object a line."""

import json
from collections.abc import Mapping
from typing import TextIO


def write_line(record: Mapping[str, object], file: TextIO) -> None:
    print(json.dumps(record, allow_nan=False), file=file, flush=True)
