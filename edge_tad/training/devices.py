"""Chooses where to train, and in what precision."""

import torch

from edge_tad.errors import ModelError


def choose_device(name: str = "auto") -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ModelError("PyTorch finds no CUDA device: check the driver, and that this is a CUDA build of torch")
    return torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")


def fastest_precision(device: torch.device) -> torch.autocast:
    """bfloat16 where the hardware has it. Emulated, it is many times slower than float32."""
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=native)
