"""TGU-Net's loss."""

import torch
from torch import Tensor
from torch.nn import functional

_WINDOW = 7
_C1, _C2 = 0.01**2, 0.03**2


def prediction_loss(predicted: Tensor, true: Tensor) -> Tensor:
    """Mean squared error plus one minus SSIM, of pictures (batch, height, width, 3) in 0..255."""
    first, second = (pictures.permute(0, 3, 1, 2).float() / 255 for pictures in (predicted, true))
    return functional.mse_loss(first, second) + 1 - ssim(first, second)


def ssim(first: Tensor, second: Tensor) -> Tensor:
    """Of pictures (batch, channels, height, width) in 0..1, over uniform windows."""
    planes = torch.cat([first, second, first * first + second * second, first * second], dim=1)
    # Two products with a banded matrix are far faster on a CPU than a pooling layer's backward pass.
    rows, columns = (_band(side, planes) for side in planes.shape[2:])
    mean_a, mean_b, squares, product = (rows @ planes @ columns.T).chunk(4, dim=1)
    alike, spread = mean_a * mean_b, mean_a**2 + mean_b**2
    return ((2 * alike + _C1) * (2 * (product - alike) + _C2) / ((spread + _C1) * (squares - spread + _C2))).mean()


def _band(side: int, like: Tensor) -> Tensor:
    return like.new_ones(side - _WINDOW + 1, side).triu().tril(_WINDOW - 1) / _WINDOW
