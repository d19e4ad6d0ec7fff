"""TTHF's contrastive losses."""

import torch
from torch import Tensor
from torch.nn import functional


def tthf_loss(fine: Tensor, general: Tensor, prompts: Tensor, sharpness: Tensor | float) -> Tensor:
    """From cosines with each set of prompts, and each pair's fine prompt. The last of each set is normal driving."""
    normal = (prompts == fine.shape[1] - 1).long()
    return (_both_ways(fine * sharpness, prompts) + _both_ways(general * sharpness, normal)) / 2


def _both_ways(logits: Tensor, wanted: Tensor) -> Tensor:
    """Each pair should pick its prompt, and each prompt its pairs. A prompt with no pair in the batch adds nothing."""
    matches = functional.one_hot(wanted, logits.shape[1]).bool()
    present = matches.any(dim=0)
    shares = logits[:, present].log_softmax(dim=0).masked_fill(~matches[:, present], -torch.inf)
    return functional.cross_entropy(logits, wanted) - shares.logsumexp(dim=0).sum() / logits.shape[1]
