"""Builds TTHF on a CLIP backbone: pretrained, or from the authors' checkpoint."""

from pathlib import Path
from typing import Any

import msgspec
import open_clip
import torch

from edge_tad.errors import ModelError
from edge_tad.networks.checkpoints import load_weights
from edge_tad.networks.pickles import read_inert
from edge_tad.networks.tthf import Tthf

DEFAULT_BACKBONE, DEFAULT_WEIGHTS = "RN50-quickgelu", "openai"


def backbone_config(backbone: str) -> dict[str, Any]:
    """`backbone` is one of open_clip's names, or the path of a config in its format."""
    if backbone.lower().endswith(".json"):
        try:
            config = msgspec.json.decode(Path(backbone).read_text("utf-8-sig"), type=dict[str, Any])
            with torch.device("meta"):
                open_clip.CLIP(**config)
        except (ValueError, TypeError, msgspec.DecodeError) as error:
            raise ModelError(f"{backbone}: it is not an open_clip model config: {error}") from None
        return config
    if backbone not in open_clip.list_models():
        raise ModelError(f"open_clip has no backbone named {backbone!r}: try {DEFAULT_BACKBONE} or ViT-B-32-quickgelu")
    return {name: value for name, value in open_clip.get_model_config(backbone).items() if name != "custom_text"}


def with_openai_activation(backbone: str, weights: str) -> str:
    """OpenAI's weights were trained with QuickGELU, and lose accuracy silently with the plain GELU."""
    quick = f"{backbone}-quickgelu"
    return quick if weights == DEFAULT_WEIGHTS and quick in open_clip.list_models() else backbone


def pretrained_tthf(backbone: str, weights: str) -> Tthf:
    """`weights` is one of open_clip's tags for the backbone, a safetensors file, or "none". The heads are random."""
    backbone = with_openai_activation(backbone, weights)
    config = backbone_config(backbone)
    clip = open_clip.CLIP(**config)
    if weights.endswith(".safetensors"):
        open_clip.load_checkpoint(clip, weights)
    elif weights != "none":
        if not (source := open_clip.get_pretrained_cfg(backbone, weights)):
            tags = ", ".join([*open_clip.list_pretrained_tags_by_model(backbone), "none"])
            raise ModelError(f"{backbone} has no weights named {weights!r}: use a safetensors file or one of {tags}")
        try:
            path = open_clip.pretrained.download_pretrained(source)
        except (OSError, RuntimeError):
            raise ModelError(
                f"cannot download {source.get('hf_hub', weights)} from the Hugging Face hub: check the network, or "
                "give the safetensors file with --pretrained"
            ) from None
        open_clip.load_checkpoint(clip, path, weights_only=True)
    return Tthf(clip, config)


def import_tthf(path: Path, backbone: str) -> Tthf:
    """From the authors' layout."""
    saved = read_inert(path)
    stored = saved.get("model_state_dict") if isinstance(saved, dict) else None
    if not isinstance(stored, dict) or not all(isinstance(tensor, torch.Tensor) for tensor in stored.values()):
        raise ModelError(f"{path}: it is not in TTHF's layout: it has no model_state_dict of tensors")
    network = Tthf.blank(backbone_config(with_openai_activation(backbone, DEFAULT_WEIGHTS)))
    renamed = {
        name.removeprefix("module.").replace("patch_ln.", "patch_head."): value for name, value in stored.items()
    }
    load_weights(network, renamed, path)
    return network
