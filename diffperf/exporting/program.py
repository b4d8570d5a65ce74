"""Writing a sampler as a file of `torch.export` or ONNX, which must reproduce the network before it is kept."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn

from diffperf.conversion.comparison import compute_relative_error, use_reproducible_float32
from diffperf.conversion.copies import copy_module, gather_float32
from diffperf.conversion.weights import gather_tensor, is_sharded, reshard, write_on_main_process
from diffperf.exporting.formats import RunFile, open_onnx, open_pt2, write_onnx
from diffperf.exporting.tracing import (
    ExampleInputs,
    Run,
    build_sampler_module,
    call_with_inputs,
    summarize_error,
    trace_program,
)
from diffperf.model_utils import Conditions
from diffperf.model_utils.training_record import record_training
from diffperf.runtime.extras import import_extra
from diffperf.runtime.files import create_scratch_directory, expand_path, write_atomically
from diffperf.runtime.precision import HALF_TYPES
from diffperf.runtime.torch_internals import pytree

SUFFIXES = (".pt2", ".onnx")
_CHECKED_BATCH_SIZES = (1, 3)
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 2e-3, 0.1  # Of the samples' norm, after every step of the sampler.


def check_export_path(path: Path) -> None:
    if path.suffix not in SUFFIXES:
        raise ValueError(f"the file's name must end in {' or '.join(SUFFIXES)}, not {path.name!r}")
    if not expand_path(path).parent.is_dir():
        raise FileNotFoundError(f"the directory {path.parent} does not exist")
    if path.suffix == ".onnx":
        import_extra("onnxscript", "onnx")


def write_program(
    path: Path, network: nn.Module, run: Run, noise: Tensor, conditions: Conditions, *, overwrite: bool = True
) -> None:
    """Write `run(network, noise, conditions)` to `path`. `noise` and `conditions` give the shapes of its inputs.

    For a sharded network this is collective. Rank 0 then exports on the CPU, from weights in memory-mapped files.
    """
    path = expand_path(path)
    if not is_sharded(network):
        check_export_path(path)
        _write_checked(path, network, run, ExampleInputs(noise, conditions), overwrite)
        return
    reshard(network)
    write_on_main_process(lambda: check_export_path(path), is_collective=True)
    with ExitStack() as stack:
        directory = write_on_main_process(
            lambda: stack.enter_context(create_scratch_directory(path.parent)), is_collective=True
        )

        def map_to_file(parameter: Tensor) -> Tensor:
            whole = gather_tensor(parameter)
            mapped = write_on_main_process(lambda: _copy_to_file(whole, directory), is_collective=True)
            return mapped if distributed.get_rank() == 0 else torch.empty(0)  # type: ignore[return-value]

        gathered = copy_module(network, map_to_file, lambda buffer: buffer.to("cpu", copy=True))
        example = ExampleInputs(*pytree.tree_map_only(Tensor, Tensor.cpu, (noise, dict(conditions))))
        write_on_main_process(lambda: _write_checked(path, gathered, run, example, overwrite), is_collective=True)


def _copy_to_file(tensor: Tensor, directory: Path | None) -> Tensor:
    with tempfile.NamedTemporaryFile(dir=directory) as file:  # The mapping outlives the file's name.
        file.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, False, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)


def _write_checked(path: Path, network: nn.Module, run: Run, example: ExampleInputs, overwrite: bool) -> None:
    if path.suffix == ".onnx":
        network, example = _replace_bfloat16(network, example)
    module = build_sampler_module(network, run, example.conditions)
    program = trace_program(module, example)
    with ExitStack() as after_program, write_atomically(path, overwrite=overwrite) as partial:
        if path.suffix == ".pt2":
            torch.export.save(program, partial)
        else:
            write_onnx(partial, program, example.make_batch(1))
        try:
            run_file = open_pt2(partial, program) if path.suffix == ".pt2" else open_onnx(partial)
            _compare_outputs(module, run_file, example, shares_generator=path.suffix == ".pt2")
        except OSError:
            raise
        except Exception as error:  # Each runtime has exception types of its own.
            raise ValueError(f"{path} was not written, because its check failed: {summarize_error(error)}") from error
        for weights in partial.parent.glob("*.data"):  # Torch puts more than 1.5 GiB of them beside an ONNX file.
            weights.replace(after_program.enter_context(write_atomically(path.with_name(weights.name))))


def _get_dtypes(network: nn.Module) -> set[torch.dtype]:
    return {tensor.dtype for tensor in (*network.parameters(), *network.buffers())}


def _replace_bfloat16(network: nn.Module, example: ExampleInputs) -> tuple[nn.Module, ExampleInputs]:
    """ONNX Runtime has almost no bfloat16 kernels, and NumPy no such type, so the file computes in float32."""
    if torch.bfloat16 in _get_dtypes(network):
        network = copy_module(network, gather_float32, lambda x: x.float() if x.dtype in HALF_TYPES.values() else x)
        record_training(network, precision="fp32")
    conditions = pytree.tree_map_only(
        Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, dict(example.conditions)
    )
    return network, ExampleInputs(example.noise, conditions)


def _compare_outputs(module: nn.Module, run_file: RunFile, example: ExampleInputs, shares_generator: bool) -> None:
    """A runtime with a random number generator of its own cannot repeat the values of a stochastic sampler."""
    device = example.noise.device
    tolerance = _HALF_TOLERANCE if _get_dtypes(module) & set(HALF_TYPES.values()) else _FLOAT32_TOLERANCE

    def run_seeded(run: RunFile, inputs: dict[str, Any], seed: int) -> Tensor:
        with use_reproducible_float32(device, seed):
            return run(inputs).to(device)

    def run_module(inputs: dict[str, Any]) -> Tensor:
        return call_with_inputs(module, inputs)

    for batch_size in _CHECKED_BATCH_SIZES:
        inputs = example.make_batch(batch_size)
        inputs["noise"] = torch.randn(inputs["noise"].shape, generator=torch.Generator().manual_seed(2)).to(device)
        expected, actual = run_seeded(run_module, inputs, 0), run_seeded(run_file, inputs, 0)
        if not expected.isfinite().all():
            raise ValueError("the network's samples are not finite for these conditions")
        error = compute_relative_error(actual, expected)
        if error <= tolerance:
            continue
        if shares_generator or error == torch.inf or torch.equal(run_seeded(run_module, inputs, 1), expected):
            raise ValueError(f"at batch size {batch_size}, its samples differ from the network's by {error:.2%}")
