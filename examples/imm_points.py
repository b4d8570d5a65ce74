"""IMM on 2-D points: eight Gaussians on a ring, sampled in two steps."""

import torch

import diffperf


class Network(torch.nn.Sequential):
    def forward(self, x: torch.Tensor, t: torch.Tensor, s: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(torch.column_stack([x, t, s]))


torch.manual_seed(0)
centres = torch.view_as_real(torch.polar(torch.tensor(0.7), torch.arange(8) * torch.pi / 4))
layers = [layer for n in (4, 64, 64, 64) for layer in (torch.nn.Linear(n, 64), torch.nn.SiLU())]
trainer = diffperf.Trainer(Network(*layers, torch.nn.Linear(64, 2)), diffperf.objectives.IMM(mapping="t", k=4), lr=5e-3)
for _ in range(2000):
    trainer.step(centres[torch.randint(8, (256,))] + 0.03 * torch.randn(256, 2))
distances, nearest = torch.cdist(trainer.sample(torch.randn(2000, 2), steps=2), centres).min(dim=1)
print(f"median distance to a centre {distances.median():.3f}; samples at each: {nearest.bincount().tolist()}")
