"""The two file formats of an export: writing a program, and opening the written file again to run it."""

import importlib.util
import json
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from diffperf.exporting.tracing import call_with_inputs
from diffperf.runtime.torch_internals import pytree

type RunFile = Callable[[dict[str, Any]], Tensor]

_WEIGHTS_CONFIG = "/data/weights/model_weights_config.json"
_CHUNK_BYTES = 2**24


def open_pt2(path: Path, program: ExportedProgram) -> RunFile:
    """Load the archive at `path` on the memory of `program`'s weights, after comparing them with the stored ones.

    `torch.export.load` would hold a second copy of them, so it gets an archive with one element of each weight.
    """
    reduced_path = path.with_name(f"reduced-{path.name}")
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(reduced_path, "w") as reduced:
        (config_name,) = (name for name in archive.namelist() if name.endswith(_WEIGHTS_CONFIG))
        config, replacements = json.loads(archive.read(config_name)), {}
        entries = {name: entry for name, entry in config["config"].items() if not entry["use_pickle"]}
        for name, entry in entries.items():
            record_name, layout = f"{config_name.rpartition('/')[0]}/{entry['path_name']}", entry["tensor_meta"]
            weight = program.state_dict[name].detach()
            strides = tuple(stride["as_int"] for stride in layout["strides"])
            if strides != weight.stride() or not _has_bytes(archive, record_name, weight):
                raise ValueError(f"the stored weight {name} differs from the network's")
            replacements[record_name] = bytes(weight.element_size())
            layout["strides"] = [{"as_int": 0}] * weight.ndim
        replacements[config_name] = json.dumps(config).encode()
        for name in archive.namelist():
            reduced.writestr(name, replacements[name] if name in replacements else archive.read(name))
    loaded = torch.export.load(reduced_path)
    loaded.state_dict.update({name: program.state_dict[name] for name in entries})
    return partial(call_with_inputs, loaded.module())


def _has_bytes(archive: zipfile.ZipFile, record_name: str, tensor: Tensor) -> bool:
    with archive.open(record_name) as record:
        chunks = tensor.reshape(-1).view(torch.uint8).split(_CHUNK_BYTES)
        return all(record.read(len(chunk)) == chunk.cpu().numpy().tobytes() for chunk in chunks)


def name_onnx_inputs(inputs: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors among `inputs`, each under the keys that lead to it, such as observation.goal."""
    named: dict[str, Tensor] = {}
    for keys, leaf in pytree.tree_leaves_with_path(inputs):
        if isinstance(leaf, Tensor):
            name = ".".join(str(*astuple(key)) for key in keys)
            if name in named:
                raise ValueError(f"two conditions would both be the ONNX input {name!r}; rename one")
            named[name] = leaf
    return named


def write_onnx(path: Path, program: ExportedProgram, inputs: dict[str, Any]) -> None:
    """Write `program`, whose inputs have the structure of `inputs`. Large weights go to `path` + ".data"."""
    from onnxscript import ir

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        exported: Any = torch.onnx.export(program, verbose=False)
    model, names = exported.model, list(name_onnx_inputs(inputs))
    tensor_names = {spec.arg.name for spec in program.graph_signature.input_specs if not hasattr(spec.arg, "value")}
    for value in [value for value in model.graph.inputs if value.name not in tensor_names]:  # Constants of the graph.
        model.graph.inputs.remove(value)
    for value, name in zip([*model.graph.inputs, *model.graph.outputs], [*names, "samples"], strict=True):
        value.name = name
    ir.passes.common.NameFixPass()(model)  # It renames the values that share a name with an input, the output too.
    ir.passes.common.ClearMetadataAndDocStringPass()(model)
    nodes = list(model.graph.all_nodes())
    for value in [*model.graph.inputs, *model.graph.initializers.values(), *(o for n in nodes for o in n.outputs)]:
        value.metadata_props.clear()
    exported.save(path)


def open_onnx(path: Path) -> RunFile:
    """Open the file in ONNX Runtime or, on a Python that has no build of it, in ONNX's reference evaluator."""
    if importlib.util.find_spec("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.disable_prepacking", "1")  # External weights then stay mapped.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        session: Any = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    else:
        from onnx.reference import ReferenceEvaluator

        session = ReferenceEvaluator(str(path))

    def run_file(inputs: dict[str, Any]) -> Tensor:
        arrays = {name: tensor.cpu().numpy() for name, tensor in name_onnx_inputs(inputs).items()}
        with np.errstate(all="ignore"):  # The reference evaluator computes both branches of a selection.
            return torch.from_numpy(session.run(None, arrays)[0])

    return run_file
