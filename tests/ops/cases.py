"""Typical arguments for every op, and the comparison with float64."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest
import torch

from diffperf import ops

ROUNDING = {torch.float16: 2**-11, torch.bfloat16: 2**-8}


@dataclass(frozen=True)
class Case:
    """An op with its arguments. `data` holds its large tensors, and gradients flow to the names in `wrt`."""

    op: Callable
    data: dict
    wrt: tuple
    others: dict = field(default_factory=dict)

    def with_options(self, **options):
        return replace(self, others=self.others | options)

    def with_data(self, **data):
        return replace(self, data=self.data | data)

    def map_data(self, function):
        return replace(self, data={name: function(value) for name, value in self.data.items()})

    def arguments(self, device="cpu", dtype=None):
        """Return the op's keyword arguments as new leaf tensors with the same strides and offsets."""

        def make_leaf(name, value):
            if not isinstance(value, torch.Tensor):
                return value
            if dtype and value.is_floating_point():
                value = value.to(dtype)
            elif value.device.type != device:
                storage = value.new_empty(0).set_(value.untyped_storage()).to(device)
                value = storage.as_strided(value.shape, value.stride(), value.storage_offset())
            return value.detach().requires_grad_(name in self.wrt)

        return {name: make_leaf(name, value) for name, value in (self.data | self.others).items()}

    def call(self, backend, arguments=None):
        outputs = self.op(**(arguments or self.arguments(backend.device)), backend=backend.name)
        return outputs if isinstance(outputs, tuple) else (outputs,)


def make_grad_outputs(outputs):
    """Return a grad_output for each of `outputs`, in multiples of 1/16, which are exact in every dtype."""
    generator = torch.Generator().manual_seed(1)
    samples = (torch.randint(-8, 8, out.shape, generator=generator) / 8 + 1 / 16 for out in outputs)
    return [out.detach().clone().copy_(values) for out, values in zip(outputs, samples, strict=True)]


def compute_gradients(case, arguments, outputs, grad_outputs=make_grad_outputs):
    outputs = [out for out in outputs if out.requires_grad]
    return torch.autograd.grad(outputs, [arguments[name] for name in case.wrt], grad_outputs(outputs))


def run_case(case, backend, grad_outputs=make_grad_outputs):
    arguments = case.arguments(backend.device)
    outputs = case.call(backend, arguments)
    return outputs, compute_gradients(case, arguments, outputs, grad_outputs)


def assert_thread_count_invariant(case, backend):
    thread_count, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(run_case(case, backend))
    finally:
        torch.set_num_threads(thread_count)
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], atol=0, rtol=0)


def run_in_float64(case, grad_outputs=make_grad_outputs):
    arguments = case.arguments(dtype=torch.float64)
    arguments.pop("dtype", None)
    outputs = case.op(**arguments, backend="reference")
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return outputs, compute_gradients(case, arguments, outputs, grad_outputs)


_cached_expected = {}


def _run_in_float64_cached(case, grad_outputs):
    """On large data the reference takes far longer than a kernel, so the next backend reuses its result."""
    if max(value.numel() for value in case.data.values()) < 2**17:
        return run_in_float64(case, grad_outputs)

    def compute_digest(value):
        if not isinstance(value, torch.Tensor):
            return value
        return (
            value.shape,
            value.dtype,
            zlib.crc32(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()),
        )

    key = (
        case.op,
        case.wrt,
        grad_outputs,
        *((name, compute_digest(value)) for name, value in (case.data | case.others).items()),
    )
    if key not in _cached_expected:
        _cached_expected.clear()
        _cached_expected[key] = [
            [result.detach() for result in results] for results in run_in_float64(case, grad_outputs)
        ]
    return _cached_expected[key]


def compute_relative_error(actual, expected):
    difference = (actual.detach().cpu().double() - expected.detach().cpu()).norm()
    return 0.0 if difference == 0 else (difference / expected.detach().cpu().norm()).item()


def assert_close(actual, expected, tolerance, backend, message=""):
    """Within `tolerance`, plus the rounding of a 16-bit dtype, that of its subnormals included."""
    assert actual.shape == expected.shape, message
    if actual.dtype in ROUNDING:
        truncated = backend.truncates_bfloat16 and actual.dtype == torch.bfloat16
        own_rounding = max(ROUNDING[actual.dtype], compute_relative_error(expected.to(actual.dtype), expected))
        tolerance += own_rounding * (2 if truncated else 1)
    assert compute_relative_error(actual, expected) <= tolerance, message


def assert_matches_float64(case, backend, grad_outputs=make_grad_outputs, tolerances=(1e-5, 1e-4)):
    (outputs, grads), (expected_outputs, expected_grads) = (
        run_case(case, backend, grad_outputs),
        _run_in_float64_cached(case, grad_outputs),
    )
    for index, (output, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        assert_close(output, expected, tolerances[0], backend, f"output {index}")
    for name, grad, expected in zip(case.wrt, grads, expected_grads, strict=True):
        assert grad.dtype == (case.data | case.others)[name].dtype
        assert_close(grad, expected, tolerances[1], backend, f"gradient of {name}")
    return outputs, grads


def _sample_sigma(batch):
    return (torch.randn(batch) * 1.2 - 1.2).exp()


def grouped_mmd(batch=3, sample=(3, 4, 5), m=4, n=None, gap=0.1):
    y = torch.randn(batch, n or m, *sample)
    x = y + gap * torch.randn_like(y) if n is None else torch.randn(batch, m, *sample)
    scale = (0.5 + torch.rand(batch)) / torch.Size(sample).numel()
    return Case(ops.grouped_mmd, {"x": x, "y": y}, ("x", "y"), {"scale": scale})


def large_set_mmd(batch=2, sample=(3, 2, 2)):
    return grouped_mmd(batch, sample, m=70, n=33)


def imm_loss(batch=3, sample=(3, 4, 5), m=4, gap=1e-3):
    f, x0, noise = torch.randn(3, batch * m, *sample) * 0.5
    t = 0.2 + 0.7 * torch.rand(batch, dtype=torch.float64)
    times = {"t": t, "r": t - gap * 0.1, "s": t * 0.4 * torch.rand_like(t)}
    data = {
        "f": f.clone(),
        "f_target": f + gap * torch.randn_like(f),
        "x0": x0.clone(),
        "noise": noise.clone(),
    }
    return Case(ops.imm_loss, data, ("f",), times)


def _sample_data(names, batch, sample):
    return {name: torch.randn((batch, *sample)) for name in names}


def edm_input(batch=3, sample=(3, 4, 5)):
    data = _sample_data(["x0", "noise"], batch, sample)
    return Case(ops.edm_input, data, ("x0", "noise"), {"sigma": _sample_sigma(batch)})


def edm_output(batch=3, sample=(3, 4, 5)):
    return Case(ops.edm_output, _sample_data(["f", "x"], batch, sample), ("f", "x"), {"sigma": _sample_sigma(batch)})


def edm_loss(batch=3, sample=(3, 4, 5)):
    data = _sample_data(["f", "x0", "x"], batch, sample)
    return Case(ops.edm_loss, data, ("f",), {"sigma": _sample_sigma(batch)})


def td_loss(batch=3, sample=(3, 4, 5)):
    data = _sample_data(["f", "f_target", "x0", "x", "x_target"], batch, sample)
    return Case(ops.td_loss, data, ("f",), {"sigma": _sample_sigma(batch)})


def td_residual(batch=3, sample=(3, 4, 5)):
    coefficients = {name: 0.1 + torch.rand(batch) for name in ("gain", "gain_target", "weight")}
    return Case(ops.td_residual, _sample_data(["d", "d_target", "x0"], batch, sample), ("d",), coefficients)


def meanflow_loss(batch=3, sample=(3, 4, 5)):
    t = torch.rand(batch)
    data = _sample_data(["u", "u_dot", "v"], batch, sample)
    return Case(ops.meanflow_loss, data, ("u",), {"t": t, "r": t * torch.rand(batch)})


def group_norm(batch=3, sample=(6, 4, 5), groups=2):
    affine = {"weight": 1 + 0.3 * torch.randn(sample[0]), "bias": torch.randn(sample[0])}
    return Case(ops.group_norm, _sample_data(["x"], batch, sample), ("x", *affine), affine | {"groups": groups})


def group_norm_silu(batch=3, sample=(6, 4, 5), groups=2):
    base = group_norm(batch, sample, groups)
    modulations = {name: 0.5 * torch.randn(batch, sample[0]) for name in ("add", "scale", "shift")}
    options = base.others | modulations | {"dropout": 0.25, "seed": torch.tensor([-(2**40) - 7])}
    return Case(ops.group_norm_silu, base.data, (*base.wrt, *modulations), options)


def layer_norm_modulate(batch=3, sample=(5, 12)):
    modulations = {name: 0.5 * torch.randn(batch, sample[1]) for name in ("scale", "shift")}
    return Case(ops.layer_norm_modulate, _sample_data(["x"], batch, sample), ("x", *modulations), modulations)


def gated_layer_norm_modulate(batch=3, sample=(5, 12)):
    modulations = {name: 0.5 * torch.randn(batch, sample[1]) for name in ("gate", "scale", "shift")}
    data = _sample_data(["x", "branch"], batch, sample)
    return Case(ops.gated_layer_norm_modulate, data, (*data, *modulations), modulations)


def conv3x3(batch=3, sample=(5, 6, 9), outputs=4):
    sample = (*sample, 1)[:3]
    parameters = {"weight": torch.randn(outputs, sample[0], 3, 3) / 6, "bias": torch.randn(outputs)}
    data = {"x": torch.randn(batch, *sample), "residual": torch.randn(batch, outputs, *sample[1:])}
    return Case(ops.conv3x3, data, (*data, *parameters), parameters | {"scale": 0.7})


def _list_case_factories(*families):
    """A public op's factory has the op's name, so collection fails if an entry of `ops.OPS` has none."""
    return [globals()[op.name] for op in ops.OPS if op.family in families and op.name in ops.__all__]


MAPS = [edm_input, edm_output]
LOSSES = [*(make for make in _list_case_factories("rows", "mmd") if make not in MAPS), large_set_mmd]
PREDICTIONS = [make for make in LOSSES if make not in (grouped_mmd, large_set_mmd)]  # with a gradient to one input
NORMS = _list_case_factories("group_norm", "layer_norm")
EVERY_OP = [*LOSSES, *MAPS, *NORMS, *_list_case_factories("conv")]


def parametrize_ops(*factories):
    """Parametrises `make` over these functions."""
    marks = dict.fromkeys(NORMS, pytest.mark.norm) | {conv3x3: pytest.mark.conv}
    return pytest.mark.parametrize(
        "make", [pytest.param(make, id=make.__name__, marks=marks.get(make, ())) for make in factories]
    )


every_op = parametrize_ops(*EVERY_OP)
