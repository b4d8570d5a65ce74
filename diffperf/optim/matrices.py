"""Muon's step over many weights at once: argument checks, and the selection of a backend."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffperf.backends import registry
from diffperf.backends.interface import MuonMatrix, MuonStep
from diffperf.reference import muon as reference


class MuonMatrices:
    """Muon's momentum and update, on float32 tensors whose addresses stay fixed.

    Each weight is a matrix of its first axis by the rest, contiguous or channels-last. Its gradient and its momentum
    have its strides.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        gradients: Sequence[Tensor],
        momenta: Sequence[Tensor],
        *,
        momentum: float = 0.95,
        backend: str = "auto",
    ) -> None:
        if any(len(tensors) != len(weights) for tensors in (gradients, momenta)):
            raise ValueError("each weight needs one gradient and one momentum")
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be in [0, 1), got {momentum}")
        self.momentum = momentum
        self._device = weights[0].device if weights else torch.device("cpu")
        self._matrices = [
            _view_as_matrices(tensors, self._device) for tensors in zip(weights, gradients, momenta, strict=True)
        ]
        self._written = [tensor for tensors in (weights, momenta) for tensor in tensors]
        if len({tensor.data_ptr() for tensor in self._written}) < len(self._written):
            raise ValueError("Muon was given the same memory twice")
        self.backend = registry.resolve_backend(backend, self._device.type, "muon", self._device.index)
        kernels = reference if self.backend == "reference" else registry.load_backend(self.backend).backend
        self._run = kernels.muon(self._matrices) if weights else None

    @torch.no_grad()
    def step(
        self,
        lr: Tensor,
        *,
        weight_decay: float = 0.0,
        divisor: Tensor | None = None,
        finite: Tensor | None = None,
        unused: Sequence[int] = (),
    ) -> None:
        """Update the weights, without synchronising.

        The tensor arguments are scalars on the device. The gradient is divided by `divisor`, and is left as it is.
        Unless `finite`, nothing changes. The weights whose indices are in `unused` are skipped.
        """
        if self._run is None:
            return
        if not all(0 <= index < len(self._matrices) for index in unused):
            raise IndexError(f"unused must hold indices of the {len(self._matrices)} weights, not {unused}")
        step = MuonStep(
            self._check_scalar("lr", lr),
            float(self.momentum),
            float(weight_decay),
            None if divisor is None else self._check_scalar("divisor", divisor),
            None if finite is None else self._check_scalar("finite", finite, (torch.bool,)),
            list(unused),
        )
        self._run(step)
        torch.autograd.graph.increment_version(self._written)  # The kernels bypass autograd's version counters.

    def _check_scalar(self, name: str, value: Tensor, dtypes: tuple = (torch.float32, torch.float64)) -> Tensor:
        if not isinstance(value, Tensor) or value.numel() != 1 or value.dtype not in dtypes:
            raise TypeError(f"{name} must be a tensor of one {' or '.join(map(str, dtypes))}, not {value!r}")
        if value.device != self._device:
            raise ValueError(f"{name} is on {value.device}, but the weights are on {self._device}")
        return value.view(()) if value.ndim else value


def _view_as_matrices(tensors: Sequence[Tensor], device: torch.device) -> MuonMatrix:
    """View them with their columns in the order of memory, which the orthogonalisation does not depend on."""
    weight = tensors[0]
    if weight.ndim < 2 or weight.numel() == 0:
        raise ValueError(f"Muon takes weights of two or more axes that are not empty, not {tuple(weight.shape)}")
    axes = [0, *sorted(range(1, weight.ndim), key=weight.stride, reverse=True)]
    views = []
    for tensor in tensors:
        if type(tensor.detach()) is not Tensor:
            raise TypeError(f"Muon takes plain tensors, not a {type(tensor).__name__}")
        if tensor.dtype != torch.float32:
            raise TypeError(f"Muon takes float32 tensors, not {tensor.dtype}; for 16 bits, use autocast")
        if tensor.device != device:
            raise ValueError(f"Muon's tensors must be on one device, not on {device} and {tensor.device}")
        if tensor.shape != weight.shape or not tensor.permute(axes).is_contiguous():
            raise ValueError(
                f"the weight of shape {tuple(weight.shape)} must be contiguous or channels-last, and its gradient "
                f"and momentum must have its shape and strides, not {tuple(tensor.shape)}, {tensor.stride()}"
            )
        views.append(tensor.detach().permute(axes).view(len(weight), -1))
    return MuonMatrix(*views)
