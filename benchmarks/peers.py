"""The PyTorch side of the comparison. It runs in the peers' own environment."""

from __future__ import annotations

from typing import Any

import pfrl
import torch
from tianshou.utils.net.discrete import NoisyLinear as TianshouLinear
from torchrl.modules import NoisyLinear as TorchRLLinear
from worker import Case, Work, serve


class IndependentLinear(torch.nn.Linear):
    """Independent noise as a PyTorch user would write it: none of the libraries has it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = torch.nn.Parameter(torch.full_like(self.weight, 0.017))
        self.bias_sigma = torch.nn.Parameter(torch.full_like(self.bias, 0.017))

    def forward(self, x: Any) -> Any:
        weight = torch.addcmul(self.weight, self.weight_sigma, torch.randn_like(self.weight))
        bias = torch.addcmul(self.bias, self.bias_sigma, torch.randn_like(self.bias))
        return torch.nn.functional.linear(x, weight, bias)


def prepare(name: str, case: Case) -> Work:
    if name == "PyTorch":
        layer, resample = IndependentLinear(case.inputs, case.outputs), None
        if case.work == "resample":
            return lambda: (torch.randn_like(layer.weight), torch.randn_like(layer.bias))
    elif name == "PFRL":  # it draws inside every forward call
        layer = pfrl.nn.FactorizedNoisyLinear(torch.nn.Linear(case.inputs, case.outputs))
        resample = None
    elif name == "Tianshou":
        layer = TianshouLinear(case.inputs, case.outputs)
        resample = layer.sample
    else:
        layer = TorchRLLinear(case.inputs, case.outputs, use_exploration_type=False)
        resample = layer.reset_noise
    if case.work.startswith("resample"):
        return resample
    dtype = getattr(torch, case.dtype)
    layer.to(dtype)
    x = torch.randn(*case.batch_shape, case.inputs, dtype=dtype, requires_grad=case.work == "train")
    upstream = torch.ones(*case.batch_shape, case.outputs, dtype=dtype)

    def forward() -> Any:
        if resample and case.noise == "fresh":
            resample()
        return layer(x)

    def act() -> None:
        with torch.no_grad():
            forward()

    def train() -> None:
        layer.zero_grad()
        x.grad = None
        forward().backward(upstream)

    return train if case.work == "train" else act


if __name__ == "__main__":
    serve(prepare)
