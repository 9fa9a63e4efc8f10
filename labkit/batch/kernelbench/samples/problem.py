"""A problem for the judge notebook to run when it is given none."""

import torch
from torch import nn

rows, features = 256, 64


class Model(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.randn(features))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x) + self.bias


def get_inputs() -> list[torch.Tensor]:
    return [torch.rand(rows, features)]


def get_init_inputs() -> list[int]:
    return [features]
