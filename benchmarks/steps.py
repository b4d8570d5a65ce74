"""Whole training steps and sampling: our network, and the same weights in stock PyTorch."""

import copy
from functools import partial

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain_networks import PlainDiT, PlainUNet, copy_weights
from benchmarks.plain_steps import PlainStep, compile_static
from benchmarks.runner import OURS, Comparison, build_agreement_check
from diffperf import Trainer, objectives, samplers
from diffperf.networks import DiT, UNet
from diffperf.networks.unet import use_channels_last_weights
from diffperf.runtime.precision import HALF_TYPES
from diffperf.training.cuda_graph import GraphedStep
from diffperf.training.randomness import derive_step_seed

NETWORKS = {
    "unet-tiny": ((3, 8, 8), {"channels": 8, "multipliers": (1,), "blocks": 1, "dropout": 0.0}),
    "unet-digits": ((1, 8, 8), {"channels": 16, "multipliers": (1, 2), "blocks": 1, "dropout": 0.0}),
    "unet-0.7m": ((1, 16, 16), {"channels": 16, "multipliers": (1, 2, 4), "blocks": 1, "dropout": 0.0}),
    "unet-2.9m": ((3, 32, 32), {"channels": 32, "multipliers": (1, 2, 4), "blocks": 1, "dropout": 0.0}),
    "unet-7m": ((3, 32, 32), {"channels": 64, "multipliers": (1, 2, 2), "blocks": 2, "dropout": 0.1}),
    "unet-56m": ((3, 32, 32), {"channels": 128, "multipliers": (2, 2, 2), "blocks": 4, "dropout": 0.13}),
    "dit-tiny": ((4, 8, 8), {"width": 32, "depth": 1, "heads": 2, "classes": 10}),
    "dit-s2": ((4, 32, 32), {"width": 384, "depth": 12, "heads": 6, "classes": 1000}),
    "dit-b2": ((4, 32, 32), {"width": 768, "depth": 12, "heads": 12, "classes": 1000}),
}
OBJECTIVES = {"edm": objectives.EDM, "td": objectives.TD, "imm": objectives.IMM, "meanflow": objectives.MeanFlow}
TIME_SCALES = {"imm": 10, "meanflow": 1}  # of the objectives with two times
# The matrix products of a step, in forward passes: the backward pass costs two, and a target or a JVP one.
PASS_COUNTS = {"edm": 3, "td": 4, "imm": 4, "meanflow": 4}
LR, LAST, FP32 = 1e-4, torch.channels_last, ("fp32", "fp32")


class NetworkPair:
    """Our network and a batch for it, and its copies in stock layers."""

    def __init__(self, network, objective, batch, device, tiny):
        kind = network.partition("-")[0]
        self.shape, self.settings = NETWORKS[f"{kind}-tiny" if tiny else network]
        self.is_unet, self.time_scale, batch = kind == "unet", TIME_SCALES.get(objective), 4 if tiny else batch
        times = {"second_time": "stride", "time_scale": self.time_scale} if self.time_scale else {}
        self.ours = (UNet if self.is_unet else DiT)(self.shape, **self.settings, **times).to(device)
        # Without its near-zero output layers, a new network computes on values like a trained one's.
        for parameter in self.ours.parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.01)
        self.x0 = (torch.rand(batch, *self.shape) * 2 - 1).to(device, memory_format=LAST)
        self.labels = {} if self.is_unet else {"labels": torch.arange(batch, device=device) % self.settings["classes"]}

    @torch.no_grad()
    def count_forward_flops(self):
        times = [torch.rand(len(self.x0), device=self.x0.device)] * (2 if self.time_scale else 1)
        with FlopCounterMode(display=False) as counter:
            self.ours(self.x0, *times, **self.labels)
        return counter.get_total_flops()

    def plain(self, layout=LAST):
        times = {"two_times": bool(self.time_scale), "time_scale": self.time_scale}
        network = (PlainUNet if self.is_unet else PlainDiT)(self.shape, **self.settings, **times)
        copy_weights(self.ours, network.to(self.x0.device, memory_format=layout))
        if layout != LAST:
            network.stem.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        return network


def compare_training(device, tiny, *, network, objective, batch, precisions=FP32, muon=False, scope="body"):
    """`precisions` are the student's and the target's.

    On a GPU, ours is compiled too, and every implementation is replayed as a CUDA graph.
    """
    pair, on_gpu, baselines = NetworkPair(network, objective, batch, device, tiny), device.type == "cuda", {}

    def add(implementation, scope=None, layout=LAST, two_passes=False):
        plain = pair.plain(layout)
        baselines[implementation] = PlainStep(
            plain, objective, LR, precisions, muon=muon, graphed=on_gpu, two_passes=two_passes
        )
        if scope:
            baselines[implementation].compile(scope)

    flops = PASS_COUNTS[objective] * pair.count_forward_flops() if on_gpu else 0
    add("eager")
    add("compiled", "blocks" if on_gpu else scope)
    if pair.is_unet and (on_gpu or scope == "network"):
        add("contiguous", "blocks" if on_gpu else None, torch.contiguous_format)
    if objective == "meanflow" and not pair.is_unet:  # Two passes would not share dropout's masks.
        add("two passes", "network", two_passes=True)

    options = {"optimizer": "muon" if muon else "adam", "lr": LR, "compile": on_gpu, "cuda_graphs": on_gpu}
    options |= {"precision": precisions[0], "target_precision": precisions[1]}
    trainer = Trainer(pair.ours, OBJECTIVES[objective](sigma_data=0.5), seed=0, **options)
    calls = {OURS: partial(trainer.step, pair.x0, **pair.labels)}
    for implementation, step in baselines.items():
        step = GraphedStep(step, device, step.generators) if on_gpu else step
        calls[implementation] = partial(step, pair.x0, *pair.labels.values())
    # The implementations share their weights, times and noise, but not dropout's masks.
    limit = 0.1 if precisions != FP32 else 1e-2 if pair.settings.get("dropout") else 1e-3
    networks = {OURS: pair.ours, "compiled": baselines["compiled"].network}
    dtype = HALF_TYPES.get(precisions[0], torch.float32)
    return Comparison(
        calls, build_agreement_check(limit), seed=derive_step_seed(0, 1), networks=networks, flops=flops, dtype=dtype
    )


def compare_defaults(device, tiny, *, network, batch):
    """`Trainer` with no keywords, against itself in IEEE float32 with no CUDA graph."""
    pair, objective = NetworkPair(network, "imm", batch, device, tiny), objectives.IMM(sigma_data=0.5, min_gap=1e-4)
    options = {OURS: {}, "eager": {"precision": "fp32", "cuda_graphs": False}}
    trainers = {
        implementation: Trainer(copy.deepcopy(pair.ours), objective, seed=0, **each)
        for implementation, each in options.items()
    }
    return Comparison(
        {implementation: partial(each.step, pair.x0, **pair.labels) for implementation, each in trainers.items()},
        build_agreement_check(0.1),
    )


def compare_sampling(device, tiny, *, network, batch):
    """Two of Heun's steps, which call the network three times."""
    pair = NetworkPair(network, "edm", batch, device, tiny)
    use_channels_last_weights(pair.ours)
    networks = {OURS: pair.ours, "eager": pair.plain(), "compiled": compile_static(pair.plain())}
    noise = torch.randn_like(pair.x0)
    calls = {
        implementation: partial(samplers.heun, network.eval(), noise, 2) for implementation, network in networks.items()
    }
    return Comparison(calls, build_agreement_check(1e-3))
