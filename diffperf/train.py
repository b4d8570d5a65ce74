"""Train a diffusion model: python -m diffperf.train --help."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from diffperf.commands.memory import keep_freed_memory
from diffperf.commands.messages import handle_user_errors
from diffperf.commands.train_flags import parse_flags
from diffperf.data.dataset import summarize_dataset
from diffperf.runs.build import build_objective, count_parameters, open_data
from diffperf.runs.config import Config, format_flag_value, get_relevant_flags
from diffperf.runs.converted import build_or_convert, find_kept_source
from diffperf.runs.factories import Factories
from diffperf.runs.loop import run_training
from diffperf.runs.presets import get_preset_data
from diffperf.runs.resolve import check_batch_split, fit_to_data, resolve_for_network
from diffperf.runs.run_directory import RunDirectory
from diffperf.runs.text_to_image import summarize_captioned_images
from diffperf.training.auto_settings import resolve_cuda_graphs
from diffperf.training.distributed import DistributedContext

__all__: list[str] = []


def _print_dry_run(config: Config, factories: Factories) -> None:
    world = DistributedContext.from_environment()
    check_batch_split(config, world.size)
    resumed_run = RunDirectory(Path(config.out)) if config.resume and config.out else None
    if config.data is None and config.preset is not None:
        data = get_preset_data(config.preset)
    elif config.is_text_to_image:
        data = summarize_captioned_images(config, str(find_kept_source(config, resumed_run) or config.init_from))
    else:
        data = summarize_dataset(open_data(config, factories.data))
    config = fit_to_data(config, data)
    with nullcontext() if factories.network or config.converted else torch.device("meta"):
        network, _ = build_or_convert(config, data, factories.network, resumed_run)
    device = world.device(config.device)
    splits_groups = (config.micro_batch_size or config.batch_size) < build_objective(config).group_size
    supports_graphs = world.size == 1 and not (config.is_sharded or splits_groups)
    cuda_graphs = resolve_cuda_graphs(config.cuda_graphs, network, device, supports_graphs)
    config = replace(resolve_for_network(config, network, device), cuda_graphs=cuda_graphs)
    if not world.is_main_process:
        return
    for flag, value in get_relevant_flags(config).items():
        if flag not in ("dry-run", "converted"):
            print(f"{flag}: {format_flag_value(value)}")
    noun = "images" if data.images else "samples"
    count = f"{data.count:,}" if data.count else "a stream"
    print(f"\n{noun}: {count} of {'×'.join(map(str, data.shape))}, in {data.classes} classes")
    print(f"parameters: {count_parameters(network):,}")


def main(arguments: Sequence[str] | None = None) -> None:
    torch.backends.cudnn.benchmark = True  # Shapes never change, so the search for kernels pays.
    with handle_user_errors():
        config, factories = parse_flags(sys.argv[1:] if arguments is None else arguments)
        if config.dry_run:
            _print_dry_run(config, factories)
        elif run := run_training(config, factories):
            image_paths = (str(path) for path in (run.samples_image, run.loss_plot) if path.exists())
            print(f"done: see {' and '.join(image_paths)}")


if __name__ == "__main__":
    keep_freed_memory()
    main()
