"""The training inputs and the preview image of a run that distils a text-to-image pipeline."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from diffperf.data.batches import Batch
from diffperf.data.captioned import open_captioned_images
from diffperf.data.dataset import DataSummary
from diffperf.data.encoded import open_captioned_dataset
from diffperf.model_utils import bind_guidance
from diffperf.model_utils.conditions import drop_conditions
from diffperf.pipelines.adapter import Embeddings, PipelineAdapter
from diffperf.pipelines.stored import StoredPipeline
from diffperf.runs.config import Config
from diffperf.runs.plots import to_image, to_pixels

_PREVIEW_PROMPT_COUNT = 6
_LATENT_PIXELS_PER_PASS = 128 * 128  # One latent of a 1024×1024 image.
_MIN_TILE_WIDTH, _MAX_TILE_WIDTH, _LINE_HEIGHT, _CAPTION_LINES, _GLYPH_WIDTH = 128, 512, 14, 3, 6


@torch.no_grad()
def generate_latents(
    network: Any,
    adapter: PipelineAdapter,
    noise: Tensor,
    embeddings: Embeddings,
    guidance: float = 1.0,
    negative_embeddings: Embeddings | None = None,
) -> Tensor:
    """Turn (n, C, h, w) `noise` into unpacked latents on the CPU, with one row of `embeddings` for each sample."""
    device, outputs = next(network.parameters()).device, []
    negative = negative_embeddings and adapter.create_text_conditions(negative_embeddings)
    for rows in torch.arange(len(noise)).split(max(1, _LATENT_PIXELS_PER_PASS // noise[0, 0].numel())):
        x = noise[rows].to(device)
        conditions = adapter.create_conditions({name: value[rows].to(device) for name, value in embeddings.items()}, x)
        flow_map = bind_guidance(network, conditions, drop_conditions(conditions, negative or {}), guidance)
        samples = network.objective.sample(flow_map, adapter.pack_latents(x))
        outputs.append(adapter.unpack_latents(samples, noise.shape[1:]).float().cpu())
    return torch.cat(outputs)


def _get_data_options(config: Config, pipeline: StoredPipeline) -> dict[str, Any]:
    options = {name: getattr(config, name) for name in ("data_split", "skip_other_files")}
    resolution = config.resolution or pipeline.adapter.default_resolution
    return options | {"source": config.data, "resolution": resolution, "min_bucket_size": config.batch_size}


def summarize_captioned_images(config: Config, source: str) -> DataSummary:
    """Check the captions and describe the latents without encoding anything, for --dry-run."""
    pipeline = StoredPipeline(source)
    images = open_captioned_images(size_multiple=pipeline.size_multiple, **_get_data_options(config, pipeline))
    stock = pipeline.adapter.pipeline
    sides = (side // stock.vae_scale_factor for side in images.buckets[0].size)
    return DataSummary(len(images), (stock.vae.config.latent_channels, *sides), fingerprint="", latent=True)


class TextToImageTask:
    """Encodes --data with the pipeline `source` unless it is cached, and holds no encoder afterwards."""

    def __init__(self, config: Config, source: str, device: torch.device) -> None:
        self._pipeline, self._guidance = StoredPipeline(source, device), config.guidance
        self.dataset = dataset = open_captioned_dataset(
            encoder=self._pipeline, **_get_data_options(config, self._pipeline)
        )
        self._pipeline.free_encoders()
        self.unconditional = self._pipeline.adapter.create_text_conditions(dataset.negative_embeddings)

        distinct = list({caption: index for index, caption in enumerate(dataset.captions)}.values())
        indices = distinct[:: max(1, len(distinct) // _PREVIEW_PROMPT_COUNT)][:_PREVIEW_PROMPT_COUNT]
        self._prompts, self._embeddings = [dataset.captions[i] for i in indices], dataset.read_embeddings(indices)
        self._noise = torch.randn(len(indices), *dataset.shape, generator=torch.Generator().manual_seed(0))
        self._baseline: dict[str, Tensor] = {}

    def prepare_batch(self, batch: Batch) -> Batch:
        """Return `batch` with the latents in the denoiser's layout and with the denoiser's keyword arguments."""
        adapter, latents = self._pipeline.adapter, batch.x0.contiguous()
        conditions = adapter.create_conditions(dict(batch.conditions), latents)
        return batch._replace(x0=adapter.pack_latents(latents), conditions=conditions)

    def sample_baseline(self, network: nn.Module, *, is_pretrained: bool) -> None:
        """Sample the network before training, with the classifier-free guidance that is being distilled."""
        arguments = self._noise, self._embeddings, self._guidance, self.dataset.negative_embeddings
        title = "pretrained" if is_pretrained else "initial"
        self._baseline = {title: generate_latents(network, self._pipeline.adapter, *arguments)}

    def sample_preview(self, network: nn.Module) -> dict[str, Tensor]:
        """Return the latents of each row of the preview. Collective for a sharded network."""
        distilled = generate_latents(network, self._pipeline.adapter, self._noise, self._embeddings)
        return self._baseline | {"distilled": distilled}

    def save_preview(self, rows: dict[str, Tensor], step_count: int, path: Path) -> None:
        """Decode the latents of `sample_preview`, for which the VAE is loaded and freed again, and write the grid."""
        with torch.random.fork_rng(devices=[]):
            images = {f"{title}, {step_count} steps": self._pipeline.decode_latents(x) for title, x in rows.items()}
        self._pipeline.free_encoders()
        save_prompt_grid(images, self._prompts, path)


def save_prompt_grid(rows: dict[str, Tensor], prompts: Sequence[str], path: Path) -> None:
    """Write a grid with a column for each prompt. `rows` maps a title to (len(prompts), 3, H, W) images in [-1, 1]."""
    height, width = next(iter(rows.values())).shape[2:]
    tile_width = min(max(width, _MIN_TILE_WIDTH), _MAX_TILE_WIDTH)
    tile_height, top = height * tile_width // width, _CAPTION_LINES * _LINE_HEIGHT
    resampling = Image.Resampling.NEAREST if tile_width > width else Image.Resampling.LANCZOS
    sheet = Image.new("RGB", (len(prompts) * tile_width, top + len(rows) * (_LINE_HEIGHT + tile_height)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, prompt in enumerate(prompts):
        for index, line in enumerate(textwrap.wrap(prompt, tile_width // _GLYPH_WIDTH, max_lines=_CAPTION_LINES)):
            draw.text((column * tile_width + 2, index * _LINE_HEIGHT), line, "black")
    for title, images in rows.items():
        draw.text((2, top), title, "black")
        for column, pixels in enumerate(to_pixels(images.numpy())):
            tile = to_image(pixels).resize((tile_width, tile_height), resampling)
            sheet.paste(tile, (column * tile_width, top + _LINE_HEIGHT))
        top += _LINE_HEIGHT + tile_height
    sheet.save(path)
