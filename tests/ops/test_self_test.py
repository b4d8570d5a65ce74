"""The CUDA kernels pass their self-tests, on a GPU or emulated. tests/doctor covers the other backends."""

import pytest
import torch

from diffperf.doctor import kernel_tests


def test_cuda_kernels_pass_self_test(backend):
    if backend.name != "cuda":
        pytest.skip("not the CUDA backend")
    for family in ("rows", "mmd"):
        result = kernel_tests.select_worst(kernel_tests.check_family("cuda", family, torch.device(backend.device)))
        assert result.outcome == "passed", result
