"""The classifiers that weigh the built-in scorers' cues."""

import torch
from torch import Tensor, nn


class DashcamHead(nn.Module):
    """Logistic regression. With a few dozen crashes to learn from, trees and hidden layers did no better."""

    mean: Tensor
    spread: Tensor

    def __init__(self, examples: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", examples.mean(0))
        self.register_buffer("spread", examples.std(0) + 1e-6)
        self.linear = nn.Linear(examples.shape[1], 1)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, trends: Tensor) -> Tensor:
        logits: Tensor = self.linear((trends - self.mean) / self.spread)
        return logits


class FixedHead(nn.Module):
    """A weighted sum whose signs physics gives. A dozen scenes can set the weights, but would get signs wrong."""

    signs: Tensor

    def __init__(self, signs: Tensor) -> None:
        super().__init__()
        self.register_buffer("signs", signs[:, None])
        self.weights = nn.Parameter(torch.ones(len(signs), 1))  # never below 0
        self.bias = nn.Parameter(torch.tensor([-2.0]))

    def forward(self, cues: Tensor) -> Tensor:
        return (cues - 0.5) @ (self.weights * self.signs) + self.bias
