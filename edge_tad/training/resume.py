"""Keeps a training run on disk, so that the same command carries on after a kill."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from edge_tad.files import written_whole
from edge_tad.keys import key_of


@contextmanager
def workspace(out: Path, *job: object) -> Iterator[Path]:
    """A folder beside `out`, which stays until the job is done. Another `job` gets another folder."""
    root = out.resolve().with_name(f"{out.resolve().name}.unfinished")
    folder = root / key_of(job, 12)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
        shutil.rmtree(folder)
    finally:
        for path in (folder, root):
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()


class Progressing:
    """A network and its optimiser, restored from `path` when it exists."""

    def __init__(self, path: Path, network: torch.nn.Module, optimiser: torch.optim.Optimizer) -> None:
        self._path, self._network, self._optimiser = path, network, optimiser
        self.step = 0
        self.notes: dict[str, Any] = {}
        if path.exists():
            saved = torch.load(path, "cpu", weights_only=True)
            network.load_state_dict(saved["network"])
            optimiser.load_state_dict(saved["optimiser"])
            self.step, self.notes = saved["step"], saved.get("notes", {})

    def save(self, step: int) -> None:
        state = {"network": self._network.state_dict(), "optimiser": self._optimiser.state_dict()}
        with written_whole(self._path) as partial:
            torch.save({**state, "step": step, "notes": self.notes}, partial)
        self.step = step
