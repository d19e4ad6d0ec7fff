"""Trains TTHF on stored pairs of frames."""

from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from torch import Tensor, nn

from edge_tad.arrays import Array
from edge_tad.errors import ManifestError
from edge_tad.networks.tthf import FINE_PROMPTS, GENERAL_PROMPTS, SHARPNESS, Tthf
from edge_tad.progress import OnProgress
from edge_tad.training.devices import fastest_precision
from edge_tad.training.frame_store import FrameStore
from edge_tad.training.resume import Progressing
from edge_tad.training.tthf_frozen import FrozenTthf
from edge_tad.training.tthf_loss import tthf_loss
from edge_tad.training.tthf_pairs import NO_PAIR, NORMAL

_WEIGHT_DECAY = 1e-4
_SAVE_EVERY_S = 120.0


@dataclass(frozen=True)
class Recipe:
    frozen: bool
    epochs: int
    batch: int
    rate: float
    pairs_a_clip: int | None


RECIPES = {
    "paper": Recipe(frozen=False, epochs=10, batch=128, rate=5e-6, pairs_a_clip=None),
    "frozen": Recipe(frozen=True, epochs=6, batch=64, rate=5e-5, pairs_a_clip=24),
}


class WholeTthf(nn.Module):
    """All of it trains but CLIP's image encoder, whose batch-norm statistics still follow the data."""

    def __init__(self, network: Tthf, store: FrameStore) -> None:
        super().__init__()
        self.network, self._store = network, store
        network.clip.visual.requires_grad_(False)

    def forward(self, lasts: Array) -> tuple[Tensor, Tensor, Tensor | float]:
        clip = self.network.clip
        pairs = torch.from_numpy(np.stack([self._store.run(last, 2) for last in lasts])).to(clip.logit_scale.device)
        text = clip.encode_text(self.network.tokens([*FINE_PROMPTS, *GENERAL_PROMPTS]))
        return *self.network(pairs[:, 0], pairs[:, 1], text)[:2], clip.logit_scale.exp().clamp(max=SHARPNESS)

    def finish(self) -> Tthf:
        return self.network


def train_tthf(
    network: Tthf, store: FrameStore, recipe: Recipe, device: torch.device, work: Path, on_progress: OnProgress
) -> Tthf:
    prompts = store.rows[:, 0].astype(np.int64) if len(store.rows) else np.zeros(0, np.int64)
    pairs = np.flatnonzero(prompts != NO_PAIR)
    if len(set(prompts[pairs] == NORMAL)) < 2:
        raise ManifestError(
            "the clips give no frames of an accident, or none of normal driving, and training needs both"
        )
    network.to(device)
    model = (
        FrozenTthf(network, store, work / "features.bin", on_progress) if recipe.frozen else WholeTthf(network, store)
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.Adam(trained, recipe.rate, weight_decay=_WEIGHT_DECAY, fused=True)
    run, saved_at = Progressing(work / "state.pt", model.train(), optimiser), monotonic()
    steps = max(1, len(pairs) // recipe.batch)
    for step in range(run.step, steps * recipe.epochs):
        torch.manual_seed(step)
        lasts = np.array_split(np.random.default_rng(step // steps).permutation(pairs), steps)[step % steps]
        with fastest_precision(device):
            fine, general, sharpness = model(lasts)
        optimiser.zero_grad()
        torch.autograd.backward(tthf_loss(fine, general, torch.from_numpy(prompts[lasts]).to(device), sharpness))
        optimiser.step()
        if monotonic() - saved_at > _SAVE_EVERY_S or step + 1 == steps * recipe.epochs:
            run.save(step + 1)
            saved_at = monotonic()
        on_progress("Training", (step + 1) / (steps * recipe.epochs))
    return model.finish().cpu().eval()
