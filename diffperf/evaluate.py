"""Score trained runs against their data: python -m diffperf.evaluate --help."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import tyro

from diffperf.commands.arguments import parse_arguments, prepare_plot_file
from diffperf.commands.memory import keep_freed_memory
from diffperf.commands.messages import format_error, handle_user_errors
from diffperf.data.dataset import Dataset, DataSummary, summarize_dataset
from diffperf.data.latents import Convention
from diffperf.data.reading import VERSION, ReadingFlags
from diffperf.evaluation.features import resolve_feature_name
from diffperf.evaluation.metrics import METRICS, MetricName
from diffperf.evaluation.plot import plot_quality
from diffperf.evaluation.results import (
    Result,
    append_result,
    check_writable,
    filter_results,
    read_results,
    select_comparable_results,
)
from diffperf.evaluation.scorer import Scorer, track_progress
from diffperf.runs.build import open_data
from diffperf.runs.config import Config
from diffperf.runs.factories import import_factory
from diffperf.runs.model import Sampling, TrainedModel, load
from diffperf.runs.resolve import resolve_config
from diffperf.runs.run_directory import RunDirectory
from diffperf.runs.weights_metadata import describe_latent_mismatch
from diffperf.runtime.devices import select_device
from diffperf.runtime.files import write_atomically
from diffperf.runtime.settings import NonNegative, at_least, check_settings

__all__: list[str] = []

_DEFAULT_SAMPLE_COUNT = 50_000


@dataclass
class _Flags(ReadingFlags):
    """Measure the distance between a run's samples and its data, and add it to RUN/evaluations.jsonl.

    By default, the training data is read as the first run read it, and other --data at that run's resolution.
    """

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """One or more run directories."""
    data: str | None = None
    """The reference images, or module:factory. Defaults to the training data."""
    latents: Convention | None = None
    """How the latents in --data were made. Defaults to the first run's."""
    vae: str | None = None
    """The VAE that decodes latents, by name or directory. Defaults to the run's."""
    checkpoint: int | None = None
    """The step of a checkpoint in the run's checkpoints/ directory. Defaults to the newest."""
    network: str | None = None
    """module:factory, for runs of your own network."""
    metric: MetricName | None = None
    """frechet (the default), kid (unbiased, so the one for few samples) or cmmd."""
    features: str | None = None
    """inception[:PATH] (the default), dinov2[:NAME], clip[:NAME] (the default of cmmd), or pixels (no download)."""
    num: Annotated[int | None, at_least(2)] = None
    """Number of samples. Defaults to 50,000, or to the size of the data if that is less."""
    reference_num: Annotated[int | None, at_least(2)] = None
    """Compare with a fixed random subset of this size. Defaults to all the data."""
    steps: Annotated[tuple[int, ...], at_least(1)] = ()
    """One or more numbers of sampling steps. Defaults to what diffperf.sample takes."""
    seed: NonNegative[int | None] = None
    """Determines the noise, together with each sample's index. Defaults to 0."""
    batch_size: Annotated[int, at_least(1)] = 64
    """Images in one forward pass."""
    device: str | None = None
    """cpu, cuda or cuda:N. Defaults to a GPU if there is one."""
    stored: bool = False
    """Compute nothing, and plot the newest stored results that can be compared."""
    out: Path | None = None
    """The plot's image file. With several runs or steps, it defaults to quality.png in the first run."""
    overwrite: bool = False
    """Replace --out if it exists."""
    sampling: tyro.conf.OmitArgPrefixes[Sampling] = field(default_factory=Sampling)

    def get_set_flags(self) -> dict[str, Any]:
        return super().get_set_flags() | {name: value for name in ("latents", "vae") if (value := getattr(self, name))}


def _check_flags(flags: _Flags) -> None:
    if not flags.runs:
        raise ValueError("give at least one run directory")
    check_settings(flags)
    if flags.features is not None:
        resolve_feature_name(flags.features)
    if flags.data == "":
        raise ValueError("--data is empty; leave it out to compare with the training data")
    if flags.stored and (flags.get_set_flags() or flags.data or flags.network or flags.sampling != Sampling()):
        raise ValueError(
            "--stored selects only by --metric, --features, --num, --reference-num, --steps, --seed and --checkpoint"
        )
    if flags.out is not None:
        prepare_plot_file(flags.out, overwrite=flags.overwrite)


def _load_model(run: Path, reference: DataSummary, flags: _Flags) -> TrainedModel:
    """Load a run, to sample its classes at the reference's frequencies if the class counts match."""
    model = load(run, network=flags.network, checkpoint=flags.checkpoint, device=flags.device, vae=flags.vae)
    if reference.classes == model.classes:
        model.data = replace(model.data, class_counts=reference.class_counts)
    return model


def _check_run(run: Path, reference: DataSummary, config: Config, flags: _Flags) -> None:
    """Check that `run` can be sampled as asked and compared with `reference`, which came from `config`."""
    model = _load_model(run, reference, flags)
    steps = flags.steps or (model.default_steps,)
    try:
        for count in steps:
            model.count_network_calls(count, flags.sampling)
    except ValueError as error:
        raise ValueError(f"{run}: {format_error(error)}") from error
    if reference.latent and not (model.data.latent and model.vae_name == (config.vae or reference.vae)):
        vae = config.vae or reference.vae
        raise ValueError(f"the data is latents, but {run} does not use the VAE {vae}; give images as --data")
    if reference.latent and (difference := describe_latent_mismatch(model.data, reference)):
        raise ValueError(f"{run} was trained on {difference}; give images as --data")
    shape = model.data.shape
    if model.data.latent and not reference.latent:
        shape = next(model.generate_images(num=1, batch_size=1, steps=min(steps), sampling=flags.sampling)).shape[1:]
    if shape != reference.shape:
        raise ValueError(
            f"{run} generates samples of shape {shape}, but the data has {reference.shape}; see --resolution"
        )
    if model.data.images != reference.images:
        kinds = ("images", "other values")[:: 1 if model.data.images else -1]
        raise ValueError(f"{run} generates {kinds[0]}, but {config.data} is read as {kinds[1]}; see --data-range")
    is_same = (model.data.count, model.data.fingerprint) == (reference.count, reference.fingerprint)
    if not flags.data and not flags.data_split and not is_same:
        raise ValueError(f"{run} was trained on other images than {config.data} holds; give the reference as --data")
    check_writable(run)


def _hash_checkpoint(run: RunDirectory, step: int | None) -> str:
    """Hash the weights, and the settings that say how to sample from them."""
    checkpoint, digest = run.find_checkpoint(step), hashlib.sha256(run.config.read_bytes())
    for path in sorted(filter(Path.is_file, checkpoint.rglob("*"))) if checkpoint.is_dir() else [checkpoint]:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _serialize_sampling(sampling: Sampling) -> Result:
    options = asdict(sampling)
    del options["prompt"]
    if not sampling.equal_classes:  # A stored result names it only if it is set.
        del options["equal_classes"]
    return json.loads(json.dumps(options))


def _score_run(run: Path, scorer: Scorer, reference: DataSummary, num: int, flags: _Flags) -> list[Result]:
    # Hashed first: if a trainer replaces the checkpoint in between, the step no longer fits, and nothing reuses this.
    checkpoint = _hash_checkpoint(RunDirectory(run), flags.checkpoint)
    model, seed, stored, results = _load_model(run, reference, flags), flags.seed or 0, read_results(run), []
    for steps in dict.fromkeys(flags.steps or (model.default_steps,)):
        setting = {
            "samples": num,
            "seed": seed,
            "step": model.step,
            "sampling_steps": steps,
            "network_calls": model.count_network_calls(steps, flags.sampling),
            "sampling": _serialize_sampling(flags.sampling),
            "checkpoint": checkpoint,
            "reference_key": scorer.key,
        }
        if model.classes:  # Samples at other class frequencies are not reused.
            setting["class_shares"] = hashlib.sha256(repr(model.get_class_counts(flags.sampling)).encode()).hexdigest()
        if flags.vae:
            setting["vae"] = flags.vae
        if stored_matches := filter_results(stored, {"vae": None} | setting):
            result = stored_matches[-1]
        else:
            images = model.generate_images(
                num=num, batch_size=flags.batch_size, seed=seed, steps=steps, sampling=flags.sampling
            )
            batches = len(range(0, num, flags.batch_size))
            result = scorer.score(track_progress(images, f"sampling in {steps} steps", batches))
            result |= {"reference": scorer.reference} | setting
        _print_result(run, result, stored=bool(stored_matches))  # First, so that a full disk does not lose the figure.
        if not stored_matches:
            append_result(run, result)
        results.append(result)
    return results


def _open_reference(flags: _Flags) -> tuple[Dataset, Config]:
    """Read --data as the first run read its own. The range and axes of that run's arrays hold for those alone."""
    for run in flags.runs:
        if RunDirectory(run).read_config()[0].is_text_to_image:
            raise ValueError(f"{run} is a text-to-image run, which diffperf.evaluate does not score")
    config, trained = RunDirectory(flags.runs[0]).read_config()
    if flags.data and (source := resolve_config(replace(config, data=flags.data)).data) != config.data:
        config = replace(config, data=source, data_range=(), data_axes=None, data_split=None, skip_other_files=False)
        config = replace(config, data_reading=VERSION, latents_inherited=not flags.latents)
        config = replace(config, raw_values=not trained.images and not flags.data_range)
    elif flags.data_split and not flags.data_range:  # Another split's own values may suggest another range.
        config = replace(config, data_range=config.data_range or trained.value_range, raw_values=not trained.images)
    config = replace(config, labels=False, **flags.get_set_flags())
    with warnings.catch_warnings():
        if config.latents and not flags.latents:  # The run's own latent settings are no mistake beside images.
            warnings.filterwarnings("ignore", "--(latents|vae) has no effect")
        return open_data(config, import_factory("--data", config.data) if flags.data else None), config


def _evaluate(flags: _Flags) -> dict[Path, list[Result]]:
    device, runs = select_device(flags.device), dict.fromkeys(flags.runs)
    dataset, config = _open_reference(flags)
    reference = summarize_dataset(dataset)
    for run in runs:
        _check_run(run, reference, config, flags)
    metric, num = flags.metric or "frechet", flags.num or min(_DEFAULT_SAMPLE_COUNT, len(dataset))
    scorer = Scorer(
        flags.features or METRICS[metric].default_features,
        dataset,
        device,
        metric=metric,
        reference_count=flags.reference_num,
        sample_count=num,
        batch_size=flags.batch_size,
        vae=config.vae,
    )
    return {run: _score_run(run, scorer, reference, num, flags) for run in runs}


def _read_stored_results(flags: _Flags) -> dict[Path, list[Result]]:
    features = flags.features and resolve_feature_name(flags.features)
    given = {"features": features, "samples": flags.num, "reference_samples": flags.reference_num, "seed": flags.seed}
    given |= {"step": flags.checkpoint, "metric": flags.metric}
    expected = {name: value for name, value in given.items() if value is not None}
    selected = {
        run: [
            r
            for r in filter_results(read_results(run), expected)
            if not flags.steps or r["sampling_steps"] in flags.steps
        ]
        for run in flags.runs
    }
    runs = select_comparable_results(selected)
    for run, results in runs.items():
        for result in results:
            _print_result(run, result, stored=True)
    return runs


def _print_result(run: Path, result: Result, *, stored: bool) -> None:
    defaults = _serialize_sampling(Sampling())
    options = ", ".join(f"{name} {value}" for name, value in result["sampling"].items() if value != defaults.get(name))
    name = "distance" if result["metric"] == "frechet" else result["metric"].upper()
    line = (
        "{distance:.4g} ({features}, {samples} samples against {reference_samples} {reference}, seed {seed}) "
        "at step {step}; sampling steps {sampling_steps}, network calls {network_calls}"
    )
    print(f"{run}: {name} {line.format_map(result)}, {options or 'default sampling'}{' (stored)' * stored}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_user_errors():
        flags = parse_arguments(_Flags, arguments, "evaluate")
        _check_flags(flags)
        runs = _read_stored_results(flags) if flags.stored else _evaluate(flags)
        if flags.out or flags.stored or sum(map(len, runs.values())) > 1:
            out = flags.out or flags.runs[0] / "quality.png"
            with write_atomically(out, overwrite=flags.overwrite or not flags.out) as partial:
                plot_quality(runs).savefig(partial, dpi=120)
            print(f"wrote {out}")


if __name__ == "__main__":
    keep_freed_memory()
    main()
