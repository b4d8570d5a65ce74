"""Small models with the interfaces of the known blocks, and comparisons of a patched model with the stock one."""

import copy
from collections import Counter

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import diffperf
from benchmarks.plain_networks import PlainDiT
from diffperf.patching import report
from diffperf.runtime.torch_internals import get_function_class


class PersistentModule(nn.Module):
    """Like EDM's modules, it pickles its state as a constructor argument, so a reference cycle cannot be restored."""

    def __reduce__(self):
        return restore_module, (type(self), self.__getstate__())


def restore_module(cls, state):
    module = object.__new__(cls)
    module.__setstate__(state)
    return module


class CastingNorm(nn.GroupNorm):
    def forward(self, x):
        return F.group_norm(x, self.num_groups, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class ResamplingConv(nn.Module):
    """The interface of EDM's convolution, which is no `nn.Conv2d`."""

    def __init__(self, inputs, outputs, size, resample=None):
        super().__init__()
        self.up, self.down = resample == "up", resample == "down"
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size) / (size * inputs**0.5))
        self.bias = nn.Parameter(torch.randn(outputs))
        self.register_buffer("box", torch.full((inputs, 1, 2, 2), 0.25) if resample else None)

    def forward(self, x):
        if self.box is not None:
            x = (F.conv_transpose2d if self.up else F.conv2d)(x, self.box.to(x.dtype), stride=2, groups=x.shape[1])
        return F.conv2d(x, self.weight.to(x.dtype), padding=self.weight.shape[2] // 2).add_(self.bias[:, None, None])


class UNetBlock(PersistentModule):
    """The interface of EDM's block."""

    def __init__(self, inputs=16, outputs=16, adaptive_scale=False, heads=0, dropout=0.0, resample=None):
        super().__init__()
        self.adaptive_scale, self.num_heads, self.dropout, self.skip_scale = adaptive_scale, heads, dropout, 0.7
        self.norm0, self.norm1 = CastingNorm(2, inputs), CastingNorm(4, outputs, eps=1e-3)
        self.conv0, self.conv1 = ResamplingConv(inputs, outputs, 3, resample), ResamplingConv(outputs, outputs, 3)
        self.affine = nn.Linear(6, 2 * outputs if adaptive_scale else outputs)
        self.skip = ResamplingConv(inputs, outputs, 1, resample) if resample or inputs != outputs else None
        if heads:
            self.norm2 = CastingNorm(2, outputs)
            self.qkv, self.proj = ResamplingConv(outputs, 3 * outputs, 1), ResamplingConv(outputs, outputs, 1)

    def forward(self, x, emb):
        residual = self.skip(x) if self.skip else x
        features = self.conv0(F.silu(self.norm0(x)))
        condition = self.affine(emb)[..., None, None]
        if self.adaptive_scale:
            gain, offset = condition.unflatten(1, (2, -1)).unbind(1)
            features = (1 + gain) * self.norm1(features) + offset
        else:
            features = self.norm1(features + condition)
        residual = self.skip_scale * (residual + self.conv1(F.dropout(F.silu(features), self.dropout, self.training)))
        if not self.num_heads:
            return residual
        qkv = self.qkv(self.norm2(residual)).flatten(2).unflatten(1, (self.num_heads, -1, 3)).permute(3, 0, 1, 4, 2)
        weights = (qkv[0] @ qkv[1].mT / qkv.shape[4] ** 0.5).softmax(3)
        mixed = (weights @ qkv[2]).mT.reshape(residual.shape)
        return self.skip_scale * (residual + self.proj(mixed))


class GuidedBlock(nn.Module):
    """The interface of guided-diffusion's block."""

    def __init__(self, outputs=16, skip_size=1, scale_shift=False, resample=None, dropout=0.0, use_checkpoint=False):
        super().__init__()
        self.use_scale_shift_norm, self.updown, self.use_checkpoint = scale_shift, bool(resample), use_checkpoint
        self.h_upd = self.x_upd = resample or nn.Identity()
        self.in_layers = nn.Sequential(CastingNorm(2, 16), nn.SiLU(), nn.Conv2d(16, outputs, 3, padding=1))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(6, outputs * (1 + scale_shift)))
        last = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.out_layers = nn.Sequential(CastingNorm(4, outputs), nn.SiLU(), nn.Dropout(dropout), last)
        self.skip_connection = nn.Identity() if outputs == 16 else nn.Conv2d(16, outputs, skip_size, padding="same")

    def forward(self, x, emb):
        return checkpoint(self._forward, x, emb, use_reentrant=False) if self.use_checkpoint else self._forward(x, emb)

    def _forward(self, x, emb):
        hidden, condition = self.in_layers[2](self.h_upd(self.in_layers[:2](x))), self.emb_layers(emb)[..., None, None]
        if self.use_scale_shift_norm:
            hidden = torch.addcmul(condition.chunk(2, 1)[1], self.out_layers[0](hidden), 1 + condition.chunk(2, 1)[0])
        else:
            hidden = self.out_layers[0](hidden + condition)
        return self.skip_connection(self.x_upd(x)) + self.out_layers[1:](hidden)


class UNet(PersistentModule):
    def __init__(self, dropout):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 3, 3, padding=1)
        self.embed = nn.Linear(3, 6)
        self.down = UNetBlock(16, 32, heads=2, dropout=dropout, resample="down")
        self.up = UNetBlock(32, 16, adaptive_scale=True, dropout=dropout, resample="up")

    def forward(self, x, noise_level, class_labels, offset=0.0):
        emb = self.embed(torch.cat([noise_level[:, None], class_labels.expand(len(noise_level), -1)], 1)) + offset
        return self.last(self.up(self.down(self.first(x), emb), emb))


class EDMPrecond(PersistentModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.model, self.sigma_data, self.label_dim, self.use_fp16 = UNet(dropout), 0.5, 2, False

    def forward(self, x, sigma, class_labels=None, force_fp32=False, **options):
        x, sigma, labels = x.to(torch.float32), sigma.to(torch.float32).view(-1, 1, 1, 1), None
        if self.label_dim:
            rows = torch.zeros(self.label_dim, device=x.device) if class_labels is None else class_labels
            labels = rows.to(x.dtype).view(-1, self.label_dim)
        total_std = (sigma.square() + self.sigma_data**2).sqrt()
        compute_dtype = torch.float16 if x.is_cuda and self.use_fp16 and not force_fp32 else x.dtype
        f = self.model((x / total_std).to(compute_dtype), sigma.flatten().log() / 4, class_labels=labels, **options)
        return self.sigma_data / total_std * (self.sigma_data * x / total_std + sigma * f)


class ContiguousOnly(torch.autograd.Function):
    """Like a user's kernel, it requires a contiguous image and gradient."""

    @staticmethod
    def forward(ctx, x):
        return x.view(-1).flip(0).view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        return grad.view(-1).flip(0).view(grad.shape)


class Lambda(nn.Module):
    """A model whose forward is `function(self, x)`, with layers to call."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.conv, self.last = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.norm, self.layer_norm, self.linear = nn.GroupNorm(2, 8), nn.LayerNorm(8), nn.Linear(8, 8)
        perturb_parameters(self)

    def forward(self, x):
        return self.function(self, x)


def create_small_dit():
    return perturb_parameters(PlainDiT((4, 8, 8), width=32, depth=2, heads=2, classes=3, two_times=False))


def collect_report(model, *args, **kwargs):
    """Return the counts of the fused computations of one call, and its unfused rows."""
    with report(model) as found:
        model(*args, **kwargs)
    return Counter(row.computation for row in found.rows if row.is_fused), [r for r in found.rows if not r.is_fused]


def create_resnet_block(**options):
    from diffusers.models.resnet import ResnetBlock2D  # here, so that the GPU check needs no extra

    return perturb_parameters(ResnetBlock2D(**{"in_channels": 16, "temb_channels": 6, "groups": 2} | options))


def perturb_parameters(model):
    """Add noise to the parameters, since norms start as the identity, which would hide a misplaced weight."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def create_patched_copy(model, backend="cpu"):
    """The default backend is named, because `auto` fuses nothing at these sizes."""
    model = copy.deepcopy(model)
    assert diffperf.patch(model, backend=backend)
    return model


def compute_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def compute_results(model, *args, **kwargs):
    """Return the output, and the gradients of the first argument and of all parameters."""
    x = args[0].detach().requires_grad_()
    output = model(x, *args[1:], **kwargs)
    output = getattr(output, "sample", output)
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    grad_x, *grads = torch.autograd.grad(output, [x, *model.parameters()], grad_output, materialize_grads=True)
    return output, grad_x, torch.cat([grad.flatten() for grad in grads])


def assert_same(patched, stock, *args, tolerance=1e-5, **kwargs):
    for actual, expected in zip(
        compute_results(patched, *args, **kwargs), compute_results(stock, *args, **kwargs), strict=True
    ):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert compute_error(actual, expected) < tolerance


def count_fused_calls(output, op="Norm"):
    """Count the nodes of our ops whose name contains `op`, in the autograd graph of `output`."""
    visited, pending = set(), [output.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
    modules = [getattr(get_function_class(node), "__module__", "") for node in visited if op in node.name()]
    return sum(module.startswith("diffperf.ops") for module in modules)
