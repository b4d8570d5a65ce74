"""Aliases and writes inside `diffperf.jvp`: torch's own forward mode, or an error that names the cause."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad

import diffperf

# Each program has x, the primal; h and z, a real and a complex function of it; and b and c, buffers with no tangent.
AS_IN_TORCH = [
    "z.conj().mul_(2j); y = z.imag",
    "z.conj()[0] = 1j; y = z.imag",
    "view = z.conj(); z.mul_(1 + 2j); y = view.imag * 1",
    "z.conj().imag.add_(x); y = z.imag",
    "z.mH.add_(1j * x.T); y = torch.addmm(z[0].conj(), z.mH, z.conj(), beta=2j).imag",
    "z.conj().addmm_(z[:, :3].clone().conj(), z.clone()); y = z.imag",
    "y = z.conj()",
    "c.conj().add_(1j * x); y = c.imag * 1",
    "view = c.conj(); c.add_(1j * x); y = view.imag * 1",
    "c.real.add_(x); y = (c * c).real",
    "torch.view_as_complex(b.view(3, 2, 2)).add_(1j * x[:, :2]); y = b",
    "before = b.detach(); b.add_(x); y = before * x",
    "before = b.data[0]; b[0] = x[0]; y = before * x",
    "before = b.detach(); b.add_(x); before.add_(h); y = before * b",
    "b.data.copy_(x); y = b * x",
    "b.detach().add_(x); y = b * x",
    "b.add_(x); b.detach().mul_(x); y = b * x",
    "b.add_(x); b.detach_(); y = b * x",
    "b.add_(x); torch.detach_(b); y = b * x",
    "torch.detach_(h); y = h + x",
    "torch.Tensor.detach_(h); y = h + x",
    "torch.ops.aten.detach_(h); y = h + x",
    "torch.detach_(h); h.add_(x); y = h",
    "b.add_(x); b.detach_(); b.add_(h); y = b",
    "b.add_(x); y = torch.ones(3, 4).mul_(b)",
    "b.add_(x); b.numpy()[0] = 2; y = b * x",
    "b.data = h.detach(); y = b * x",
    "y = copy.deepcopy(h) * copy.copy(h) * x",
    "h.data.mul_(x); y = h * x",
    "h.detach().numpy()[0] = 2; y = h * x",
    "h.view(torch.int32).bitwise_and_(-65536); y = h * x",
    "torch.inference_mode()(h.mul_)(x); y = h * x",
    "torch.inference_mode()(lambda h: h[0].zero_())(h); y = h * x",
    "y = x * float(f'{h[0, 0]:.2f}')",
]
REJECTED = {
    "h.data = h.data.round(); y = h": r"`\.data = \.\.\.`",
    "b.add_(x); b.data = torch.ones(3, 4); y = b * x": r"`\.data = \.\.\.`",
    "y = torch.from_dlpack(h)": "data pointer",
    "y = b.set_(h)": "set_",
    "y = h.resize_(50, 4)": "resize",
    "y = torch.mul(x, x, out=b)": "mul_out",
    "y = in_thread(b.add_, x)": "another thread",
}
# Only torch's GPU builds can make these an error. In the others they must mean what they mean in torch.
SHARING_MEMORY = {
    "b.data = h; y = b * x": r"another's `\.data`",
    "b.set_(h.untyped_storage(), 0, (3, 4)); y = b * x": "data pointer",
    "y = h.share_memory_()": "data pointer",
}
if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
    REJECTED |= SHARING_MEMORY


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def build_function(program):
    def function(x):
        names = {"x": x, "h": x * x, "z": torch.complex(x, x.sin()), "b": torch.zeros(3, 4)}
        names |= {
            "c": torch.zeros(3, 4, dtype=torch.cfloat),
            "torch": torch,
            "copy": copy,
            "in_thread": in_thread,
        }
        exec(program, names)
        return names["y"]

    return function


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("program", AS_IN_TORCH)
def test_value_and_tangent_are_torchs(program):
    x, direction = torch.randn(3, 4), torch.randn(3, 4)
    with forward_ad.dual_level():
        value, tangent = forward_ad.unpack_dual(build_function(program)(forward_ad.make_dual(x, direction)))
    torch.testing.assert_close(diffperf.jvp(build_function(program), (x,), (direction,)), (value, tangent))


@pytest.mark.parametrize("program", REJECTED)
def test_an_unsupported_write_is_rejected(program):
    with pytest.raises(RuntimeError, match=REJECTED[program]):
        diffperf.jvp(build_function(program), (torch.randn(3, 4),), (torch.randn(3, 4),))
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("program", SHARING_MEMORY)
def test_a_cpu_build_of_torch_shares_memory_as_its_forward_mode_does(program, monkeypatch):
    monkeypatch.setattr("diffperf.runtime.torch_internals._set_pointer_error", None)
    test_value_and_tangent_are_torchs(program)
    with pytest.raises(RuntimeError, match="data pointer"):
        diffperf.jvp(torch.from_dlpack, (torch.ones(2),), (torch.ones(2),))


def test_a_buffer_is_an_ordinary_tensor_afterwards():
    buffer = torch.zeros(3)
    before = buffer.detach()
    _, tangent = diffperf.jvp(lambda x: buffer.add_(x) * before, (torch.full((3,), 2.0),), (torch.ones(3),))
    assert tangent.tolist() == buffer.tolist() == [2] * 3
    assert not vars(buffer)
