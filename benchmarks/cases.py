"""The list of cases. A plain run has the headlines, which are the README's figures."""

from functools import partial
from itertools import product

import torch

from benchmarks import loading, muon, patch, steps, trainer, workloads
from benchmarks.runner import BenchmarkCase

BF16, FP16 = {"dtype": torch.bfloat16}, {"dtype": torch.float16}
CONTIGUOUS, NEAR = {"layout": torch.contiguous_format}, {"near": True}
WORDS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.contiguous_format: "contiguous"}
LOSSES = "grouped_mmd imm_loss td_loss td_residual meanflow_loss edm_loss edm_input edm_output".split()  # noqa: SIM905
# The op and the title of the workloads that do not have an op's name.
VARIANTS = {
    "mmd_of_sets": ("grouped_mmd", "MMD of two sets"),
    "five_gaussians": ("grouped_mmd", "MMD of five Gaussians"),
    "attention_tangent": ("attention", "attention's tangent"),
}

# These families leave the allocator alone. The others run after them, and keep freed memory as the commands do.
STOCK_ALLOCATOR = ("losses", "norms", "patch", "loading", "trainer")


def build_op_case(family, name, size, *, headline=False, gpu_only=False, **options):
    def build(device, tiny):
        make = partial(getattr(workloads, name), **options)
        with device:
            workload = make() if tiny else make(size)
        return workloads.build_comparison(workload)

    words = [WORDS.get(value) or (key if value is True else f"{key}{value}") for key, value in options.items()]
    op, title = VARIANTS.get(name, (name, f"`{name}`"))
    title = ", ".join([f"{title} {'×'.join(map(str, size))}", *words])
    slug = "-".join([name, "x".join(map(str, size)), *words])
    return BenchmarkCase(family, slug, title, build, headline, gpu_only, op)


def build_step_case(name, title, network, objective, batch, *, headline=False, gpu_only=False, **options):
    build = partial(steps.compare_training, network=network, objective=objective, batch=batch, **options)
    return BenchmarkCase("steps", name, title, build, headline, gpu_only)


def generate_op_cases():
    for name in LOSSES:
        yield build_op_case("losses", name, (512, 3072), headline=name in ("grouped_mmd", "imm_loss"))
        yield build_op_case("losses", name, (4096, 4096), gpu_only=name != "imm_loss")
    yield build_op_case("losses", "grouped_mmd", (512, 3072), m=16)
    yield build_op_case("losses", "imm_loss", (4096, 4096), gpu_only=True, **FP16)
    yield build_op_case("losses", "imm_loss", (16, 262144), gpu_only=True)

    for layout in ({}, CONTIGUOUS):
        yield build_op_case("norms", "group_norm_silu", (32, 128, 32, 32), **layout)
        yield build_op_case("norms", "group_norm_silu", (256, 128, 32, 32), gpu_only=True, **FP16, **layout)
    for name in ("layer_norm_modulate", "gated_layer_norm_modulate"):
        yield build_op_case("norms", name, (16, 256, 768))
        yield build_op_case("norms", name, (256, 256, 768), gpu_only=True, **FP16)

    for size in [(32, 64, 64, 32), (32, 128, 128, 16)]:
        yield build_op_case("convolutions", "conv3x3", size, headline=True)
    for size in [(32, 64, 64, 32), (32, 16, 16, 28), (32, 32, 32, 14), (128, 16, 16, 8), (32, 3, 64, 32)]:
        yield build_op_case("convolutions", "conv3x3", size, **CONTIGUOUS)

    yield build_op_case("convolutions", "norm_conv", (32, 64, 64, 32))

    for size, near in product([(4096, 64), (256, 3072)], ({}, NEAR)):
        yield build_op_case("sets", "mmd_of_sets", size, headline=size[0] == 4096 and not near, **near)
    yield build_op_case("sets", "five_gaussians", (1024, 256))

    yield build_op_case("attention", "attention", (32, 1, 256, 128))
    for size in [(8, 6, 256, 64), (1, 8, 2048, 40), (128, 1, 16, 32)]:
        yield build_op_case("attention", "attention_tangent", size)
    for size in [(128, 1, 256, 256), (128, 12, 256, 64)]:
        yield build_op_case("attention", "attention_tangent", size, gpu_only=True, **FP16)


def generate_step_cases():
    for objective in ("edm", "td", "imm"):
        yield build_step_case(
            f"{objective}-7m", f"{objective.upper()} step, 7M U-Net", "unet-7m", objective, 32, headline=True
        )
    yield build_step_case("digits", "default step on the digits", "unet-digits", "imm", 128, muon=True, scope="network")
    yield build_step_case("meanflow-unet", "MeanFlow step, 7M U-Net", "unet-7m", "meanflow", 32)
    yield build_step_case("meanflow-dit-s2", "MeanFlow step, DiT-S/2", "dit-s2", "meanflow", 4)
    yield BenchmarkCase(
        "steps", "sampling", "sampling, 7M U-Net", partial(steps.compare_sampling, network="unet-7m", batch=32)
    )

    large = partial(build_step_case, gpu_only=True, precisions=("fp16", "fp16"))
    for objective in ("imm", "edm", "td"):
        yield large(f"{objective}-56m", f"{objective.upper()} step, 56M U-Net, FP16", "unet-56m", objective, 128)
    yield large("fp32-target", "IMM step, 56M U-Net, FP32 target", "unet-56m", "imm", 128, precisions=("fp16", "fp32"))
    yield large("imm-dit-b2", "IMM step, DiT-B/2, FP16", "dit-b2", "imm", 128)
    yield large("meanflow-dit-b2", "MeanFlow step, DiT-B/2, FP16", "dit-b2", "meanflow", 32)
    for network, title in (("unet-2.9m", "2.9M U-Net"), ("unet-56m", "56M U-Net")):
        build = partial(steps.compare_defaults, network=network, batch=128)
        yield BenchmarkCase("defaults", network, f"IMM step, {title}", build, gpu_only=True)


def generate_other_cases():
    for name, title, gpu_only in [("unet-7m", "7M U-Net", False), ("dit-b2", "DiT-B/2", True)]:
        yield BenchmarkCase(
            "muon", name, f"`Muon`, {title}", partial(muon.build_comparison, network=name), gpu_only=gpu_only
        )
    ddpm, vae = "google/ddpm-cifar10-32", "stabilityai/sd-vae-ft-mse"
    yield BenchmarkCase(
        "patch", "ddpm", f"`patch`, training {ddpm}", partial(patch.create_training_benchmark, name=ddpm, batch=8)
    )
    yield BenchmarkCase("patch", "vae", f"`patch`, decoding {vae}", partial(patch.create_decoding_benchmark, name=vae))
    yield BenchmarkCase("trainer", "mlp", "`Trainer`, tiny MLP", trainer.contest)
    small = partial(loading.build_comparison, count=2048, size=(32, 32), suffix="png", side=32)
    photos = partial(loading.build_comparison, count=256, size=(500, 375), suffix="jpg", side=64)
    yield BenchmarkCase("loading", "png", "loading 2,048 PNGs, 32×32", small)
    yield BenchmarkCase("loading", "jpeg", "loading 256 JPEGs, 500×375", photos)
    yield BenchmarkCase("loading", "png-later", "a later epoch of those PNGs", partial(small, first_epoch=False))
    yield BenchmarkCase("loading", "jpeg-later", "a later epoch of those JPEGs", partial(photos, first_epoch=False))
    yield BenchmarkCase("loading", "shards", "1,024 such JPEGs in shards", partial(photos, count=1024, sharded=True))


def generate_sweep_cases():
    """Sizes that users have: points, digits, CIFAR-10 and latents, U-Nets, VAEs and DiTs, from one sample up."""
    add = partial(build_op_case, "sweep")
    for name in LOSSES:
        least = 4 if name in ("grouped_mmd", "imm_loss") else 1  # one group
        yield from (add(name, size) for size in [(least, 3072), (256, 2), (128, 784), (32, 16384)])
        yield add(name, (128, 3072), **BF16)
    yield add("grouped_mmd", (128, 64), m=32)
    for size in [(128, 2), (256, 64), (1024, 768)]:
        yield add("mmd_of_sets", size)
    yield add("mmd_of_sets", (256, 64), **NEAR)

    for name in ("group_norm", "group_norm_silu"):
        for size, layout in product([(1, 320, 64, 64), (1, 256, 4, 4), (128, 16, 8, 8)], ({}, CONTIGUOUS)):
            yield add(name, size, **layout)
        yield from (add(name, (8, 128, 32, 32), **BF16, **layout) for layout in ({}, CONTIGUOUS))
    for name in ("layer_norm_modulate", "gated_layer_norm_modulate"):
        yield from (add(name, size) for size in [(1, 16, 128), (1, 1024, 1152), (64, 16, 256)])
        yield add(name, (8, 256, 384), **BF16)

    small = [(1, 16, 16, 8), (1, 64, 64, 32), (1, 512, 512, 8), (1, 128, 128, 128), (1, 4, 320, 64), (8, 256, 256, 4)]
    large = [(8, 128, 3, 32), (8, 256, 256, 16), (32, 1, 16, 28), (32, 64, 64, 7), (128, 32, 32, 4), (16, 32, 32, 32)]
    for size, layout in product(small + large, ({}, CONTIGUOUS)):
        yield add("conv3x3", size, **layout)
    for size, layout in product([(1, 64, 64, 16), (8, 64, 64, 16)], ({}, CONTIGUOUS)):
        yield add("conv3x3", size, **BF16, **layout)
    for size, upsample in product([(1, 128, 128, 16), (32, 128, 64, 16), (128, 32, 16, 4)], ({}, {"upsample": True})):
        yield add("block_conv", size, **upsample)
    yield from (add("norm_conv", size) for size in [(1, 128, 128, 32), (128, 16, 16, 8)])

    for size in [(1, 1, 64, 64), (1, 8, 1024, 40), (8, 1, 256, 256), (8, 6, 256, 64), (128, 1, 16, 32)]:
        yield add("attention", size)
    yield add("attention", (2, 6, 256, 64), **BF16)
    yield from (add("attention_tangent", size) for size in [(1, 1, 64, 64), (1, 6, 256, 64), (32, 1, 64, 128)])
    yield add("attention_tangent", (2, 6, 256, 64), **BF16)


CASES = [*generate_step_cases(), *generate_op_cases(), *generate_other_cases(), *generate_sweep_cases()]
