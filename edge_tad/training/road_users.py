"""Trains the small road-user detector on the teacher's labels."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from edge_tad.networks.road_users import RoadUserNet
from edge_tad.training.crops import Crops
from edge_tad.training.devices import fastest_precision
from edge_tad.training.labelled_frames import LabelledClip
from edge_tad.training.resume import Progressing

_BATCH, _PEAK_RATE, _WARM_UP_STEPS, _SAVE_STEPS = 32, 3e-3, 200, 250
_log = logging.getLogger(__name__)


def train_road_users(clips: Sequence[LabelledClip], steps: int, checkpoint: Path) -> RoadUserNet:
    """Carries on from `checkpoint` when it exists."""
    torch.manual_seed(0)
    network = RoadUserNet().to(memory_format=torch.channels_last)
    kernels = [weight for weight in network.parameters() if weight.ndim > 1]
    others = [weight for weight in network.parameters() if weight.ndim == 1]
    optimiser = torch.optim.AdamW(kernels, weight_decay=0.05)
    optimiser.add_param_group({"params": others, "weight_decay": 0})
    run = Progressing(checkpoint, network, optimiser)
    crops, total = Crops(clips, seed=run.step), 0.0
    for step in range(run.step + 1, steps + 1):
        for group in optimiser.param_groups:
            group["lr"] = _PEAK_RATE * min(step / _WARM_UP_STEPS, 0.505 + 0.495 * math.cos(math.pi * step / steps))
        planes, *targets = map(torch.from_numpy, crops.batch(_BATCH))
        with fastest_precision(torch.device("cpu")):
            cells = network(planes.permute(0, 3, 1, 2))
        loss = _loss(cells.float(), *targets)
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5.0)
        optimiser.step()
        total += loss.item()
        if step % _SAVE_STEPS == 0 or step == steps:
            _log.info("road users: step %d of %d, loss %.3f", step, steps, total / (step - run.step))
            run.save(step)
            total = 0.0
    trained: RoadUserNet = network.eval()
    return trained


def _loss(cells: Tensor, heat: Tensor, false_cost: Tensor, edges: Tensor, box_cost: Tensor) -> Tensor:
    """A focal loss on the centres, and generalised IoU on the boxes around them."""
    logits, centres = cells[:, :2], heat == 1
    chance = logits.sigmoid()
    missed = -functional.logsigmoid(logits) * (1 - chance) ** 2
    false = -functional.logsigmoid(-logits) * chance**2 * (1 - heat) ** 4 * false_cost[:, None]
    centre_loss = torch.where(centres, missed, false).sum() / centres.sum().clamp(min=1)

    batch, rows, columns = box_cost.nonzero(as_tuple=True)
    reach, wanted = cells[batch, 2:, rows, columns].clamp(max=5).exp(), edges[batch, :, rows, columns]
    middle = torch.stack([columns, rows], dim=1) + 0.5
    low, high = middle - reach[:, :2], middle + reach[:, 2:]
    shared = (torch.minimum(high, wanted[:, 2:]) - torch.maximum(low, wanted[:, :2])).clamp(min=0).prod(1)
    union = (high - low).prod(1) + (wanted[:, 2:] - wanted[:, :2]).prod(1) - shared
    hull = (torch.maximum(high, wanted[:, 2:]) - torch.minimum(low, wanted[:, :2])).prod(1)
    cost = box_cost[batch, rows, columns]
    return centre_loss + 3 * ((2 - shared / union - union / hull) * cost).sum() / cost.sum().clamp(min=1)
