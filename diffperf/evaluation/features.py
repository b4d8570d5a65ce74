"""The feature networks. Each turns (n, C, H, W) uint8 images, on the CPU, into (n, D) features on its device."""

import hashlib
import io
import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from diffperf.runtime.extras import import_extra
from diffperf.runtime.precision import autocast, set_matmul_precision

# Beyond this many values in an image, those of a whole set are bounded. They take 2 GiB in float64.
_SMALL_IMAGE_VALUES, _MAX_PIXEL_VALUES = 4096, 2**28

_DEFAULT_MODELS = {"dinov2": "facebook/dinov2-large", "clip": "openai/clip-vit-large-patch14-336"}
# Nothing is downloaded but safetensors weights and configs.
_SAFE_LOADING = {"use_safetensors": True, "trust_remote_code": False, "use_kernels": False, "dtype": torch.float32}
_DINOV2_SIDE = 224
_DINOV2_OFFSET = 0.1
_IMAGENET_MOMENTS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP_MOMENTS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

Extract = Callable[[Tensor], Tensor]


class Features(NamedTuple):
    name: str
    identity: str
    """The kind of network, a hash of its weights wherever they came from, and its preprocessing."""
    extract: Extract


def resolve_feature_name(features: str) -> str:
    """Validate `features`, and append the default model's name to a bare dinov2 or clip."""
    kind, colon, source = features.partition(":")
    if features != "pixels" and (kind not in ("inception", *_DEFAULT_MODELS) or (colon and not source)):
        raise ValueError(f"features must be inception[:PATH], dinov2[:NAME], clip[:NAME] or pixels, not {features!r}")
    return f"{kind}:{_DEFAULT_MODELS[kind]}" if features in _DEFAULT_MODELS else features


def check_shape(features: str, shape: tuple[int, ...], count: int) -> None:
    """`count` is the size of the larger set."""
    values = math.prod(shape)
    if features == "pixels" and values > _SMALL_IMAGE_VALUES and count * values > _MAX_PIXEL_VALUES:
        raise ValueError(
            f"pixels features take at most {_MAX_PIXEL_VALUES // values:,} images of {shape} a side, not {count:,}; "
            "lower --num and --reference-num (in training, --eval.samples and --eval.reference-samples), "
            "or use inception or dinov2"
        )
    if features != "pixels" and shape[0] not in (1, 3):
        raise ValueError(f"{features} takes grey or RGB images, not {shape[0]} channels; use pixels")


def load_features(features: str, device: torch.device) -> Features:
    name = resolve_feature_name(features)
    kind, _, source = name.partition(":")
    if kind == "pixels":
        return Features(name, kind, lambda images: images.to(device).flatten(1).double() / 127.5 - 1)
    network, forward = {"inception": _load_inception, "dinov2": _load_dinov2, "clip": _load_clip}[kind](source, device)
    digest = hashlib.sha256()
    for tensor in network.state_dict().values():
        digest.update(tensor.contiguous().numpy())
    network.to(device).eval()

    def extract(images: Tensor) -> Tensor:
        # The trainer's precision must not affect the features, which are cached.
        with torch.no_grad(), set_matmul_precision("fp32"), autocast("fp32", device):
            return forward(images.expand(-1, 3, -1, -1))

    # Statistics and results from CLIP's uncropped pixels are stored under the identity that lacks the word.
    return Features(name, f"{kind}:{digest.hexdigest()}{' cropped' * (kind == 'clip')}", extract)


def _load_inception(path: str, device: torch.device) -> tuple[nn.Module, Extract]:
    library = import_extra("torch_fidelity.feature_extractor_inceptionv3", "evaluate")
    source = path or library.URL_INCEPTION_V3
    try:
        if path:
            weights = torch.load(Path(path).expanduser(), map_location="cpu", weights_only=True)
        else:
            with redirect_stdout(sys.stderr):
                weights = torch.hub.load_state_dict_from_url(source, map_location="cpu", weights_only=True)
        # torch-fidelity would run any pickle that it is given, so it gets only what has passed torch's safe loader.
        checked = io.BytesIO()
        torch.save(weights, checked)
        checked.seek(0)
        network = library.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], checked)
    except OSError as error:
        raise OSError(
            f"cannot get the Inception weights from {source} ({error}); give a copy of torch-fidelity's file as "
            "features inception:PATH, or use dinov2, or pixels, which needs no download"
        ) from error
    except Exception as error:  # torch.load has no one type of error for a file that is not what it expects.
        location = path or f"the copy of {source} in {torch.hub.get_dir()}"
        raise ValueError(f"{location} is damaged, or is not torch-fidelity's file of Inception weights") from error
    return network, lambda images: network(images.to(device))[0]


def _load_pretrained(name: str, title: str) -> Any:
    transformers = import_extra("transformers", "evaluate")
    try:
        network, report = transformers.AutoModel.from_pretrained(name, **_SAFE_LOADING, output_loading_info=True)
    except Exception as error:  # The hub, its HTTP client and safetensors each have their own.
        reason = str(error).partition("\n")[0]
        raise OSError(f"cannot load the {title} model {name}: {reason}") from error
    if not network.config.model_type.startswith(title.lower()) or report["missing_keys"]:
        raise ValueError(f"{name} is not a whole {title} model")
    return network


def _load_clip(name: str, device: torch.device) -> tuple[nn.Module, Extract]:
    """Images are prepared as CMMD's authors do: the central square, resized in 8 bits."""
    network = _load_pretrained(name, "CLIP")

    def forward(images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        side = min(height, width)
        square = images.narrow(2, (height - side) // 2, side).narrow(3, (width - side) // 2, side)
        x = _resize_and_normalize(square, network.config.vision_config.image_size, _CLIP_MOMENTS, device)
        return network.visual_projection(network.vision_model(x).pooler_output)

    return network, forward


def _load_dinov2(name: str, device: torch.device) -> tuple[nn.Module, Extract]:
    """Images are prepared as Stein et al. do: resized in 8 bits, with no crop."""
    network = _load_pretrained(name, "DINOv2")
    if network.config.model_type == "dinov2":  # The models with registers have no offset.
        embeddings = network.embeddings
        positions = _resize_positions(embeddings.position_embeddings.data, _DINOV2_SIDE // network.config.patch_size)
        embeddings.position_embeddings = nn.Parameter(positions)
    return (
        network,
        lambda images: network(_resize_and_normalize(images, _DINOV2_SIDE, _IMAGENET_MOMENTS, device)).pooler_output,
    )


def _resize_positions(positions: Tensor, side: int) -> Tensor:
    """Bring a (1, 1 + n², D) position embedding to `side`² patches, after which transformers leaves it alone.

    The original scales by (side + 0.1) / n, and transformers by side / n, which moves the features by 1 to 3%.
    """
    stored = math.isqrt(positions.shape[1] - 1)
    if stored == side:
        return positions
    grid = positions[:, 1:].mT.unflatten(2, (stored, stored))
    grid = nn.functional.interpolate(grid, scale_factor=(side + _DINOV2_OFFSET) / stored, mode="bicubic")
    return torch.cat([positions[:, :1], grid.flatten(2).mT], dim=1)


def _resize_and_normalize(
    images: Tensor, side: int, moments: tuple[tuple[float, ...], ...], device: torch.device
) -> Tensor:
    """Resize with Pillow's bicubic filter, and normalise by the channels' means and standard deviations."""
    pil_images = map(Image.fromarray, images.permute(0, 2, 3, 1).numpy())
    resized = np.array([image.resize((side, side), Image.Resampling.BICUBIC) for image in pil_images])
    x = torch.from_numpy(resized).to(device).float() / 255
    mean, std = x.new_tensor(moments)
    return ((x - mean) / std).permute(0, 3, 1, 2)
