"""Fused forward passes for the blocks of diffusers, EDM and guided-diffusion.

A block is recognised by its layers' names alone. Each function here assumes what such a block computes, and runs
only after block_check.py has verified that assumption. It may therefore raise on a block that it does not fit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from diffperf import ops
from diffperf.ops.conv import convolve_like_torch, get_fallback_reason
from diffperf.patching import reporting


class FusedLayers(NamedTuple):
    """Runs a block's layers on the ops of `backend`, and reports them. Images have shape (B, C, H, W)."""

    backend: str
    seed: Tensor | None = None  # of the dropout mask; None draws it from torch's generator

    def normalize(self, x: Tensor, norm: Any) -> Tensor:
        reporting.record_row("group norm", None, norm)
        return ops.group_norm(x, norm.num_groups, norm.weight, norm.bias, eps=norm.eps, backend=self.backend)

    def activate(self, x: Tensor, norm: Any, **options: Any) -> Tensor:
        """Return `ops.group_norm_silu` of `x` with the parameters of `norm`."""
        self._report_activation(norm, options)
        parameters = norm.num_groups, norm.weight, norm.bias
        return ops.group_norm_silu(x, *parameters, eps=norm.eps, seed=self.seed, backend=self.backend, **options)

    def convolve(self, x: Tensor, conv: Any, **options: Any) -> Tensor:
        self._report_convolution(x, conv)
        return ops.block_conv(x, conv.weight, conv.bias, backend=self.backend, **options)

    def activate_and_convolve(self, x: Tensor, norm: Any, conv: Any, **options: Any) -> tuple[Tensor, ...]:
        """Return `ops.norm_conv` of `x` with the parameters of `norm` and `conv`."""
        self._report_activation(norm, options)
        self._report_convolution(x, conv)
        parameters = norm.num_groups, norm.weight, norm.bias, conv.weight
        options.setdefault("bias", conv.bias)
        return ops.norm_conv(x, *parameters, eps=norm.eps, seed=self.seed, backend=self.backend, **options)

    def _report_activation(self, norm: nn.Module, options: dict[str, Any]) -> None:
        if reporting.active_reports:
            modulation, dropout = " + modulation" * ("shift" in options), " + dropout" * bool(options.get("dropout"))
            reporting.record_row(f"group norm{modulation} + SiLU{dropout}", None, norm)

    def _report_convolution(self, x: Tensor, conv: Any) -> None:
        if reporting.active_reports:
            reason = get_fallback_reason(self.backend, (x, conv.weight, conv.bias))
            reporting.record_row("convolution" if reason else reporting.describe_convolution(conv.weight), reason, conv)

    def start_residual(self, x: Tensor, norm: Any, conv: Any, shortcut: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return `conv(silu(norm(x)))`, `shortcut(x)` without its bias, and that bias. `shortcut` may be None."""
        if shortcut is not None and shortcut.weight.shape[2] != 1:
            return self.activate_and_convolve(x, norm, conv)[0], self.convolve(x, shortcut), None
        weight, bias = (None, None) if shortcut is None else (shortcut.weight, shortcut.bias)
        hidden, residual = self.activate_and_convolve(x, norm, conv, shortcut=weight, passes_x=True)
        if shortcut is not None:
            self._report_convolution(x, shortcut)
        return hidden, residual, bias

    def start_resampled_residual(
        self, x: Tensor, norm: Any, conv: Any, shortcut: Any, resample_hidden: Any, resample_input: Any
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Like `start_residual`, with a change of resolution before each convolution."""
        hidden, residual = self.convolve(resample_hidden(self.activate(x, norm)), conv), resample_input(x)
        return hidden, residual if shortcut is None else self.convolve(residual, shortcut), None

    def finish_residual(
        self,
        branches: tuple[Tensor, Tensor, Tensor | None],
        norm: Any,
        conv: Any,
        condition: Tensor | None,
        *,
        is_scale_shift: bool,
        dropout: float,
        output_scale: float = 1.0,
    ) -> Tensor:
        """Return the block's output from the result of `start_residual`.

        `condition` is (B or 1, C) and added before `norm`, or (B or 1, 2C) with a scale and a shift for after it.
        """
        hidden, residual, shortcut_bias = branches
        options: dict[str, Any] = {"residual": residual, "scale": output_scale, "residual_scale": output_scale}
        if condition is not None:
            condition = condition.expand(len(hidden), -1)
        bias = conv.bias
        if shortcut_bias is not None:
            bias = shortcut_bias if bias is None else bias + shortcut_bias
        if not is_scale_shift or condition is None:
            return self.activate_and_convolve(hidden, norm, conv, bias=bias, add=condition, dropout=dropout, **options)[
                0
            ]
        scale, shift = condition.chunk(2, dim=1)
        hidden = self.activate(hidden, norm, scale=scale, shift=shift, dropout=dropout)
        self._report_convolution(hidden, conv)
        return ops.block_conv(hidden, conv.weight, bias, backend=self.backend, **options)


def _get_module_dropout(dropout: Any) -> float:
    return float(dropout.p) if dropout.training else 0.0


def _get_edm_dropout(block: Any) -> float:
    return float(block.dropout) if block.training else 0.0


def _run_diffusers_resnet(layers: FusedLayers, block: Any, input_tensor: Tensor, temb: Tensor | None) -> Tensor:
    first_layers = block.norm1, block.conv1, block.conv_shortcut
    if (resample := block.downsample if block.upsample is None else block.upsample) is None:
        branches = layers.start_residual(input_tensor, *first_layers)
    else:
        branches = layers.start_resampled_residual(input_tensor, *first_layers, resample, resample)
    condition = None
    if block.time_emb_proj is not None and temb is not None:
        condition = block.time_emb_proj(temb if block.skip_time_act else F.silu(temb))
    return layers.finish_residual(
        branches,
        block.norm2,
        block.conv2,
        condition,
        is_scale_shift=block.time_embedding_norm == "scale_shift",
        dropout=_get_module_dropout(block.dropout),
        output_scale=1 / float(block.output_scale_factor),
    )


def _run_guided_diffusion_block(layers: FusedLayers, block: Any, x: Tensor, emb: Tensor) -> Tensor:
    (first_norm, _, first_conv), (norm, _, dropout, conv) = block.in_layers, block.out_layers
    first_layers = first_norm, first_conv, block.skip_connection if hasattr(block.skip_connection, "weight") else None
    if getattr(block, "updown", False):
        branches = layers.start_resampled_residual(x, *first_layers, block.h_upd, block.x_upd)
    else:
        branches = layers.start_residual(x, *first_layers)
    condition, probability = block.emb_layers(emb), _get_module_dropout(dropout)
    return layers.finish_residual(
        branches, norm, conv, condition, is_scale_shift=block.use_scale_shift_norm, dropout=probability
    )


def _run_edm_block(layers: FusedLayers, block: Any, x: Tensor, emb: Tensor) -> Tensor:
    if block.conv0.up or block.conv0.down:  # These convolutions apply their own resampling filter.
        branches: Any = block.conv0(layers.activate(x, block.norm0)), block.skip(x), None
    else:
        branches = layers.start_residual(x, block.norm0, block.conv0, block.skip)
    scale = float(block.skip_scale)
    x = layers.finish_residual(
        branches,
        block.norm1,
        block.conv1,
        block.affine(emb),
        is_scale_shift=block.adaptive_scale,
        dropout=_get_edm_dropout(block),
        output_scale=scale,
    )
    if not block.num_heads:
        return x
    projected = layers.convolve(layers.normalize(x, block.norm2), block.qkv)
    query, key, value = projected.flatten(2).mT.unflatten(2, (block.num_heads, -1, 3)).permute(4, 0, 2, 1, 3)
    # Like EDM's attention, and unlike torch's fused kernels, this has a second derivative.
    score_dtype = torch.promote_types(query.dtype, torch.float32)
    scores = (query.to(score_dtype) * query.shape[3] ** -0.5) @ key.to(score_dtype).mT
    attended = _merge_heads(scores.softmax(3).to(value.dtype) @ value, x)
    return layers.convolve(attended, block.proj, scale=scale, residual=x, residual_scale=scale)


def _merge_heads(tokens: Tensor, like: Tensor) -> Tensor:
    """Convert (B, heads, H·W, C / heads) to a channels-last image with the height and width of `like`."""
    return tokens.transpose(1, 2).reshape(len(like), *like.shape[2:], -1).permute(0, 3, 1, 2)


def _split_heads(image: Tensor, head_count: int) -> Tensor:
    """Convert (B, C, H, W) to (B, heads, H·W, C / heads), which is a view of a channels-last image."""
    return image.permute(0, 2, 3, 1).flatten(1, 2).unflatten(2, (head_count, -1)).transpose(1, 2)


def _run_diffusers_attention(layers: FusedLayers, block: Any, hidden_states: Tensor, temb: Any = None) -> Tensor:
    def project(image: Tensor, linear: Any) -> Tensor:
        return ops.block_conv(image, linear.weight[:, :, None, None], linear.bias, backend=layers.backend)

    x = hidden_states.contiguous(memory_format=torch.channels_last)
    normalized = layers.normalize(x, block.group_norm)
    query, key, value = (
        _split_heads(project(normalized, linear), block.heads) for linear in (block.to_q, block.to_k, block.to_v)
    )
    output = project(_merge_heads(ops.attention(query, key, value, backend=layers.backend), x), block.to_out[0])
    output = output + x if block.residual_connection else output
    return output if block.rescale_output_factor == 1 else output / block.rescale_output_factor


def _run_upsampling(layers: FusedLayers, block: Any, hidden_states: Tensor, output_size: None = None) -> Tensor:
    if output_size is not None:
        raise ValueError(f"output_size must be None, got {output_size}")
    x, weight, bias = hidden_states, block.conv.weight, block.conv.bias
    reason = get_fallback_reason(layers.backend, (x, weight, bias), upsample=True)
    reporting.record_row("convolution" if reason else "upsampling + 3×3 convolution", reason, block.conv)
    if reason:
        return F.conv2d(F.interpolate(x, scale_factor=2), weight, bias, padding=1)
    # The original block does not save `x` for the backward pass, so its caller may overwrite `x`.
    return convolve_like_torch(x.clone() if torch.is_grad_enabled() else x, weight, bias, x, upsample=True)


@dataclass(frozen=True, eq=False)
class BlockType:
    """A family of blocks, and the function `run(layers, block, *args, **kwargs)` that replaces their `method`."""

    computation: str  # its name in the report
    layer_names: frozenset[str]  # the child modules that identify it
    run: Callable[..., Tensor]
    method: str = "forward"
    get_dropout: Callable[[Any], float] = lambda block: 0.0
    has_norm: bool = True


BLOCK_TYPES = (
    BlockType(
        "residual block",
        frozenset({"norm1", "conv1", "norm2", "dropout", "conv2", "nonlinearity"}),
        _run_diffusers_resnet,
        get_dropout=lambda block: _get_module_dropout(block.dropout),
    ),
    BlockType(
        "residual block",
        frozenset({"norm0", "conv0", "affine", "norm1", "conv1"}),
        _run_edm_block,
        get_dropout=_get_edm_dropout,
    ),
    BlockType(
        "residual block",
        frozenset({"in_layers", "emb_layers", "out_layers", "skip_connection"}),
        _run_guided_diffusion_block,
        method="_forward",  # `forward` wraps it in the repository's own activation checkpointing.
        get_dropout=lambda block: _get_module_dropout(block.out_layers[2]),
    ),
    BlockType("attention block", frozenset({"group_norm", "to_q", "to_k", "to_v", "to_out"}), _run_diffusers_attention),
)
UPSAMPLING = BlockType("upsampling block", frozenset({"conv"}), _run_upsampling, has_norm=False)


def find_block_type(module: nn.Module) -> BlockType | None:
    """Return the type of block that `module` appears to be, if any."""
    layer_names = {name for name, _ in module.named_children()}
    for block_type in (*BLOCK_TYPES, UPSAMPLING) if "Upsample" in type(module).__name__ else BLOCK_TYPES:
        if block_type.layer_names <= layer_names and hasattr(module, block_type.method):
            return block_type
    return None
