"""Small stand-ins for users' networks, and the inputs on which the released code's results were recorded."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

RECORDS = Path(__file__).parent / "records"


def recorded(name):
    return json.loads((RECORDS / f"{name}.json").read_text(encoding="utf-8"))


def seeded(name, shape):
    """Normal numbers that depend on the name alone. NumPy never changes RandomState's stream."""
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def make_seeded_weight(name, shape):
    """Far from zero in every layer, so that each one shows in the output."""
    values = seeded(name, shape)
    return values / values[0].numel() ** 0.5 if len(shape) > 1 else values / 3 + ("norm" in name)


def relative_error(found, expected):
    found, expected = (torch.as_tensor(values, dtype=torch.float64).detach() for values in (found, expected))
    assert found.shape == expected.shape
    return ((found - expected).norm() / expected.norm()).item()


def batch(size=12):
    """Images and one-hot labels."""
    return seeded("images", (size, 2, 3, 3)) / 2, torch.eye(3)[torch.arange(size) % 3]


def brighten(images):
    """An augmentation that consumes random numbers."""
    amounts = torch.rand(len(images), 1)
    return images + amounts[:, :, None, None] / 4, amounts


class Call(NamedTuple):
    x: torch.Tensor
    times: tuple
    labels: torch.Tensor | None
    options: dict
    with_grad: bool
    mask: torch.Tensor
    output: torch.Tensor


class Denoiser(nn.Module):
    """Depends on all its inputs, has dropout, and remembers its calls."""

    def __init__(self, name="student"):
        super().__init__()
        self.weight = nn.Parameter(seeded(name, (3,)))
        self.calls = []

    def forward(self, x, sigma, labels, **options):
        return self.run(x, (sigma,), labels, options, lambda f: f)

    def run(self, x, times, labels, options, finish):
        condition = sum(time.flatten().tanh() for time in times)
        for extra in (labels, options["augment_labels"]):
            if extra is not None:
                condition = condition + extra @ torch.arange(1.0, extra.shape[1] + 1) / 4
        mask = nn.functional.dropout(torch.ones(x.shape), 0.25, self.training)
        hidden = self.weight[0] * x + self.weight[1] * condition.reshape(-1, *[1] * (x.ndim - 1))
        output = finish(self.weight[2] * hidden.tanh() * mask)
        self.calls.append(Call(x, times, labels, options, torch.is_grad_enabled(), mask, output))
        return output


class Jumper(Denoiser):
    """The least that `IMMLoss` needs of a wrapper: flow matching, Euler steps and uniform times in [0.2, 0.9]."""

    eps, nt_low, nt_high = 0.2, 0.25, 9.0

    def __init__(self):
        super().__init__()
        self.draws = []

    def forward(self, x, t, s, labels, **options):
        return self.run(x, (t, s), labels, options, lambda f: x - (t - s) * f / 2)

    def nt_to_t(self, eta):
        return eta / (1 + eta)

    def get_log_nt(self, t):
        return t.logit()

    def sample_eta_t(self, count, device, **law):
        self.draws.append(law)
        share = torch.rand(count, 1, 1, 1, dtype=torch.float64, device=device)
        log_eta = (share * self.nt_to_t(law["high"]) + (1 - share) * self.nt_to_t(law["low"])).logit()
        return log_eta.exp(), log_eta

    def add_noise(self, x0, t):
        noise = torch.randn_like(x0) / 2
        return self.ddim(None, x0, None, t, noise=noise), noise

    def ddim(self, x_t, x0, t, r, *, noise):
        return x0 + r * (noise.double() - x0)

    def get_kernel_weight(self, t, s, *, a, b):
        return 2 / (t - s), (1 - t) ** a + b


class Wrapped(nn.Module):
    """Hides a network's attributes behind `module`, as DistributedDataParallel does."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *arguments, **options):
        return self.module(*arguments, **options)


def run_seeded_step(loss_class, options):
    """What one seed gives: each sample's or group's loss, the gradient, the logs and the next random number."""
    images, labels = batch()
    inputs = {"images": images, "labels": labels, "augment_pipe": brighten}
    net = Denoiser()
    if loss_class.__name__ == "IMMLoss":
        net, inputs["device"] = Wrapped(Jumper()), torch.device("cpu")
    elif loss_class.__name__ == "TDLossEDMIndexed":
        inputs["target_net"] = Denoiser("target").eval()
    torch.manual_seed(0)
    result = loss_class(**options)(net=net, **inputs)
    loss, logs = result if isinstance(result, tuple) else (result, {})
    loss.sum().backward()
    return {
        "returned": loss.sum((1, 2, 3)) if loss.ndim == 4 else loss,
        "gradient": next(net.parameters()).grad,
        "next_random": torch.rand(()),
        **logs,
    }
