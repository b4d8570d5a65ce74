import pytest
import torch


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache of statistics. Hugging Face's, which is found through the same variable, stays where it is."""
    import huggingface_hub.constants  # noqa: F401

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "diffperf" / "statistics"


@pytest.fixture
def tiny_vae(tmp_path):
    """Makes a directory with a random VAE that doubles the sides of its latents."""
    from diffusers import AutoencoderKL

    def make(seed=0):
        torch.manual_seed(seed)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        AutoencoderKL(block_out_channels=(4, 4), norm_num_groups=2, **blocks).save_pretrained(tmp_path / "vae")
        return str(tmp_path / "vae")

    return make
