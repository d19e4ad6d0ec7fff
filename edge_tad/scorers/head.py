"""The small classifier that weighs a scorer's cues."""

from collections.abc import Sequence

import numpy as np

from edge_tad.arrays import Array
from edge_tad.scorers.loading import Loader
from edge_tad.video.canvas import HEIGHT, WIDTH


class Head:
    """A bundle names the cues that its head takes, so a scorer can gain cues and still run older bundles."""

    def __init__(self, loader: Loader, offered: Sequence[str]) -> None:
        bundle = loader.bundle
        asked = bundle.manifest.preprocessing
        if (asked.width, asked.height, asked.pixel_format) != (WIDTH, HEIGHT, "gray"):
            raise bundle.error(f"its scorer works on gray frames of {WIDTH} x {HEIGHT}, and on no others")
        if unknown := [cue for cue in asked.cues if cue not in offered]:
            raise bundle.error(f"it needs the cue {unknown[0]!r}, which this release lacks: upgrade edge-tad")
        self._columns = [offered.index(cue) for cue in asked.cues]
        self._runner = loader.head()
        if (taken := self._runner.inputs[0].shape[-1]) != len(asked.cues):
            raise bundle.error(f"it lists {len(asked.cues)} cues, and its head takes {taken}")

    def weigh(self, cues: Array) -> Array:
        """One strength for each row of `cues`."""
        return self._runner.run(np.ascontiguousarray(cues[:, self._columns], np.float32))[0].ravel()
