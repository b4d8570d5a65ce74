"""A two-step policy: IMM on sequences of actions, given an observation. Run it again, and it resumes.

python examples/imm_actions.py policy.safetensors --steps 1000

Each demonstration leads from a position to a goal, and swerves to the left or to the right on the way.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import diffperf

HORIZON, WIDTH, BATCH_SIZE, SAVE_EVERY = 8, 128, 256, 250
PROGRESS = torch.linspace(0, 1, HORIZON)[:, None]


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(2 * HORIZON + 2 + 4, WIDTH)
        self.rest = nn.Sequential(
            *(part for n in (WIDTH, WIDTH, 2 * HORIZON) for part in (nn.SiLU(), nn.Linear(WIDTH, n)))
        )

    def forward(self, actions: Tensor, t: Tensor, s: Tensor, observation: dict[str, Tensor]) -> Tensor:
        inputs = torch.column_stack([actions.flatten(1), t, s, observation["position"], observation["goal"]])
        return self.rest(self.first(inputs)).view_as(actions)


def sample_demonstrations(count: int, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
    """Return (count, HORIZON, 2) waypoints, and what the robot saw."""
    generator = torch.Generator().manual_seed(seed)
    position, goal = torch.rand(2, count, 2, generator=generator) - 0.5
    side = torch.randint(2, (count, 1, 1), generator=generator) * 2 - 1
    swerve = side * (torch.pi * PROGRESS).sin() * torch.tensor([0.0, 0.5])
    return torch.lerp(position[:, None], goal[:, None], PROGRESS) + swerve, {"position": position, "goal": goal}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--steps", type=int, default=1000, help="the total, also when resuming")
args = parser.parse_args()

torch.manual_seed(0)
trainer = diffperf.Trainer(Policy(), diffperf.objectives.IMM(mapping="t", k=4), lr=3e-3, clip_grad_norm=1.0)
if args.checkpoint.exists():
    trainer.load(args.checkpoint)
    print(f"resuming after step {trainer.steps}")
while trainer.steps < args.steps:
    actions, observation = sample_demonstrations(BATCH_SIZE, seed=trainer.steps)  # So a resumed run sees the same data.
    loss = trainer.step(actions, observation=observation)
    if trainer.steps % SAVE_EVERY == 0 or trainer.steps == args.steps:
        trainer.save(args.checkpoint)
        print(f"step {trainer.steps}: loss {loss:.4f}, gradient norm {trainer.update.grad_norm:.3f}")

_, observation = sample_demonstrations(500, seed=2**31)
plans = trainer.sample(torch.randn(500, HORIZON, 2), steps=2, observation=observation)
misses = (plans[:, -1] - observation["goal"]).norm(dim=1)
swerves = (plans[:, HORIZON // 2] - torch.lerp(observation["position"], observation["goal"], PROGRESS[HORIZON // 2]))[
    :, 1
]
print(f"median miss of the goal {misses.median():.3f}; {(swerves > 0).float().mean():.0%} swerve to the left")
