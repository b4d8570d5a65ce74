"""Each adapter prepares what its stock pipeline gives the denoiser and the VAE."""

import pytest
import torch
from torch.testing import assert_close

from diffperf.pipelines import adapt_pipeline
from diffperf.pipelines.registry import find_adapter_class
from tests.pipelines.tiny import FAMILIES, create_images, create_pipeline, get_size_options

PROMPTS = ["a cat", "the sea"]


def record_denoiser_calls(adapter, family, **options):
    """Run one step of the stock pipeline, and return its output and the denoiser's keyword arguments."""
    calls = []
    hook = adapter.denoiser.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    with hook:
        output = adapter.pipeline(PROMPTS, num_inference_steps=1, **get_size_options(family), **options)
    ignored = "hidden_states", "timestep", "return_dict"
    return output[0], [
        {k: v for k, v in call.items() if (torch.is_tensor(v) or v) and k not in ignored} for call in calls
    ]


@pytest.mark.parametrize(
    ("family", "settings"), [*((name, {}) for name in FAMILIES), ("sd", {"time_cond_proj_dim": 4})]
)
def test_conditions_and_decoding_match_the_stock_pipeline(family, settings):
    adapter = adapt_pipeline(create_pipeline(family, **settings))
    assert find_adapter_class(adapter.denoiser) is type(adapter)
    images = create_images(family, 2)
    x0, conditions = adapter.encode_batch(images, PROMPTS)
    samples, calls = record_denoiser_calls(adapter, family, guidance_scale=1.0, latents=x0, output_type="latent")
    assert_close(conditions, calls[0], rtol=0, atol=0)
    assert samples.shape == x0.shape

    expected, _ = record_denoiser_calls(adapter, family, guidance_scale=1.0, latents=x0, output_type="pt")
    decoded = adapter.decode_latents(adapter.unpack_latents(samples, adapter.encode_images(images)[0].shape[1:]))
    assert_close((decoded + 1) / 2, expected.transpose(1, 2) if family == "wan" else expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_inverts_the_normalization_of_encoding(family):
    adapter, images = adapt_pipeline(create_pipeline(family)), create_images(family, 1)
    vae, (mean, std) = adapter.pipeline.vae, adapter.encode_images(images)
    with torch.no_grad():
        posterior = vae.encode(images).latent_dist
        expected = vae.decode(posterior.mean + posterior.std).sample.clamp(-1, 1)
    assert_close(adapter.decode_latents(mean + std), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_negative_embeddings_match_the_stock_unconditional_branch(family):
    adapter = adapt_pipeline(create_pipeline(family))
    options = {"true_cfg_scale": 2.0, "negative_prompt": ["", ""]} if family == "flux" else {"guidance_scale": 2.0}
    _, calls = record_denoiser_calls(adapter, family, output_type="latent", **options)
    # Flux and Wan make a second call for that branch. The others put it first in a doubled batch.
    call = calls[1] if family in ("flux", "wan") else calls[0]
    for name, value in adapter.encode_negative_prompt().items():
        assert_close(value, (call | call.get("added_cond_kwargs", {}))[name][:1])


def test_invalid_arguments_are_named():
    with pytest.raises(TypeError, match=r"pipeline must be one of .*FluxPipeline.*, got Linear"):
        adapt_pipeline(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="list of 2 captions, one for each image, got a str"):
        adapt_pipeline(create_pipeline("sd")).encode_batch(create_images("sd", 2), "ab")
    wan = create_pipeline("wan")
    wan.register_to_config(boundary_ratio=0.9)
    with pytest.raises(ValueError, match="two transformers"):
        adapt_pipeline(wan)
