"""The launches of Muon's Triton kernels, for `compile_triton`."""

import torch

from diffperf.optim.matrices import MuonMatrices


def launch_kernels():
    """With aligned rows and every option, and with neither."""
    one, finite = torch.ones(()), torch.tensor(True)
    weight, gradient, momentum = ([tensor] for tensor in torch.zeros(3, 8, 16))
    matrices = MuonMatrices(weight, gradient, momentum, backend="triton")
    matrices.step(one.double(), divisor=one, finite=finite)
    MuonMatrices(*([tensor] for tensor in torch.zeros(3, 3, 5)), backend="triton").step(one)
