"""Fits the dashcam head."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch.nn import functional

from edge_tad.arrays import Array
from edge_tad.networks.heads import DashcamHead
from edge_tad.scorers.dashcam.scorer import CALM, smoothed
from edge_tad.training.replays import Replay

_CRASH_S = 1.0  # after the impact
_LEAD_IN_WEIGHT = 2.0  # the seconds before a crash are the best negatives: the same camera and compression
_DECAY = 0.013  # strong, because the frames of one clip are near copies of each other


def fit(replays: Sequence[Replay[Array]]) -> DashcamHead:
    rows, labels, weights = [], [], []
    for replay in replays:
        crash = replay.after_impact(_CRASH_S)
        used = crash | replay.normal
        rows.append(np.array(replay.cues)[used])
        labels.append(crash[used])
        weights.append(np.where(crash | (replay.crash is None), 1, _LEAD_IN_WEIGHT)[used])
    trends, wanted, weight = (torch.tensor(np.concatenate(part)).float() for part in (rows, labels, weights))
    head = DashcamHead(trends)
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        total = functional.binary_cross_entropy_with_logits(head(trends)[:, 0], wanted, weight)
        total = total + _DECAY * head.linear.weight.square().sum()
        torch.autograd.backward(total)
        return total

    optimiser.step(loss)  # type: ignore[no-untyped-call]
    return head


def strengths(replay: Replay[Array], weigh: Callable[[Array], Array]) -> Array:
    return np.array(list(accumulate(weigh(np.array(replay.cues)).tolist(), smoothed, initial=CALM))[1:])
