"""The vehicles that a fixed camera is following, at one frame."""

from dataclasses import dataclass

from edge_tad.arrays import Array


@dataclass(frozen=True)
class Traffic:
    ids: Array  # (n,); they start again after a break in the video
    boxes_xyxy: Array  # (n, 4), on the canvas
    velocities: Array  # (n, 2), in each one's own sizes a second, with the camera's shake taken out
    levels: Array  # the frame's `blur_levels`
    offset: Array  # (2,): how far wind has pushed the picture since the last break
