"""Generate samples from a trained run: python -m diffperf.sample --help."""

import warnings
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.progress import track

from diffperf.commands.arguments import parse_arguments
from diffperf.commands.memory import keep_freed_memory
from diffperf.commands.messages import handle_user_errors
from diffperf.commands.run_flags import RunFlags
from diffperf.commands.sample_files import check_output, write_samples
from diffperf.runs.model import BATCH_SIZE, TrainedModel, load

__all__: list[str] = []


@dataclass(frozen=True)
class _Flags(RunFlags):
    """Generate samples with the EMA weights of a run."""

    out: Path
    """FILE.npy for an array, FILE.npz for ADM's evaluator, GRID.png, or a directory for one PNG a sample."""
    num: int = 64
    """Number of samples."""
    seed: int = 0
    """Determines the noise, together with each sample's index."""
    batch_size: int = BATCH_SIZE
    """Samples in one forward pass."""
    device: str | None = None
    """cpu, cuda or cuda:N. Defaults to a GPU if there is one."""
    fused: bool = True
    """Use the compiled kernels, or the same mathematics in plain PyTorch."""
    decode: bool = True
    """For a run on latents: turn them into images."""
    vae: str | None = None
    """The VAE that does so, by name or directory. Defaults to the run's."""


def _check_against_run(flags: _Flags, model: TrainedModel) -> None:
    undecoded = model.data.latent and not flags.decode
    if not model.data.images and flags.out.suffix.lower() != ".npy":
        raise ValueError(f"the samples of {flags.run} are not images; give --out FILE.npy")
    if undecoded and flags.out.suffix.lower() == ".npz":
        raise ValueError("a .npz holds images; give --out FILE.npy for undecoded latents")
    if undecoded and flags.vae:
        warnings.warn("--vae has no effect with --no-decode", stacklevel=2)
    if not flags.decode and not model.data.latent:
        warnings.warn(f"--no-decode has no effect: {flags.run} was not trained on latents", stacklevel=2)


def _check_finite_batches(batches: Iterable[np.ndarray], flags: _Flags) -> Generator[np.ndarray, None, None]:
    for batch in track(batches, "sampling", len(range(0, flags.num, flags.batch_size)), transient=True):
        if not np.isfinite(batch).all():
            raise ValueError(f"the network in {flags.run} gives NaN; its training diverged")
        yield batch


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_user_errors():
        flags = parse_arguments(_Flags, arguments, "sample")
        check_output(flags.out, overwrite=flags.overwrite)
        options = {name: getattr(flags, name) for name in ("network", "checkpoint", "device", "fused", "vae")}
        model = load(flags.run, **options)
        _check_against_run(flags, model)
        batches = (model.generate_images if flags.decode else model.generate_samples)(
            num=flags.num, batch_size=flags.batch_size, seed=flags.seed, steps=flags.steps, sampling=flags.sampling
        )
        labels = model.get_labels(range(flags.num), flags.sampling)
        with closing(_check_finite_batches(batches, flags)) as finite:
            write_samples(flags.out, finite, flags.num, labels, overwrite=flags.overwrite)
        print(f"wrote {flags.num} samples to {flags.out}")
        if labels is not None and flags.sampling.label is None and len(set(model.get_class_counts(flags.sampling))) > 1:
            print("the classes have their frequencies in the data; --equal-classes cycles through them")


if __name__ == "__main__":
    keep_freed_memory()
    main()
