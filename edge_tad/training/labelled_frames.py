"""Runs the teacher over clips, and keeps the frames and labels on disk."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from edge_tad.arrays import Array
from edge_tad.device import cores
from edge_tad.evaluation.manifest import Clip
from edge_tad.files import written_whole
from edge_tad.road_users.small import Backdrop
from edge_tad.training.teacher import Teacher, labels_along_tracks, labels_of_stills
from edge_tad.video.file import VideoFile
from edge_tad.video.frame import Frame, Framer
from edge_tad.video.recording import Shot
from edge_tad.video.sampling import slot

_FRAMES_A_CLIP = 350  # more of one view teaches little
_DASHCAM_STEP = 10  # dashcam frames serve as stills, for their many backgrounds


@dataclass(frozen=True)
class LabelledClip:
    scene: str
    still: bool
    planes: Array  # uint8 (frames, 3, h, w)
    labels: Array  # (n, 6): frame, left, top, right, bottom, kind


def label_clips(clips: Sequence[Clip], yolox: Path, cache: Path) -> list[LabelledClip]:
    cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(lambda clip: _labelled(clip, yolox, cache), clips))


def frames_of(path: Path) -> Iterator[Frame]:
    """The first frame of each slot, whatever it shows."""
    framer, last = Framer(), None
    for shot in VideoFile(path).read():
        if isinstance(shot, Shot) and slot(shot.time_ns) != last:
            last = slot(shot.time_ns)
            yield framer.frame(shot.picture, shot.time_ns / 1e9)


def _labelled(clip: Clip, yolox: Path, cache: Path) -> LabelledClip:
    still = clip.camera == "dashcam"
    stored = cache / f"{hashlib.sha256(clip.path.read_bytes() + yolox.read_bytes()).hexdigest()[:20]}.npz"
    if not stored.exists():
        teacher, backdrop = Teacher(yolox), Backdrop()
        planes, found = [], []
        for frame in islice(frames_of(clip.path), 0, _FRAMES_A_CLIP, _DASHCAM_STEP if still else 1):
            planes.append((Backdrop() if still else backdrop).planes(frame.gray))
            found.append(teacher.look(frame))
        labels = [labels_of_stills(users) for users in found] if still else labels_along_tracks(found)
        rows = np.concatenate([np.insert(rows, 0, index, axis=1) for index, rows in enumerate(labels)])
        with written_whole(stored) as partial:
            np.savez(partial, planes=np.stack(planes), labels=rows)
    with np.load(stored) as arrays:
        return LabelledClip(clip.scene, still, arrays["planes"], arrays["labels"].astype(np.float32))
