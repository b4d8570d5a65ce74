"""Write a run's whole sampler as one file that needs no diffperf: python -m diffperf.export --help."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from diffperf.commands.arguments import check_output_file, parse_arguments
from diffperf.commands.messages import handle_user_errors
from diffperf.commands.run_flags import RunFlags
from diffperf.exporting.plan import check_export_steps
from diffperf.exporting.program import check_export_path
from diffperf.exporting.sampler import Sampler
from diffperf.runs.model import Sampling, load
from diffperf.runs.run_directory import RunDirectory

__all__: list[str] = []


@dataclass(frozen=True)
class _Flags(RunFlags):
    """Export the EMA weights of a run with their sampler, from standard normal noise to samples."""

    out: Path
    """FILE.pt2 for torch.export.load, FILE.onnx, or a directory with --format diffusers."""
    format: Literal["program", "diffusers"] = "program"
    """The whole sampler as one file, or the LoRA or model, scheduler and model card that stock diffusers loads."""
    device: str = "cpu"
    """Where a .pt2 file runs: cpu, cuda or cuda:N."""


def _export_for_diffusers(flags: _Flags) -> None:
    if flags.out.exists() and not flags.overwrite and (not flags.out.is_dir() or any(flags.out.iterdir())):
        raise FileExistsError(f"{flags.out} exists; choose another --out, or add --overwrite")
    config = RunDirectory(flags.run).read_config()[0]
    if config.converted not in ("diffusers", "pipeline") or config.num_inference_steps is None:
        raise ValueError("--format diffusers needs a run of a diffusers model with --num-inference-steps")
    if flags.sampling != Sampling() or flags.steps not in (None, config.num_inference_steps):
        raise ValueError(f"--format diffusers takes no sampling flags: the run has {config.num_inference_steps} steps")
    network: Any = load(flags.run, checkpoint=flags.checkpoint, device=flags.device, fused=False).network
    is_lora = config.lora is not None and config.is_text_to_image
    (network.save_lora_weights if is_lora else network.save_pretrained)(flags.out)
    print(f"wrote the {'LoRA' if is_lora else 'model'} and its scheduler to {flags.out}; README.md shows the call")


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_user_errors():
        flags = parse_arguments(_Flags, arguments, "export")
        if flags.format == "diffusers":
            _export_for_diffusers(flags)
            return
        if (run := RunDirectory(flags.run)).config.is_file() and run.read_config()[0].is_text_to_image:
            raise ValueError(f"{flags.run} is a text-to-image run; export it with --format diffusers")
        check_export_path(flags.out)
        check_export_steps(flags.steps)
        check_output_file(flags.out, overwrite=flags.overwrite)
        if flags.sampling.label is not None or flags.sampling.equal_classes:
            raise ValueError("--label and --equal-classes do not apply: the file takes the labels as an input")
        model = load(flags.run, network=flags.network, checkpoint=flags.checkpoint, device=flags.device)
        calls, data = model.count_network_calls(flags.steps, flags.sampling), model.data
        if not all(parameter.isfinite().all() for parameter in model.network.parameters()):
            raise ValueError(f"the weights in {flags.run} are not finite; its training diverged")

        noise = torch.zeros(2, *data.shape, device=next(model.network.parameters()).device)
        labels = {"labels": noise.new_zeros(2, dtype=torch.long)} if model.classes else {}
        sampler, options = Sampler(model.network, model.objective), flags.sampling.get_sampler_options()
        plan = sampler.build_plan(flags.steps, options.pop("sampler"), options)
        sampler.write_plan(
            flags.out,
            plan,
            noise,
            labels,
            flags.sampling.guidance,
            {"labels": model.classes},
            model.to_data,
            flags.overwrite,
        )
        inputs = f"noise (batch, {', '.join(map(str, data.shape))})" + " and labels (batch,)" * bool(labels)
        result = "latents, not decoded" if data.latent else "images in [-1, 1]" if data.images else "samples"
        print(f"wrote {flags.out}: from {inputs} to {result}, in {calls} network call{'s' * (calls > 1)}")


if __name__ == "__main__":
    main()
