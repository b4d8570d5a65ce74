"""Latents of the Stable Diffusion VAE: sampling them from stored moments, encoding and decoding."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from diffperf.patching import patch
from diffperf.runtime.extras import import_extra

Convention = Literal["imm", "edm2"]

DEFAULT_VAE = "stabilityai/sd-vae-ft-mse"
IMM_VAE = "stabilityai/sd-vae-ft-ema"
CHANNELS = 4
_DECODE_BATCH_SIZE = 8  # The decoder needs far more memory for a sample than a network on latents.
_SIGNATURE_WEIGHTS = 16
_SIGNATURE_TOLERANCE = 0.01  # A 16-bit copy counts as the same encoder.


class LatentStatistics(NamedTuple):
    """A paper's pixel range and VAE, with the per-channel statistics of its ImageNet latents."""

    black: float
    """The pixel value that the VAE is given for black. White is 1."""
    means: tuple[float, ...]
    stds: tuple[float, ...]
    vae: str

    @property
    def shift(self) -> np.ndarray:
        return np.array(self.means, np.float32)[:, None, None]

    @property
    def scale(self) -> np.ndarray:
        """The factor that gives the normalised latents a standard deviation of 0.5."""
        return 0.5 / np.array(self.stds, np.float32)[:, None, None]


CONVENTIONS: dict[str, LatentStatistics] = {
    "imm": LatentStatistics(
        -1, (0.86488, -0.27787343, 0.21616915, 0.3738409), (4.85503674, 5.31922414, 3.93725398, 3.9870003), IMM_VAE
    ),
    "edm2": LatentStatistics(0, (5.81, 3.25, 0.12, -2.15), (4.17, 4.62, 3.71, 3.28), DEFAULT_VAE),
}


def sample_posterior(moments: np.ndarray, seed: int, positions: np.ndarray) -> np.ndarray:
    """Sample (n, C, h, w) from (n, 2C, h, w) means and stds. A row's noise depends only on `seed` and its position."""
    means, stds = np.split(moments, 2, axis=1)
    noise = np.empty(means.shape, np.float32)
    for row, position in zip(noise, positions.tolist(), strict=True):
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(position,)))
        generator.standard_normal(dtype=np.float32, out=row)
    return means + stds * noise


def sample_latents(moments: np.ndarray, seed: int, positions: np.ndarray, convention: str = "imm") -> np.ndarray:
    """Return `sample_posterior`, normalised by the channel statistics of `convention`."""
    statistics = CONVENTIONS[convention]
    return (sample_posterior(moments, seed, positions) - statistics.shift) * statistics.scale


class VAE:
    """A diffusers AutoencoderKL, by its Hugging Face name or directory. `encoder` is its expected signature."""

    def __init__(self, name: str, device: torch.device, convention: str = "imm", encoder: str = "") -> None:
        if convention not in CONVENTIONS:
            raise ValueError(f"latents follow one of the conventions {', '.join(CONVENTIONS)}, not {convention!r}")
        autoencoder = import_extra("diffusers", "diffusers").AutoencoderKL
        try:
            model, loading = autoencoder.from_pretrained(
                name, use_safetensors=True, low_cpu_mem_usage=False, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise ValueError(f"cannot load the VAE {name}: {' '.join(str(error).split())[:400]}") from error
        if loading["missing_keys"]:  # diffusers would leave these weights random.
            raise ValueError(f"{name} is not an AutoencoderKL: it lacks {min(loading['missing_keys'])}")
        if (channels := model.config.latent_channels) != CHANNELS:
            raise ValueError(f"the VAE {name} has {channels} latent channels; diffperf's latents have {CHANNELS}")
        weights = model.encoder.conv_out.weight.detach().flatten()[:_SIGNATURE_WEIGHTS].tolist()
        self.encoder = " ".join(f"{weight:.4g}" for weight in weights)
        """A few of the encoder's weights, which renaming the VAE or fine-tuning its decoder does not change."""
        if encoder and not _is_same_encoder(encoder, self.encoder):
            raise ValueError(f"the VAE {name} has another encoder than made these latents; give theirs as --vae")
        self._statistics = CONVENTIONS[convention]
        self._model = model.to(device, memory_format=torch.channels_last).eval()
        patch(self._model)
        self._device = device
        self.stride: int = 2 ** (len(model.config.block_out_channels) - 1)
        """The spatial downsampling factor."""

    @torch.no_grad()
    def encode(self, images: Tensor | np.ndarray) -> Tensor:
        """Encode grey or RGB images in [-1, 1] into moments: 4 channels of means, then 4 of stds."""
        images = torch.as_tensor(images, dtype=torch.float32, device=self._device)
        if self._statistics.black == 0:
            images = (images + 1) / 2
        distribution = self._model.encode(images.expand(-1, 3, -1, -1)).latent_dist
        return torch.cat([distribution.mean, distribution.std], dim=1)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Decode latents, normalised as the network sees them, into images in [-1, 1]."""
        latents = latents.to(self._device, torch.float32)
        raw = latents / latents.new_tensor(self._statistics.scale) + latents.new_tensor(self._statistics.shift)
        images = torch.cat([self._model.decode(part).sample for part in raw.split(_DECODE_BATCH_SIZE)])
        return (images * 2 - 1 if self._statistics.black == 0 else images).clamp(-1, 1)


def _is_same_encoder(*signatures: str) -> bool:
    a, b = (np.array(signature.split(), float) for signature in signatures)
    return a.shape == b.shape and bool(np.linalg.norm(a - b) <= _SIGNATURE_TOLERANCE * np.linalg.norm(a))
