"""Muon's step on a network's hidden weights."""

from functools import partial

import torch

from benchmarks.plain_steps import PlainMuon, compile_static
from benchmarks.runner import OURS, Comparison, check_error, compute_relative_error
from benchmarks.steps import NetworkPair
from diffperf.optim import Muon, hidden_weights

LR = 0.005


def _build_compiled_baseline(weights, lr, dtype=None):
    muon = PlainMuon(weights, lr, dtype=dtype)
    muon.updates = compile_static(muon.updates)
    return muon


def build_comparison(device, tiny, *, network):
    model = NetworkPair(network, "imm", 4, device, tiny).ours
    gradients = [torch.randn(model.get_parameter(name).flatten(1).shape).to(device) for name in hidden_weights(model)]
    optimizers = {
        OURS: lambda weights, lr: Muon([{"params": weights, "muon": True}], lr),
        "eager": PlainMuon,
        "compiled": _build_compiled_baseline,
        "torch.optim.Muon": partial(torch.optim.Muon, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
    }
    if device.type == "cuda":
        optimizers["bfloat16"] = partial(_build_compiled_baseline, dtype=torch.bfloat16)

    def stepper(make, dtype=torch.float32):
        weights = [torch.zeros_like(gradient, dtype=dtype) for gradient in gradients]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.to(dtype, copy=True)
        optimizer = make(weights, LR)

        def step():
            optimizer.step()
            return weights

        return step

    def check(results):
        exact = stepper(PlainMuon, torch.float64)()
        limits = dict.fromkeys(results, 1e-4) | {"torch.optim.Muon": 0.1, "bfloat16": 0.1}  # These iterate in 16 bits.
        return {
            implementation: [
                check_error(
                    implementation,
                    max(map(compute_relative_error, results[implementation], exact)),
                    limits[implementation],
                )
            ]
            for implementation in results
        }

    return Comparison({implementation: stepper(make) for implementation, make in optimizers.items()}, check)
