"""Pretrain a small Stable Diffusion pipeline on captioned Fashion-MNIST, as the input of benchmarks.text_to_image."""

import time

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from torch.nn.functional import mse_loss
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from diffperf.data.batches import convert_to_float_images
from diffperf.optim import Muon

RESOLUTION, BATCH_SIZE, TOKEN_COUNT = 16, 32, 8
CLASS_NAMES = "top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"
TEMPLATES = "a {}", "a photo of a {}", "a {} on black"
# Caption i describes class i % 10.
CAPTIONS = [template.format(name) for template in TEMPLATES for name in CLASS_NAMES]
CAPTION_DROPOUT = 0.1


def read_images(dataset, indices):
    """Return (n, 3, 16, 16) images in [-1, 1]."""
    return torch.from_numpy(convert_to_float_images(dataset.read(np.asarray(indices)))).expand(-1, 3, -1, -1)


def minimize_loss(model, compute_loss, lr, cpu_seconds):
    """Train for `cpu_seconds` with a linear decay and Muon, and return the number of steps."""
    optimizer, step_count, start = Muon(model, lr=lr), 0, time.process_time()
    while (progress := (time.process_time() - start) / cpu_seconds) < 1:
        step_count += 1
        for group in optimizer.param_groups:
            group["lr"] = lr * min(step_count / 20, 1 - progress)
        optimizer.zero_grad()
        compute_loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return step_count


def train_vae(dataset, cpu_seconds):
    """Return a VAE from 16×16 images to 4×8×8 latents of unit variance."""
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(
        block_out_channels=[8, 16], norm_num_groups=2, sample_size=RESOLUTION, mid_block_add_attention=False, **blocks
    )

    def compute_loss():
        images = read_images(dataset, torch.randint(len(dataset), (BATCH_SIZE,)))
        posterior = vae.encode(images).latent_dist
        return mse_loss(vae.decode(posterior.sample()).sample, images) + 1e-5 * posterior.kl().mean()

    minimize_loss(vae, compute_loss, 1e-2, cpu_seconds)
    with torch.no_grad():
        latents = vae.encode(read_images(dataset, range(500))).latent_dist.sample()
    vae.register_to_config(scaling_factor=1 / latents.std().item())
    return vae.eval()


@torch.no_grad()
def encode_dataset(vae, dataset, image_count):
    """Return the scaled posterior mean and standard deviation, and the caption index, of the first images."""
    indices = torch.arange(image_count)
    posteriors = [vae.encode(read_images(dataset, part)).latent_dist for part in indices.split(250)]
    moments = {name: torch.cat([getattr(each, name) for each in posteriors]) for name in ("mean", "std")}
    captions = torch.from_numpy(dataset.labels[:image_count]) + len(CLASS_NAMES) * (indices % len(TEMPLATES))
    return {name: value * vae.config.scaling_factor for name, value in moments.items()} | {"captions": captions}


def sample_batch(encoded, batch_size=BATCH_SIZE):
    """Return random latents of `encode_dataset` and their caption indices."""
    indices = torch.randint(len(encoded["mean"]), (batch_size,))
    return torch.normal(encoded["mean"][indices], encoded["std"][indices]), encoded["captions"][indices]


@torch.no_grad()
def encode_captions(pipeline):
    """Return the embeddings of CAPTIONS, followed by that of the empty prompt."""
    return pipeline.encode_prompt([*CAPTIONS, ""], "cpu", 1, False)[0]


def create_pipeline(vae):
    """Return an untrained pipeline with Stable Diffusion's noise schedule and a frozen, random text encoder."""
    tokenizer = CLIPTokenizer(model_max_length=TOKEN_COUNT).train_new_from_iterator(CAPTIONS, 512, show_progress=False)
    special_ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = CLIPTextConfig(vocab_size=len(tokenizer), max_position_embeddings=TOKEN_COUNT, **sizes, **special_ids)
    unet = UNet2DConditionModel(
        sample_size=RESOLUTION // 2,
        block_out_channels=[32, 64],
        layers_per_block=1,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["UpBlock2D", "UpBlock2D"],
        mid_block_type=None,
        norm_num_groups=8,
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    betas = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012}
    scheduler = DDIMScheduler(**betas, clip_sample=False, set_alpha_to_one=False, steps_offset=1)
    components = vae, CLIPTextModel(config).eval(), tokenizer, unet, scheduler
    return StableDiffusionPipeline(*components, None, None, requires_safety_checker=False)


def pretrain_pipeline(pipeline, encoded, cpu_seconds):
    """Train the U-Net to predict the noise, and return the number of steps."""
    embeddings, unet, scheduler = encode_captions(pipeline), pipeline.unet, pipeline.scheduler

    def compute_loss():
        latents, captions = sample_batch(encoded)
        captions = captions.masked_fill(torch.rand(BATCH_SIZE) < CAPTION_DROPOUT, len(CAPTIONS))
        noise, timesteps = torch.randn_like(latents), torch.randint(len(scheduler), (BATCH_SIZE,))
        return mse_loss(unet(scheduler.add_noise(latents, noise, timesteps), timesteps, embeddings[captions])[0], noise)

    return minimize_loss(unet, compute_loss, 5e-3, cpu_seconds)
