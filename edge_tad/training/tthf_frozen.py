"""TTHF with its towers frozen: each frame goes through them once, and the rest trains on what they gave."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from edge_tad.arrays import Array
from edge_tad.networks.tthf import FINE_PROMPTS, GENERAL_PROMPTS, SHARPNESS, Tthf
from edge_tad.progress import OnProgress
from edge_tad.training.devices import fastest_precision
from edge_tad.training.frame_store import FrameStore
from edge_tad.training.tthf_pairs import NO_PAIR

_CHUNK = 8  # frames


class FrozenTthf(nn.Module):
    """The heads train, and so does a linear map after the difference tower and after the text encoder.

    `finish` folds those maps into the towers' last projections, so that the result is a plain TTHF.
    """

    text: Tensor

    def __init__(self, network: Tthf, store: FrameStore, features: Path, on_progress: OnProgress) -> None:
        super().__init__()
        self._whole = (network.eval(),)  # in a tuple, so that the towers are no part of this module's state
        self._features, self._device = _encoded(network, store, features, on_progress), network.clip.logit_scale.device
        self.heads = nn.ModuleList([network.patch_head, network.cattention_f, network.cattention_t, network.fusion])
        with torch.no_grad():
            self.register_buffer("text", network.clip.encode_text(network.tokens([*FINE_PROMPTS, *GENERAL_PROMPTS])))
        width = self.text.shape[1]
        self.after_change, self.after_text = (nn.Parameter(self.text.new_zeros(width, width)) for _ in range(2))

    def forward(self, lasts: Array) -> tuple[Tensor, Tensor, Tensor | float]:
        now, before = self._features[lasts], self._features[lasts - 1]
        seen, patches = ((self._tensor(now[name]) + self._tensor(before[name])) / 2 for name in ("seen", "patches"))
        change = self._tensor(now["change"])
        change, text = change + change @ self.after_change, self.text + self.text @ self.after_text
        return *self._whole[0].match(seen, patches, change, text)[:2], SHARPNESS

    @torch.no_grad()
    def finish(self) -> Tthf:
        (network,) = self._whole
        if hasattr(tower := network.encode_hp, "attnpool"):
            projections = [tower.attnpool.c_proj.weight.T, tower.attnpool.c_proj.bias]
        else:
            projections = [tower.proj]
        for projection in projections:
            projection += projection @ self.after_change
        network.clip.text_projection += network.clip.text_projection @ self.after_text
        return network

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(values)).to(self._device).float()


def _encoded(network: Tthf, store: FrameStore, path: Path, on_progress: OnProgress) -> Array:
    """A record on disk for each stored frame. It carries on where an earlier run stopped."""
    device, count = network.clip.logit_scale.device, len(store.rows)
    with torch.no_grad():
        seen, patches = (part.shape[1:] for part in network.see(torch.from_numpy(store.run(0, 1)).to(device)))
        record = np.dtype([("seen", "f4", seen), ("patches", "f2", patches), ("change", "f4", seen)])
        with path.open("ab") as file:
            file.truncate((done := file.tell() // record.itemsize) * record.itemsize)
            for first in range(done, count, _CHUNK):
                last, chunk = min(first + _CHUNK, count) - 1, np.zeros(min(_CHUNK, count - first), record)
                images = torch.from_numpy(store.run(last, len(chunk) + bool(first))).to(device)
                paired = np.flatnonzero(store.rows[first : last + 1, 0] != NO_PAIR)
                with fastest_precision(device):
                    chunk["seen"], chunk["patches"] = (
                        part.float().cpu() for part in network.see(images[bool(first) :])
                    )
                    if len(later := paired + bool(first)):
                        chunk["change"][paired] = network.change(images[later - 1], images[later]).float().cpu()
                file.write(chunk.tobytes())
                on_progress("Encoding", (last + 1) / count)
    return np.memmap(path, record, "r")
