"""The small road-user detector: plain 3 x 3 convolutions, which run well in INT8 on every CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class _Stage(nn.Module):
    """Halves the resolution, then refines."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.down = _conv(inputs, outputs, 2)
        self.blocks = nn.ModuleList(_conv(outputs, outputs) for _ in range(depth))

    def forward(self, features: Tensor) -> Tensor:
        halved: Tensor = self.down(features)
        for block in self.blocks:
            halved = halved + block(halved)
        return halved


class RoadUserNet(nn.Module):
    """Takes what `Backdrop.planes` gives, and gives what `road_users.small.decode` reads."""

    mix: Tensor

    def __init__(self) -> None:
        super().__init__()
        # The frame, then its differences from the last frame and from the background.
        mix = torch.tensor([[1.0, 0, 0], [2, -2, 0], [2, 0, -2]]) / 64
        self.register_buffer("mix", mix[:, :, None, None])
        self.stem = nn.Sequential(_conv(3, 16, 2, kernel=4), _conv(16, 32, 2))
        self.fine, self.middle, self.coarse = _Stage(32, 48, 1), _Stage(48, 96, 2), _Stage(96, 128, 2)
        self.from_coarse, self.from_middle = _conv(128, 96, kernel=1), _conv(96, 48)
        self.neck = _conv(48, 48)
        self.head = nn.Conv2d(48, 6, 3, padding=1)
        nn.init.normal_(self.head.weight, std=0.01)
        self.head.bias = nn.Parameter(torch.tensor([-4.0, -4.0, 0.3, 0.3, 0.3, 0.3]))

    def forward(self, planes: Tensor) -> Tensor:
        fine = self.fine(self.stem(functional.conv2d(planes.float() - 128, self.mix)))
        middle = self.middle(fine)
        middle = middle + functional.interpolate(self.from_coarse(self.coarse(middle)), scale_factor=2.0)
        fine = fine + functional.interpolate(self.from_middle(middle), scale_factor=2.0)
        cells: Tensor = self.head(self.neck(fine))
        return cells
