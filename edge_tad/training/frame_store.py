"""Frames on disk, ready for a network, so that memory does not grow with the training set."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from edge_tad.arrays import Array
from edge_tad.files import written_whole


class FrameStore:
    """Each frame comes with a row of numbers, whose meaning is the writer's."""

    def __init__(self, path: Path, side: int, frames: Iterable[tuple[Array, tuple[float, ...]]]) -> None:
        """`frames` is read only if an earlier run did not finish writing them."""
        self._path, self._shape = path, (side, side, 3)
        if not (index := path.with_suffix(".npy")).exists():
            with path.open("wb") as file:
                rows = []
                for image, row in frames:
                    file.write(image.tobytes())
                    rows.append(row)
            if not rows:
                path.unlink()
                self.rows: Array = np.zeros((0, 0))
                return
            with written_whole(index) as partial:
                np.save(partial, np.array(rows, float))
        self.rows = np.load(index)

    def run(self, last: int, length: int) -> Array:
        """uint8 (length, side, side, 3), ending with the frame at `last`."""
        size = int(np.prod(self._shape))
        return np.fromfile(self._path, np.uint8, length * size, offset=(last + 1 - length) * size).reshape(
            -1, *self._shape
        )
