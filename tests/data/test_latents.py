import json
import shutil
import sys
import zipfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from safetensors.torch import load_file, save_file

from diffperf import encode
from diffperf.data.batches import open_batches
from diffperf.data.dataset import summarize_dataset
from diffperf.data.latents import VAE
from diffperf.data.sources import open_dataset
from tests.data.files import encode_image, encode_npy, make_noise, read_all, write_directory

CPU = torch.device("cpu")
MEANS = torch.tensor([0.86488, -0.27787343, 0.21616915, 0.3738409]).double().view(4, 1, 1)
STDS = torch.tensor([4.85503674, 5.31922414, 3.93725398, 3.9870003]).double().view(4, 1, 1)
EDM2_MEANS = torch.tensor([5.81, 3.25, 0.12, -2.15]).double().view(4, 1, 1)
EDM2_DEVIATIONS = torch.tensor([4.17, 4.62, 3.71, 3.28]).double().view(4, 1, 1)
MOMENTS = (make_noise(6, 8, 16, 12) / 32 + 0.5).astype(np.float32)
WEIGHTS = "diffusion_pytorch_model.safetensors"


def make_edm2_files(arrays, **keys):
    files = {f"00000/img-mean-std-{index:08d}.npy": encode_npy(array) for index, array in enumerate(arrays)}
    return files | {
        "dataset.json": json.dumps({"labels": list(zip(files, range(len(files)), strict=True)), **keys}).encode()
    }


def read_batches(dataset, count, **options):
    with open_batches(dataset, **{"seed": 0, "first": 0, "device": CPU, **options}) as stream:
        return [torch.cat(parts) for parts in zip(*(batch[:2] for batch in islice(stream, count)), strict=True)]


def run_encode(arguments):
    encode.main([*arguments.split(), "--device", "cpu"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=2, **blocks).requires_grad_(False)
    directory = tmp_path_factory.mktemp("vae")
    model.save_pretrained(directory)
    return model.eval(), directory


@pytest.fixture
def working_directory(tiny, tmp_path, monkeypatch):
    """The current directory holds vae/ and five labelled images in data/."""
    shutil.copytree(tiny[1], tmp_path / "vae")
    write_directory(
        tmp_path, {f"{'aabbc'[i]}/{i}.png": encode_image(image) for i, image in enumerate(make_noise(5, 8, 12, 3))}
    )
    monkeypatch.chdir(tmp_path)


def test_moments_are_read_in_any_float_layout(store):
    arrays = [MOMENTS[0], np.asfortranarray(MOMENTS[1]), MOMENTS[2].astype(">f8"), MOMENTS[3].astype("f2")]
    dataset = open_dataset(store(make_edm2_files(arrays)))
    summary = summarize_dataset(dataset)
    assert (summary.count, summary.shape, summary.classes, summary.latent) == (4, (4, 16, 12), 4, True)
    assert read_all(dataset).dtype == np.float32 and np.array_equal(read_all(dataset), MOMENTS[:4])
    assert summary.fingerprint != open_dataset(store(make_edm2_files(MOMENTS[1:5]))).fingerprint()


def test_samples_are_normalised_and_have_fresh_standard_noise(tmp_path):
    x0, labels = read_batches(open_dataset(write_directory(tmp_path, make_edm2_files(MOMENTS))), 6, batch_size=8)
    assert x0.dtype == torch.float32 and x0.is_contiguous(memory_format=torch.channels_last)
    means, stds = torch.from_numpy(MOMENTS)[labels].chunk(2, dim=1)
    drawn = (x0 / 0.5 * STDS + MEANS - means) / stds
    # Four standard errors of 9,216 values a channel.
    assert drawn.mean((0, 2, 3)).abs().max() < 0.042 and (drawn.std((0, 2, 3)) - 1).abs().max() < 0.03
    assert (drawn.flatten(1).corrcoef() - torch.eye(48)).abs().max() < 0.2


def test_the_noise_depends_on_seed_and_position_alone(tmp_path):
    dataset = open_dataset(write_directory(tmp_path, make_edm2_files(MOMENTS[:1])))
    whole, _ = read_batches(dataset, 3, batch_size=40)
    assert torch.equal(read_batches(dataset, 1, batch_size=40, first=2, rank=1, ranks=4)[0], whole[90:100])
    assert torch.equal(read_batches(dataset, 2, batch_size=7, first=5, workers=1)[0], whole[35:49])
    assert not torch.equal(read_batches(dataset, 1, batch_size=40, seed=1)[0], whole[:40])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (encode_npy(MOMENTS[0])[:-1], "damaged"),
        (encode_npy(MOMENTS[0])[:40], "EOF"),
        (encode_npy(MOMENTS[0]).replace(b"}", b"("), "damaged"),
        (b"", "not a .npy"),
        (encode_npy(MOMENTS[0, :4]), "means then stds"),
        (encode_npy(np.full((8, 1, 1), {"pickled": True})), "Object arrays"),
        (encode_npy(MOMENTS[0]) * 2, "np.save once"),
        (encode_npy(MOMENTS[0]).replace(b"16, 12), }" + b" " * 12, b"16000000, 12000000), }"), "damaged"),
        (encode_npy(MOMENTS[0, :, 1:]), r"has \(8, 15, 12\)"),
        (encode_npy(MOMENTS[0] * np.nan), "NaN"),
        (encode_npy(np.log(MOMENTS[0])), "must be standard deviations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_latent_is_named(content, message, tmp_path):
    with pytest.raises(ValueError, match=rf"00000001\.npy.*{message}"):
        open_dataset(write_directory(tmp_path, make_edm2_files(MOMENTS) | {"00000/img-mean-std-00000001.npy": content}))


def test_latents_need_their_dataset_json_and_cannot_be_resized(store):
    with pytest.raises(ValueError, match=r"put dataset\.json beside latents"):
        open_dataset(store({"00000/img-mean-std-00000000.npy": encode_npy(MOMENTS[0])}))
    with pytest.raises(ValueError, match="cannot be resized"):
        open_dataset(store(make_edm2_files(MOMENTS)), (8,))


def test_encode_writes_the_moments_and_labels_in_edm2s_format(tiny, working_directory):
    run_encode("data --out out/latents.zip --vae vae --batch-size 2 --resolution 8")
    with zipfile.ZipFile("out/latents.zip") as archive:
        pairs = json.loads(archive.read("dataset.json"))["labels"]
        stored = np.stack([np.load(archive.open(name)) for name, _ in pairs])
    assert pairs[4] == ["00000/img-mean-std-00000004.npy", 2]
    expected = tiny[0].encode(torch.from_numpy(make_noise(5, 8, 12, 3)[:, :, 2:10]).permute(0, 3, 1, 2) / 127.5 - 1)
    expected = torch.cat([expected.latent_dist.mean, (expected.latent_dist.logvar / 2).exp()], 1)
    torch.testing.assert_close(torch.from_numpy(stored), expected)
    latents = open_dataset("out/latents.zip")
    assert np.array_equal(read_all(latents), stored) and latents.labels.tolist() == [0, 0, 1, 1, 2]


def test_grey_images_without_labels_are_encoded_as_rgb(working_directory):
    np.save("grey.npy", make_noise(2, 1, 8, 8))
    np.save("rgb.npy", make_noise(2, 1, 8, 8).repeat(3, axis=1))
    for name in "grey", "rgb":
        run_encode(f"{name}.npy --out {name}.zip --vae vae")
    grey, rgb = open_dataset("grey.zip"), open_dataset("rgb.zip")
    torch.testing.assert_close(read_all(grey), read_all(rgb))
    assert grey.labels is None


def test_decoding_undoes_the_normalisation(tiny):
    raw = torch.randn(10, 4, 4, 6, generator=torch.Generator().manual_seed(0)) * 5
    images = VAE(str(tiny[1]), CPU).decode((raw - MEANS) / STDS * 0.5)
    torch.testing.assert_close(images, tiny[0].decode(raw).sample.clamp(-1, 1))


def zero_stds(means):
    return [np.concatenate([means.expand(4, 2, 2), np.zeros((4, 2, 2))])]


@pytest.mark.parametrize(
    ("convention", "other", "means", "stds", "vae"),
    [("imm", "edm2", MEANS, STDS, "ft-ema"), ("edm2", "imm", EDM2_MEANS, EDM2_DEVIATIONS, "ft-mse")],
)
def test_either_convention_is_a_flag_and_the_means_tell_them_apart(convention, other, means, stds, vae, tmp_path):
    source = write_directory(tmp_path, make_edm2_files(zero_stds(means + stds / 5)))
    dataset = open_dataset(source, latents=convention)
    torch.testing.assert_close(read_batches(dataset, 1, batch_size=1)[0], torch.full((1, 4, 2, 2), 0.1))
    assert (summarize_dataset(dataset).convention, summarize_dataset(dataset).vae) == (
        convention,
        f"stabilityai/sd-vae-{vae}",
    )
    for untyped in [{"latents": other, "latents_inherited": True}, *[{}] * (other == "imm")]:
        with pytest.raises(ValueError, match=f"suggest --latents {convention}"):
            open_dataset(source, **untyped)
    assert open_dataset(source, latents=other).convention == other


def test_a_zip_of_version_1_keeps_its_meaning(store):
    source = store(make_edm2_files(zero_stds(EDM2_MEANS), diffperf_version=1))
    dataset = open_dataset(source)
    assert (dataset.convention, dataset.vae, dataset.encoder) == ("imm", "stabilityai/sd-vae-ft-mse", "")
    assert open_dataset(source, vae="own").vae == "own"
    with pytest.raises(ValueError, match="--latents edm2 contradicts"):
        open_dataset(source, latents="edm2")
    with pytest.raises(ValueError, match="must give its vae"):
        open_dataset(store(make_edm2_files(MOMENTS, diffperf_version=2)))


def test_edm2s_convention_gives_the_vae_pixels_from_0_to_1(tiny, working_directory):
    run_encode("data --out a.zip --vae vae --latents edm2")
    dataset = open_dataset("a.zip")
    means = tiny[0].encode(torch.from_numpy(make_noise(5, 8, 12, 3)).permute(0, 3, 1, 2) / 255).latent_dist.mean
    torch.testing.assert_close(torch.from_numpy(read_all(dataset)[:, :4]), means)
    images = VAE(dataset.vae, CPU, dataset.convention).decode((means - EDM2_MEANS) / EDM2_DEVIATIONS * 0.5)
    torch.testing.assert_close(images, tiny[0].decode(means).sample.clamp(0, 1) * 2 - 1)
    with pytest.raises(ValueError, match="--latents imm contradicts"):
        open_dataset("a.zip", latents="imm")


def test_latents_know_their_vae_wherever_it_moves_and_reject_another(tiny, working_directory):
    run_encode("data --out a.zip --vae vae --no-labels")
    summary = summarize_dataset(open_dataset("a.zip"))
    assert Path(summary.vae) == Path("vae").absolute() and not summary.classes
    weights = load_file(tiny[1] / WEIGHTS)
    Path("vae").rename("moved")
    tuned = {name: (-weight if name.startswith("decoder") else weight).bfloat16() for name, weight in weights.items()}
    save_file(tuned, Path("moved", WEIGHTS))
    assert VAE("moved", CPU, summary.convention, summary.encoder).stride == 2
    save_file({name: weight.flip(0) for name, weight in weights.items()}, Path("moved", WEIGHTS))
    with pytest.raises(ValueError, match=r"another encoder.*--vae"):
        VAE("moved", CPU, summary.convention, summary.encoder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data --out taken.zip", "exists"),
        ("data --out a.npy", "must be a .zip"),
        ("data --out a.zip --batch-size 0", "--batch-size"),
        ("data --out a.zip --resolution 7", "divisible by 2"),
        ("two.npy --out a.zip", "2 channels"),
        ("latents/data --out a.zip", "latents already"),
    ],
)
def test_encode_rejects_and_leaves_everything_as_it_was(arguments, message, working_directory):
    Path("taken.zip").write_text("mine")
    np.save("two.npy", make_noise(1, 2, 8, 8))
    write_directory(Path("latents"), make_edm2_files(MOMENTS))
    before = sorted(Path().iterdir())
    with pytest.raises(SystemExit, match=message):
        run_encode(f"{arguments} --vae vae")
    assert sorted(Path().iterdir()) == before and Path("taken.zip").read_text() == "mine"


def test_a_file_that_appears_during_encoding_is_kept(working_directory, monkeypatch):
    monkeypatch.setattr(encode, "write_latents", lambda *_: Path("a.zip").write_text("mine"))
    with pytest.raises(SystemExit, match="exists"):
        run_encode("data --out a.zip --vae vae")
    assert Path("a.zip").read_text() == "mine"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda weights, path: path.unlink() or torch.save(weights, path.with_suffix(".bin")), "safetensors"),
        (lambda weights, path: path.write_bytes(b"half"), "cannot load the VAE"),
        (lambda weights, path: save_file(dict(list(weights.items())[1:]), path), "it lacks"),
        (lambda weights, path: save_file({name: weights[name] * torch.nan for name in weights}, path), "gives NaN"),
    ],
)
def test_a_pickled_or_broken_vae_is_rejected(spoil, message, tiny, working_directory):
    spoil(load_file(tiny[1] / WEIGHTS), Path("vae", WEIGHTS))
    with pytest.raises(SystemExit, match=message):
        run_encode("data --out a.zip --vae vae")
    assert sorted(path.name for path in Path().iterdir()) == ["data", "vae"]


def test_without_diffusers_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ModuleNotFoundError, match=r"diffperf\[diffusers\]"):
        VAE("vae", CPU)
