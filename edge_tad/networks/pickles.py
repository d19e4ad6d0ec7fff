"""Reads other people's PyTorch checkpoints without running any code that they name."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from edge_tad.errors import ModelError


class Inert:
    """Stands in for every class and function in a pickle. It only keeps the attributes that it is given."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read_inert(path: Path) -> Any:
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(type("Inert", (Inert,), {}), name) for name in named]):
            return torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError):
        raise ModelError(f"{path}: it is not a PyTorch checkpoint that can be read without running its code") from None


def weights_of(module: Inert) -> dict[str, torch.Tensor]:
    """The state dict of a pickled module."""
    state = vars(module)
    own = {**state.get("_parameters", {}), **state.get("_buffers", {})}
    weights = {name: tensor for name, tensor in own.items() if isinstance(tensor, torch.Tensor)}
    for prefix, child in state.get("_modules", {}).items():
        if isinstance(child, Inert):
            weights |= {f"{prefix}.{name}": tensor for name, tensor in weights_of(child).items()}
    return weights
