"""From a flow-matching policy at 20 NFE to one at 1 NFE, exported as a file that runs without diffperf.

python examples/convert_policy.py policy.pt2

An arm leads its hand from a position to a goal, in millimetres, and swerves to the left or to the right on the way.
"""

import argparse
from typing import Any

import torch
from torch import Tensor, nn

import diffperf

HORIZON, WIDTH, BATCH_SIZE, SOURCE_STEPS = 8, 128, 256, 1200
PROGRESS = torch.linspace(0, 1, HORIZON)[:, None]
CENTRE, REACH = torch.tensor([450.0, 120.0]), 200.0  # The normalisation statistics of the policy.


class FlowPolicy(nn.Module):
    """The pretrained model: the velocity of normalised actions, given an observation in millimetres."""

    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(1, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.first = nn.Linear(2 * HORIZON + 4, WIDTH)
        self.rest = nn.Sequential(
            *(part for n in (WIDTH, WIDTH, 2 * HORIZON) for part in (nn.SiLU(), nn.Linear(WIDTH, n)))
        )

    def forward(self, actions: Tensor, tau: Tensor, position: Tensor, goal: Tensor) -> Tensor:
        inputs = torch.cat([actions.flatten(1), (position - CENTRE) / REACH, (goal - CENTRE) / REACH], dim=1)
        return self.rest(self.first(inputs) + self.time(tau[:, None])).view_as(actions)


def sample_demonstrations(count: int) -> tuple[Tensor, dict[str, Any]]:
    """Return (count, HORIZON, 2) waypoints, and the observation."""
    position, goal = CENTRE + REACH * (torch.rand(2, count, 2) - 0.5)
    swerve = (torch.randint(2, (count, 1, 1)) * 2 - 1) * (torch.pi * PROGRESS).sin() * torch.tensor([0.0, 100.0])
    return torch.lerp(position[:, None], goal[:, None], PROGRESS) + swerve, {"position": position, "goal": goal}


def evaluate_plans(name: str, plans: Tensor, position: Tensor, goal: Tensor) -> tuple[float, float]:
    swerves = (plans - torch.lerp(position[:, None], goal[:, None], PROGRESS))[:, HORIZON // 2, 1]
    miss, clear = float((plans[:, -1] - goal).norm(dim=1).median()), float((swerves.abs() > 50).float().mean())
    print(f"{name}: misses the goal by {miss:.1f} mm, and swerves clear in {clear:.0%} of its plans")
    return miss, clear


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", help="a .pt2 file")
parser.add_argument("--steps", type=int, default=500, help="the number of distillation steps")
args = parser.parse_args()

# Plain flow matching, in place of loading your policy.
torch.manual_seed(0)
policy = FlowPolicy()
optimizer = torch.optim.Adam(policy.parameters(), fused=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=SOURCE_STEPS)
for _ in range(SOURCE_STEPS):
    actions, observation = sample_demonstrations(BATCH_SIZE)
    x0, noise, tau = (actions - CENTRE) / REACH, torch.randn_like(actions), torch.rand(BATCH_SIZE)
    optimizer.zero_grad()
    (policy(torch.lerp(x0, noise, tau[:, None, None]), tau, **observation) - (noise - x0)).square().mean().backward()
    optimizer.step()
    schedule.step()

# The trainer takes and returns millimetres, and the policy keeps its own normalisation.
objective = diffperf.objectives.IMM(mapping="t", k=4, particles=1, a=0)
network = diffperf.convert(policy, "flow", objective, time_embedding="time", mean=CENTRE, scale=REACH)
lr_settings: dict[str, Any] = {"lr": 1e-2, "lr_schedule": "cosine", "decay_steps": args.steps}
trainer = diffperf.Trainer(network, objective, teacher=True, optimizer="muon", **lr_settings)

noise, test_observation = torch.randn(500, HORIZON, 2), sample_demonstrations(500)[1]
baseline = evaluate_plans("pretrained, 20 NFE", trainer.sample(noise, 20, **test_observation), **test_observation)
before = evaluate_plans("pretrained, 1 NFE", trainer.sample(noise, 1, **test_observation), **test_observation)
for _ in range(args.steps):
    actions, observation = sample_demonstrations(BATCH_SIZE)
    trainer.step(actions, **observation)
trainer.export(args.out, noise, steps=1, **test_observation)

# This line is all that the robot runs.
after = evaluate_plans(
    "distilled, 1 NFE", torch.export.load(args.out).module()(noise, **test_observation), **test_observation
)
