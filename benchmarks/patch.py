"""Benchmarks of diffusers models under `diffperf.patch`, with the stock models as baselines."""

import copy
from functools import partial

import torch
from torch.nn import functional as F

import diffperf
from benchmarks.runner import OURS, Comparison, build_agreement_check

TINY = {"block_out_channels": (32,), "layers_per_block": 1, "norm_num_groups": 8}


def _create_variants(stock):
    patched, channels_last = copy.deepcopy(stock), copy.deepcopy(stock).to(memory_format=torch.channels_last)
    diffperf.patch(patched)
    compiled = torch.compile(copy.deepcopy(channels_last), dynamic=False)
    return {OURS: patched, "eager": channels_last, "contiguous": stock, "compiled": compiled}


def create_training_benchmark(device, tiny, *, name, batch):
    from diffusers import UNet2DModel

    if tiny:
        stock = UNet2DModel(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"], **TINY)
    else:
        stock = UNet2DModel.from_pretrained(name, use_safetensors=True)
    x = torch.randn((2, 3, 8, 8) if tiny else (batch, 3, 32, 32), device=device)
    t, models = torch.randint(1000, (len(x),), device=device), _create_variants(stock.to(device).train())

    def run_step(model, optimizer):
        """Return the first weight's gradient, which depends on both passes of every layer."""
        optimizer.zero_grad()
        F.mse_loss(model(x, t).sample, x).backward()
        optimizer.step()
        return model.conv_in.weight.grad

    calls = {
        label: partial(run_step, m, torch.optim.Adam(m.parameters(), 1e-5, fused=True)) for label, m in models.items()
    }
    return Comparison(
        calls, build_agreement_check(1e-4), networks={label: models[label] for label in (OURS, "compiled")}
    )


def create_decoding_benchmark(device, tiny, *, name):
    from diffusers import AutoencoderKL

    stock = AutoencoderKL(**TINY) if tiny else AutoencoderKL.from_pretrained(name, use_safetensors=True)
    latents = torch.randn((1, 4, 8, 8) if tiny else (1, 4, 32, 32), device=device)
    models = _create_variants(stock.decoder.to(device).eval())
    return Comparison(
        {label: partial(torch.no_grad()(model), latents) for label, model in models.items()},
        build_agreement_check(1e-4),
    )
