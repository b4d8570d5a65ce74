"""IMM in an Accelerate loop: 2-D points in two opposite clusters, along the direction that a condition gives.

accelerate launch --mixed_precision bf16 examples/imm_accelerate.py
"""

import argparse

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

import diffperf


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden_layers = [layer for width in (6, 64, 64) for layer in (nn.Linear(width, 64), nn.SiLU())]
        self.layers = nn.Sequential(*hidden_layers, nn.Linear(64, 2))

    def forward(self, x: Tensor, t: Tensor, s: Tensor, direction: Tensor) -> Tensor:
        return self.layers(torch.column_stack([x, t, s, direction]))


def sample_directions(count: int) -> Tensor:
    return nn.functional.normalize(torch.randn(count, 2))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=40)
arguments = parser.parse_args()

torch.manual_seed(0)
directions, signs = sample_directions(12_800), torch.randn(12_800, 1).sign()
points = 0.7 * signs * directions + 0.02 * torch.randn(12_800, 2)
loader = DataLoader(TensorDataset(points, directions), batch_size=256, shuffle=True)

accelerator = Accelerator()
network, objective = Network(), diffperf.objectives.IMM(mapping="t", k=4)
ema = AveragedModel(network, accelerator.device, multi_avg_fn=get_ema_multi_avg_fn(0.99))
network, optimizer, loader = accelerator.prepare(network, torch.optim.Adam(network.parameters(), lr=5e-3), loader)
torch.manual_seed(accelerator.process_index)  # Each process needs its own times and noise.

for _ in range(arguments.epochs):
    for x0, direction in loader:
        accelerator.backward(objective(network, x0, direction=direction))  # It detects the mixed precision.
        optimizer.step()
        optimizer.zero_grad()
        ema.update_parameters(network)

direction, noise = sample_directions(1000).to(accelerator.device), torch.randn(1000, 2, device=accelerator.device)
samples = objective.sample(ema.eval(), noise, steps=2, direction=direction)
sides = (samples * direction).sum(1, keepdim=True).sign()
distances = (samples - 0.7 * sides * direction).norm(dim=1)
accelerator.print(f"median distance to a cluster {distances.median():.3f}; {(sides > 0).sum()} of 1000 in the first")
accelerator.end_training()
