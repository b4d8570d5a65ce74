"""What `diffperf.Trainer` costs of its own: a tiny MLP's step, beside a hand-written loop that does the same."""

import copy
from functools import partial

import torch
from torch import nn

from benchmarks.runner import OURS, Comparison, build_agreement_check
from diffperf import Trainer, ops
from diffperf.objectives import IMM, draw_imm_times
from diffperf.training.randomness import derive_step_seed

LR, DECAY, PARTICLES = 1e-3, 0.999, 4
TIMES = {"k": 10, "t_min": 0.006}


class MLP(nn.Sequential):
    def forward(self, x, t, s):
        return super().forward(torch.column_stack([x, t, s]))


def hand_written(network):
    """IMM's step with our loss, torch's fused Adam and an average. It checks nothing, and skips no bad step."""
    weights = list(network.parameters())
    average, optimizer = [weight.detach().clone() for weight in weights], torch.optim.Adam(weights, LR, fused=True)

    def step(x0):
        t, r, s = draw_imm_times(len(x0) // PARTICLES, **TIMES, device=x0.device)
        noise = torch.empty_like(x0).normal_(std=0.5)

        def predict(start):
            start, end = start.float().repeat_interleave(PARTICLES), s.float().repeat_interleave(PARTICLES)
            mix = start[:, None]
            return network(torch.lerp(x0, noise, mix) / (0.5 * torch.hypot(1 - mix, mix)), start, end)

        with torch.no_grad():
            f_target = predict(r)
        loss = ops.imm_loss(predict(t), f_target, x0, noise, t, r, s).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(average, weights, 1 - DECAY)
        return loss.detach()

    return step


def build_steps(device="cpu"):
    torch.manual_seed(0)
    network = MLP(nn.Linear(4, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2)).to(device)
    objective, update = IMM(particles=PARTICLES, a=1, b=4, **TIMES), {"lr": LR, "ema_decay": DECAY, "ema_ramp": None}
    trainer = Trainer(copy.deepcopy(network), objective, optimizer="adam", **update)
    x0 = torch.randn(64, 2).to(device) / 2
    return {"hand-written": partial(hand_written(network), x0), "Trainer": partial(trainer.step, x0)}


def contest(device, tiny):
    steps = build_steps(device)
    return Comparison(
        {OURS: steps["Trainer"], "eager": steps["hand-written"]},
        build_agreement_check(1e-3),
        seed=derive_step_seed(0, 1),
    )
