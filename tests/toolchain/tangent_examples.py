"""The launches of the tangent kernels that compile_triton.py turns into compilations."""

import torch

from tests.ops import cases
from tests.ops.test_attention import compute_jvp, sample_like, sample_qkv
from tests.ops.test_norm_tangents import run_kernel, sample_tangents
from tests.ops.test_norms import set_layout


def launch_kernels(backend, widest):
    for case, tangent_inputs in (
        (set_layout(cases.group_norm_silu(2, (96, 8, 8), 8), True).map_data(torch.Tensor.half), None),
        (cases.group_norm(1, (32, 64, 64), 1), ["x"]),  # in two launches
        (cases.gated_layer_norm_modulate(2, (16, 768)).with_options(dtype=torch.float16), None),
        (cases.layer_norm_modulate(1, (1, 1)), ["scale"]),
    ):
        run_kernel(case, sample_tangents(case, tangent_inputs), backend)
    # The head that needs the most shared memory, DiT-XL's and the U-Net's.
    heads = [(64, torch.float32), (72, torch.bfloat16), (256, torch.float16)]
    for channels, dtype in heads + widest * [(128, torch.float16), (256, torch.float32)]:
        inputs = [tensor.to(dtype) for tensor in sample_qkv((2, 2), 256, 256, channels)]
        compute_jvp(inputs, sample_like(inputs), backend.name)
    compute_jvp(inputs := sample_qkv((1, 1), 1, 1, 1), [None, sample_like(inputs)[1], None], backend.name)
