"""Which scenes the built-in detectors may learn from. The rest are kept for reporting accuracy."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from edge_tad.evaluation.manifest import Clip

_HELD_OUT_SHARE = 1 / 3
_DOMINANT_CLIPS = 5  # a scene with more clips would outweigh all the other held-out scenes
_CLIPS_A_SCENE = 12  # more of one view teaches little


def split(clips: Sequence[Clip]) -> tuple[list[Clip], list[Clip]]:
    """The clips to fit on, and the held-out ones: a third of the scenes of each camera and kind, drawn by hash."""
    sizes = Counter(clip.scene for clip in clips)
    groups = defaultdict(set)
    for clip in clips:
        groups[clip.camera, clip.crash is None].add(clip.scene)
    held_out: set[str] = set()
    for scenes in groups.values():
        eligible = [scene for scene in scenes if sizes[scene] <= _DOMINANT_CLIPS]
        eligible.sort(key=lambda scene: hashlib.sha256(scene.encode()).digest())
        held_out.update(eligible[: round(len(scenes) * _HELD_OUT_SHARE)])
    return [clip for clip in clips if clip.scene not in held_out], [clip for clip in clips if clip.scene in held_out]


def thinned(clips: Sequence[Clip]) -> list[Clip]:
    """At most a dozen clips of each scene, evenly spread."""
    sizes, seen = Counter(clip.scene for clip in clips), Counter[str]()
    chosen = []
    for clip in clips:
        if seen[clip.scene] % -(-sizes[clip.scene] // _CLIPS_A_SCENE) == 0:
            chosen.append(clip)
        seen[clip.scene] += 1
    return chosen
