"""Estimates, each with its 95 % interval."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from edge_tad.arrays import Array

T = TypeVar("T")
_Z, _TAIL = 1.959964, 0.025
_RESAMPLES = 400


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float | None  # None when a single scene leaves nothing to resample
    high: float | None


def proportion(hits: int, trials: int) -> Estimate | None:
    """Wilson's interval."""
    if not trials:
        return None
    middle = (hits + _Z**2 / 2) / (trials + _Z**2)
    reach = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4) / (trials + _Z**2)
    return Estimate(hits / trials, max(middle - reach, 0), min(middle + reach, 1))


def rate(count: int, hours: float) -> Estimate | None:
    """The exact Poisson interval."""
    if hours <= 0:
        return None
    low = _poisson_mean(count - 1, 1 - _TAIL) if count else 0
    return Estimate(count / hours, low / hours, _poisson_mean(count, _TAIL) / hours)


def _poisson_mean(count: int, chance: float) -> float:
    """The mean at which `count` or fewer has this chance."""
    counts = np.arange(count + 1)
    log_factorials = np.cumsum(np.log(np.maximum(counts, 1)))
    low, high = 0.0, 2.0 * count + 10
    for _ in range(50):
        mean = (low + high) / 2
        too_low = np.exp(counts * math.log(mean) - mean - log_factorials).sum() > chance
        low, high = (mean, high) if too_low else (low, mean)
    return low


def resampled(scenes: Sequence[T], statistic: Callable[[Sequence[T]], float | None]) -> Estimate | None:
    """A bootstrap over whole scenes, since the clips of one camera are not independent."""
    if not scenes or (value := statistic(scenes)) is None:
        return None
    if len(scenes) == 1:
        return Estimate(value, None, None)
    draws = np.random.default_rng(0).integers(len(scenes), size=(_RESAMPLES, len(scenes)))
    values = [found for draw in draws if (found := statistic([scenes[index] for index in draw])) is not None]
    return Estimate(value, *map(float, np.quantile(values, [_TAIL, 1 - _TAIL])))


def auc(scenes: Sequence[tuple[Array, Array]]) -> Estimate | None:
    """The chance that a positive frame outscores a negative one. Each scene is its scores and its labels."""
    if not scenes:
        return None
    ranks = np.unique(np.concatenate([scores for scores, _ in scenes]), return_inverse=True)[1]
    labels = np.concatenate([labels for _, labels in scenes]).astype(bool)
    owners = np.repeat(np.arange(len(scenes)), [len(scores) for scores, _ in scenes])

    def area(drawn: Sequence[int]) -> float | None:
        weights = np.bincount(drawn, minlength=len(scenes))[owners]
        positive, negative = np.bincount(ranks, weights * labels), np.bincount(ranks, weights * ~labels)
        pairs = positive.sum() * negative.sum()
        return float(positive @ (np.cumsum(negative) - negative / 2) / pairs) if pairs else None

    return resampled(range(len(scenes)), area)
