"""Names the extra that a command lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

from edge_tad.errors import EdgeTadError

_OPTIONAL = (
    "can",
    "cantools",
    "distributed",
    "onnx",
    "open_clip",
    "safetensors",
    "torch",
    "torchvision",
    "ultralytics",
)


@contextmanager
def needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (name := (error.name or "").partition(".")[0]) not in _OPTIONAL:
            raise
        raise EdgeTadError(
            f'this needs {name}: in the folder of edge-tad\'s source, run `pip install ".[{extra}]"`'
        ) from None
