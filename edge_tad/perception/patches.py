"""Compares road users' patches between frames: to find where each went, and what has changed in its place."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from edge_tad.arrays import Array, gradient_matrix
from edge_tad.video.pictures import HEIGHT

_SIDE = 10  # samples across a patch
_REACH = 5  # samples that it may be off the prediction
_SPAN = 2 * _REACH + 1
_COVER = 0.85  # of a box: its rim is mostly road
_SHIFTS = np.arange(-_REACH, _REACH + 1)
_AXIS = np.arange(_SIDE + 2 * _REACH, dtype=np.float32) - (_SIDE - 1) / 2 - _REACH
_SCALE_RADIUS = 3.0  # samples from the centre, where a change of scale is measured like a shift
_RADII = _AXIS[_REACH:-_REACH] / _SCALE_RADIUS
_BELL = np.exp(-0.5 * (_AXIS[_REACH:-_REACH] / (0.4 * _SIDE)) ** 2)
_MASK = (np.outer(_BELL, _BELL) / _BELL.sum() ** 2).astype(np.float32)
_BAND = np.stack([np.pad(_BELL / _BELL.sum(), (shift, _SPAN - 1 - shift)) for shift in range(_SPAN)]).astype(np.float32)
_WIDE = len(_AXIS)
# The flat index of each sample in a strip as wide as a patch: (shift across, row, column).
_STRIPS = np.arange(_SPAN)[:, None, None] + np.arange(_WIDE)[:, None] * _WIDE + np.arange(_SIDE)
_ROW_SHIFTS = np.stack([np.eye(_WIDE, _SIDE, -shift, np.float32).ravel() for shift in range(_SPAN)])
_GRADIENT = gradient_matrix(_SIDE)
_SOFT_PITCH, _SOFTEST_PITCH = 1.8, 4.0  # pixels between samples, from which a more blurred level is sampled
_MOST_GAIN = 2.0  # that automatic exposure may put between two looks at one thing
_LEAST_ERROR = 4.0  # squared grey levels: sensor noise
_NEW_SPREAD = 0.35  # of a patch's own standard deviation: a sample that changes by this and the next is new
_NEW_LEVELS = 4.2  # grey levels
# A far match must be better than a near one by this factor.
_DETOUR = (1 + 0.02 * (_SHIFTS[:, None] ** 2 + _SHIFTS**2)).astype(np.float32)


@dataclass(frozen=True)
class Matches:
    steps: Array  # (n, 2): how far each patch moved, in pixels
    mismatch: Array  # (n,): the error of the best match over the patch's own variance; near 0 for a rigid move
    growth: Array  # (n,): the share by which each patch grew


@dataclass(frozen=True)
class Snapshot:
    """A frame, as later ones are compared with it."""

    number: int  # since the last break
    levels: Array  # its `blur_levels`
    offset: Array  # (2,): how far the camera's own turning has pushed the picture since the last break
    brightness: float  # its mean grey level


def blur_levels(gray: Array) -> Array:
    """The frame at three blurs, one under another, so that large patches can be sampled sparsely."""
    soft = cv2.blur(gray, (3, 3))
    return np.concatenate([gray, soft, cv2.blur(soft, (5, 5))])


def follow(last: Array, current: Array, boxes_xyxy: Array, predicted_steps: Array) -> Matches:
    """`last` and `current` come from `blur_levels`, and the boxes lie in `last`."""
    count = len(boxes_xyxy)
    centres, pitch = _grid(boxes_xyxy)
    before, around = _sample((last, current), np.array([centres, centres + predicted_steps]), pitch, _AXIS)
    patches = before[:, _REACH:-_REACH, _REACH:-_REACH]
    means = (patches * _MASK).sum(axis=(1, 2), keepdims=True)
    patches = patches - means
    around -= means
    variance = (patches**2 * _MASK).sum(axis=(1, 2))
    # The cross-correlation at every shift: first each row of a strip with each row of the patch, and then their sums.
    strips = around.reshape(count, -1).take(_STRIPS, axis=1)
    by_rows = strips.reshape(count, -1, _SIDE) @ (patches * _MASK).transpose(0, 2, 1)
    products = _ROW_SHIFTS @ by_rows.reshape(count, _SPAN, -1).transpose(0, 2, 1)
    errors = np.maximum(_BAND @ around**2 @ _BAND.T - 2 * products + variance[:, None, None], 0)

    each = np.arange(count)
    rows, columns = np.divmod(((errors + _LEAST_ERROR) * _DETOUR).reshape(count, -1).argmin(axis=1), _SPAN)
    steps = predicted_steps + (np.stack([columns, rows], axis=1) - _REACH) * pitch
    # One Gauss-Newton step takes the match between the samples, and finds the change of scale.
    found = strips[each[:, None], columns[:, None], rows[:, None] + np.arange(_SIDE)]
    across = (found + patches) @ _GRADIENT.T
    down = _GRADIENT @ (found + patches)
    slopes = np.stack([across, down, across * _RADII + down * _RADII[:, None]], axis=1).reshape(count, 3, -1) / 2
    weighted = slopes * _MASK.ravel()
    pull = weighted @ (patches - found).reshape(count, -1, 1)
    fine = np.clip(np.linalg.solve(weighted @ slopes.transpose(0, 2, 1) + np.eye(3), pull), -0.7, 0.7)
    rest = np.maximum(errors[each, rows, columns] - (fine * pull).sum(axis=(1, 2)), 0)
    return Matches(
        steps + fine[:, :2, 0] * pitch,
        (rest + _LEAST_ERROR) / (variance + _LEAST_ERROR),
        fine[:, 2, 0] / _SCALE_RADIUS,
    )


def patch_distance(now: Snapshot, boxes_xyxy: Array, earlier: Sequence[Snapshot]) -> Array:
    """The mismatch of each box with the same place in each earlier frame: (earlier, n)."""
    patches = _same_places(now, boxes_xyxy, earlier)
    patches -= (patches * _MASK).sum(axis=(2, 3), keepdims=True)
    variances: Array = (patches**2 * _MASK).sum(axis=(2, 3))
    variance = variances[0]
    gains = np.clip(np.sqrt((variance + _LEAST_ERROR) / (variances[1:] + _LEAST_ERROR)), 1 / _MOST_GAIN, _MOST_GAIN)
    errors: Array = ((patches[1:] * gains[..., None, None] - patches[0]) ** 2 * _MASK).sum(axis=(2, 3))
    return errors / (variance + 10 * _LEAST_ERROR)


def new_shares(now: Snapshot, boxes_xyxy: Array, earlier: Sequence[Snapshot], counts: Array) -> Array:
    """The share of each box that shows what its place did in none of the earlier frames that `counts` (n, earlier).

    It goes sample by sample, as passing traffic changes some of a pole's or a wall's patch in every frame.
    """
    patches = _same_places(now, boxes_xyxy, earlier)
    gains = np.clip([(now.brightness + 1) / (each.brightness + 1) for each in earlier], 1 / _MOST_GAIN, _MOST_GAIN)
    changes = np.abs(patches[1:] * gains[:, None, None, None] - patches[0])
    least = changes.min(axis=0, where=counts.T[..., None, None], initial=np.inf)
    deviations = patches[0] - (patches[0] * _MASK).sum(axis=(1, 2), keepdims=True)
    spread = np.sqrt((deviations**2 * _MASK).sum(axis=(1, 2), keepdims=True))
    return ((least > _NEW_SPREAD * spread + _NEW_LEVELS) * _MASK).sum(axis=(1, 2))


def _same_places(now: Snapshot, boxes_xyxy: Array, earlier: Sequence[Snapshot]) -> Array:
    """The patches in the boxes now, and then wherever those places lay in each earlier frame."""
    centres, pitch = _grid(boxes_xyxy)
    views = now, *earlier
    shifts = np.array([each.offset - now.offset for each in views])
    return _sample([each.levels for each in views], centres + shifts[:, None], pitch, _AXIS[_REACH:-_REACH])


def _grid(boxes_xyxy: Array) -> tuple[Array, Array]:
    """The centre of each box, and the pixels between its samples."""
    sides = boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]
    return boxes_xyxy[:, :2] + sides / 2, np.maximum(sides * _COVER / _SIDE, 0.7)


def _sample(views: Sequence[Array], centres: Array, pitch: Array, axis: Array) -> Array:
    """From each of some frames' `blur_levels`, a square of samples around each of its centres (views, n, 2)."""
    shape = *centres.shape[:2], len(axis), len(axis)
    mean_pitch = pitch.sum(axis=1, keepdims=True) / 2
    level_tops = (mean_pitch >= _SOFT_PITCH) * HEIGHT + (mean_pitch >= _SOFTEST_PITCH) * HEIGHT
    lines = centres[..., None] - 0.5 + pitch[..., None] * axis
    across, down = np.empty((2, *shape), np.float32)
    across[:] = lines[:, :, 0, None]
    down[:] = (lines[:, :, 1].clip(0, HEIGHT - 1) + level_tops)[..., None]
    maps = zip(views, across.reshape(*shape[:2], -1), down.reshape(*shape[:2], -1), strict=True)
    samples = [cv2.remap(*each, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE) for each in maps]
    return np.array(samples, np.float32).reshape(shape)
