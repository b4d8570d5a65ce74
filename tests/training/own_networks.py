"""Networks as users write them, with stock layers and no keyword to spare, and an objective unlike ours."""

import torch
from torch import nn

from diffperf.objectives.base import Inputs, Objective

POINTS = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))


def flatten_weights(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


class MLP(nn.Module):
    def __init__(self, *middle, size=3, times=2):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(size + times, 16), *middle, nn.SiLU(), nn.Linear(16, size))

    def forward(self, x, *times):
        return self.layers(torch.cat([x.reshape(len(x), -1), torch.stack(times, dim=1)], dim=1)).view_as(x)


class Policy(MLP):
    def forward(self, x, t, s, *, observation, goals):
        shift = observation["joints"].mean(1) + observation["cameras"][1].mean((1, 2)) + goals[0]
        return super().forward(x, t + shift, s)


def make_policy_conditions(count=16):
    cameras = [torch.randn(count, 2, 2), torch.randn(count, 4, 4)]
    return {"observation": {"joints": torch.randn(count, 7), "cameras": cameras}, "goals": (torch.randn(count), None)}


class LoRA(nn.Module):
    def __init__(self, base, dropout=0.0):
        super().__init__()
        self.base, self.dropout = base.requires_grad_(False), nn.Dropout(dropout)
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(self.dropout(x)))


def make_stateful_network(times=2):
    """Has dropout, a changing buffer, frozen parameters and an unused one."""
    network = MLP(nn.BatchNorm1d(16), nn.Dropout(0.3), LoRA(nn.Linear(16, 16)), times=times)
    network.spare = nn.Linear(2, 2)
    return network


class Slope(Objective):
    """Asks for an output that grows with the time at a rate of 1, which takes a tangent."""

    prediction, samplers = "ramp", {"once": ("time",)}
    default_sampler, default_steps = "once", 1

    def sample_times_and_noise(self, like):
        return (torch.rand(len(like)),)

    def make_inputs(self, x0, draws, backend):
        return Inputs((x0, draws[0]), (torch.zeros_like(x0), torch.ones_like(draws[0])), ())

    def run_networks(self, student, target, inputs):
        return torch.func.jvp(student, inputs.student, inputs.target)

    def loss(self, f, tangent, inputs, backend):
        return (tangent - 1).square().mean(1)

    def compute_time_quantile(self, draws):
        return draws[0]

    def run_sampler(self, name, network, noise, steps, randn_like, backend, time):
        return network(noise, torch.full((len(noise),), time))
