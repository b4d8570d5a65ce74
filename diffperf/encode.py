"""Encode images as latents to train on: python -m diffperf.encode --help."""

import math
import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import tyro
from rich.progress import track

from diffperf.commands.arguments import parse_arguments
from diffperf.commands.memory import keep_freed_memory
from diffperf.commands.messages import handle_user_errors
from diffperf.data.batches import convert_to_float_images, read_in_order
from diffperf.data.dataset import Dataset
from diffperf.data.latent_files import write_latents
from diffperf.data.latents import DEFAULT_VAE, VAE, Convention
from diffperf.data.reading import ReadingFlags
from diffperf.data.sources import open_dataset
from diffperf.runtime.devices import select_device
from diffperf.runtime.files import write_atomically
from diffperf.runtime.settings import at_least, check_settings

__all__: list[str] = []


@dataclass
class _Flags(ReadingFlags):
    """Write the posterior means and standard deviations of a VAE, with the images' labels, in EDM2's format."""

    data: tyro.conf.Positional[str]
    """The images: anything that the trainer's --data takes."""
    out: Path
    """The zip to write. It must not exist."""
    labels: bool = True
    """Copy the images' class labels."""
    latents: Convention = "imm"
    """The latent convention: IMM gives the VAE pixels in [-1, 1], and EDM2 in [0, 1]."""
    vae: str = DEFAULT_VAE
    """A diffusers AutoencoderKL with safetensors weights: its name on Hugging Face, or its directory."""
    batch_size: Annotated[int, at_least(1)] = 16
    """The number of images in one call of the VAE."""
    device: str | None = None
    """cpu, cuda or cuda:N. Defaults to a GPU if there is one."""


def _check_flags(flags: _Flags) -> None:
    check_settings(flags)
    if flags.out.suffix.lower() != ".zip":
        raise ValueError(f"--out must be a .zip file, not {flags.out}")
    if os.path.lexists(flags.out):
        raise FileExistsError(f"{flags.out} exists; choose another --out")


def _open_images(flags: _Flags) -> Dataset:
    dataset = open_dataset(flags.data, needs_labels=flags.labels, **flags.get_set_flags())
    if dataset.latent:
        raise ValueError(f"{flags.data} holds latents already")
    if not dataset.images:
        raise ValueError(f"{flags.data} holds no images with a known value range; add --data-range LOW HIGH if it does")
    if dataset.shape[0] not in (1, 3):
        raise ValueError(f"a VAE takes grey or RGB images, but {flags.data} has {dataset.shape[0]} channels")
    return dataset


def _generate_moments(dataset: Dataset, vae: VAE, flags: _Flags) -> Generator[np.ndarray, None, None]:
    with closing(read_in_order(dataset, flags.batch_size)) as batches:
        for rows in track(batches, "encoding", math.ceil(len(dataset) / flags.batch_size), transient=True):
            moments = vae.encode(convert_to_float_images(rows)).cpu().numpy()
            if not np.isfinite(moments).all():
                raise ValueError(f"the VAE {flags.vae} gives NaN or infinity")
            yield from moments


def main(arguments: Sequence[str] | None = None) -> None:
    with handle_user_errors():
        flags = parse_arguments(_Flags, arguments, "encode")
        flags.vae = os.path.expanduser(flags.vae)
        _check_flags(flags)
        device = select_device(flags.device)
        dataset = _open_images(flags)
        vae = VAE(flags.vae, device, flags.latents)
        # The latents may be used from another directory.
        name = os.path.abspath(flags.vae) if os.path.isdir(flags.vae) else flags.vae
        _, height, width = dataset.shape
        if height % vae.stride or width % vae.stride:
            raise ValueError(f"the VAE needs sides divisible by {vae.stride}, not {height}×{width}; set --resolution")
        flags.out.parent.mkdir(parents=True, exist_ok=True)
        with (
            write_atomically(flags.out, overwrite=False) as partial,
            closing(_generate_moments(dataset, vae, flags)) as moments,
        ):
            write_latents(partial, moments, dataset.labels if flags.labels else None, flags.latents, name, vae.encoder)
        print(f"wrote {len(dataset)} latents to {flags.out}")


if __name__ == "__main__":
    keep_freed_memory()
    main()
