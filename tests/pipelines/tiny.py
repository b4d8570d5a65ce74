"""A randomly initialised pipeline of each family, with real tokenizers, text encoders and VAEs."""

import string

import diffusers
import torch
import transformers

FAMILIES = "sd", "sdxl", "sd3", "flux", "wan"
BETAS = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}


def create_clip(kind=transformers.CLIPTextModel):
    tokens = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = transformers.CLIPTokenizer(vocabulary, [], model_max_length=12)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "num_attention_heads": 1}
    special_ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = transformers.CLIPTextConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes, **special_ids)
    return kind(config).eval(), tokenizer


def create_t5(kind=transformers.T5EncoderModel):
    vocabulary = [(token, -1.0) for token in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
    tokenizer = transformers.T5Tokenizer(vocabulary, extra_ids=0)
    config = kind.config_class(vocab_size=len(tokenizer), d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    return kind(config).eval(), tokenizer


def create_vae(**settings):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": [4, 4], "norm_num_groups": 2, "mid_block_add_attention": False}
    return diffusers.AutoencoderKL(scaling_factor=0.7, **blocks, **sizes, **settings)


def create_unet(**settings):
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    sizes = {"block_out_channels": [8], "norm_num_groups": 2, "attention_head_dim": 2, "layers_per_block": 1}
    return diffusers.UNet2DConditionModel(sample_size=8, **blocks, **sizes, **settings)


def create_sd(**unet_settings):
    unet = create_unet(cross_attention_dim=8, **unet_settings)
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, **BETAS)
    components = create_vae(), *create_clip(), unet, scheduler
    return diffusers.StableDiffusionPipeline(*components, None, None, requires_safety_checker=False)


def create_sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 2}
    unet = create_unet(cross_attention_dim=16, projection_class_embeddings_input_dim=6 * 2 + 8, **added)
    vae = create_vae(latents_mean=[0.1, 0.2, -0.3, 0.0], latents_std=[0.5, 1.0, 1.5, 2.0])
    (encoder, tokenizer), (encoder_2, tokenizer_2) = (
        create_clip(),
        create_clip(transformers.CLIPTextModelWithProjection),
    )
    scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **BETAS)
    return diffusers.StableDiffusionXLPipeline(vae, encoder, encoder_2, tokenizer, tokenizer_2, unet, scheduler)


def create_sd3():
    heads = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 2, "caption_projection_dim": 8}
    text = {"joint_attention_dim": 16, "pooled_projection_dim": 16}
    transformer = diffusers.SD3Transformer2DModel(8, in_channels=4, out_channels=4, **heads, **text)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    clips = [part for _ in range(2) for part in create_clip(transformers.CLIPTextModelWithProjection)]
    return diffusers.StableDiffusion3Pipeline(
        transformer, scheduler, create_vae(shift_factor=0.2), *clips, *create_t5()
    )


def create_flux():
    heads = {"num_attention_heads": 1, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4)}
    text = {"joint_attention_dim": 16, "pooled_projection_dim": 8, "guidance_embeds": True}
    transformer = diffusers.FluxTransformer2DModel(in_channels=16, num_layers=1, num_single_layers=1, **heads, **text)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, create_vae(shift_factor=0.2), *create_clip(), *create_t5(), transformer)


def create_wan():
    heads = {"num_attention_heads": 1, "attention_head_dim": 12, "num_layers": 1, "ffn_dim": 8, "rope_max_seq_len": 16}
    transformer = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=16, freq_dim=16, **heads)
    normalization = {"latents_mean": [0.1, 0.2, -0.3, 0.0], "latents_std": [0.5, 1.0, 1.5, 2.0]}
    vae = diffusers.AutoencoderKLWan(base_dim=2, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1, **normalization)
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    encoder, tokenizer = create_t5(transformers.UMT5EncoderModel)
    return diffusers.WanPipeline(tokenizer, encoder, vae, scheduler, transformer)


def create_pipeline(family, **settings):
    torch.manual_seed(0)
    pipeline = globals()[f"create_{family}"](**settings)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def get_size_options(family):
    """Return the pipeline's arguments for a non-square output."""
    return {"height": 16, "width": 32} | ({"num_frames": 5} if family == "wan" else {})


def create_images(family, count):
    return torch.rand(count, 3, *([5] if family == "wan" else []), 16, 32) * 2 - 1
