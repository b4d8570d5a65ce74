"""A text-to-image pipeline on disk, whose components are loaded only while they are needed."""

import gc
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from diffperf.pipelines.adapter import Embeddings, PipelineAdapter
from diffperf.pipelines.registry import ADAPTERS
from diffperf.runtime.extras import import_extra

MODEL_INDEX = "model_index.json"
_UNUSED_COMPONENTS = "safety_checker", "feature_extractor", "image_encoder"
_COPIED_SUFFIXES = ".json", ".txt", ".model"  # Configs and tokenizer files.


def is_text_conditioned(name: str) -> bool:
    """Return whether the directory or Hub repository `name` holds a diffusers pipeline with a text encoder."""
    directory = Path(name).expanduser()
    if not directory.exists():
        try:
            hub = import_extra("huggingface_hub", "diffusers")
            directory = Path(hub.snapshot_download(name, allow_patterns="*.json"))
        except ModuleNotFoundError:
            raise
        except Exception as error:  # The Hub and its HTTP client share no exception type.
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(f"{name} is no local path and no model on Hugging Face: {reason}") from error
    return (directory / MODEL_INDEX).is_file() and "text_encoder" in _read_model_index(directory)


def _read_model_index(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / MODEL_INDEX).read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read {directory / MODEL_INDEX}: {error}") from error


class StoredPipeline:
    """Holds either the VAE or the text encoders in memory, never both, and implements `PipelineEncoder`.

    Args:
        name: A directory or a Hub repository with a Stable Diffusion, SDXL, SD3 or Flux pipeline.
        device: Where the VAE and the text encoders run.
    """

    def __init__(self, name: str, device: torch.device | str = "cpu") -> None:
        self.name, self.device, self.directory = name, device, Path(name)
        self._diffusers = import_extra("diffusers", "diffusers")
        if not self.directory.is_dir():
            unused = dict.fromkeys(_UNUSED_COMPONENTS)
            self.directory = Path(self._diffusers.DiffusionPipeline.download(name, use_safetensors=True, **unused))
        self._index = _read_model_index(self.directory)
        supported = {kind: adapter for kind, adapter in ADAPTERS.items() if adapter.output_name == "images"}
        if (class_name := str(self._index.get("_class_name"))) not in supported:
            raise ValueError(
                f"{name} is a {class_name}, and the command takes {', '.join(supported)}; "
                "convert other models in Python, with diffperf.convert"
            )
        self._adapter_class = supported[class_name]
        self._components = {
            component: entry
            for component, entry in self._index.items()
            if isinstance(entry, list) and entry[0] and component not in ("_ignore_files", *_UNUSED_COMPONENTS)
        }
        self._loaded: dict[str, PipelineAdapter] = {}

    @cached_property
    def adapter(self) -> PipelineAdapter:
        """An adapter without weights, for what follows from the configs: sizes, layouts and conditions."""
        return self._create_adapter({})

    @property
    def size_multiple(self) -> int:
        """The number of pixels that must divide the height and the width of an image."""
        return self.adapter.size_multiple

    @cached_property
    def identity(self) -> str:
        """A hash of everything that determines the latents and the prompt embeddings."""
        digest = hashlib.sha256(repr(self._index).encode())
        for path in self._list_files(("vae", "text_encoder", "tokenizer")):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def encode_images(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return, on the CPU, the mean and the standard deviation of the normalised latents."""
        mean, std = self._load_encoders("vae").encode_images(images)
        return mean.cpu(), std.cpu()

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Return RGB images in [-1, 1] on the CPU."""
        return self._load_encoders("vae").decode_latents(latents).cpu()

    def encode_prompts(self, prompts: Sequence[str]) -> Embeddings:
        """Return the prompts' embeddings on the CPU."""
        return _move_to_cpu(self._load_encoders("text_encoder").encode_prompts(prompts))

    def encode_negative_prompt(self) -> Embeddings:
        """Return the embeddings of the unconditional branch of classifier-free guidance on the CPU."""
        return _move_to_cpu(self._load_encoders("text_encoder").encode_negative_prompt())

    def load_denoiser(self, *, keeps_dtype: bool) -> Any:
        """Return the denoiser on the CPU: in float32, or with `keeps_dtype` in the 16-bit type that it is stored in."""
        name, dtype = self._adapter_class.denoiser_name, torch.float32
        if keeps_dtype:
            paths = (self.directory / name).glob("*.safetensors")
            stored = {each for path in paths if path.suffixes == [".safetensors"] for each in _read_dtypes(path)}
            dtype = torch.bfloat16 if "BF16" in stored else torch.float16 if "F16" in stored else dtype
        return self._load_model(name, dtype)

    def free_encoders(self) -> None:
        """Release the VAE or the text encoders. They are loaded again on their next use."""
        self._loaded.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def copy_to(self, directory: Path) -> None:
        """Copy the pipeline into the empty `directory`. Weights are hard-linked where the file system allows it."""
        shutil.copyfile(self.directory / MODEL_INDEX, directory / MODEL_INDEX)
        for path in self._list_files(tuple(self._components)):
            copy = directory / path.relative_to(self.directory)
            copy.parent.mkdir(exist_ok=True)
            try:
                (os.link if path.suffix == ".safetensors" else shutil.copyfile)(path.resolve(), copy)
            except OSError:
                shutil.copyfile(path, copy)

    def _list_files(self, prefixes: tuple[str, ...]) -> Iterator[Path]:
        for component in sorted(name for name in self._components if name.startswith(prefixes)):
            paths = sorted((self.directory / component).iterdir())
            yield from (path for path in paths if path.suffix in (".safetensors", *_COPIED_SUFFIXES))

    def _load_encoders(self, prefix: str) -> PipelineAdapter:
        if prefix not in self._loaded:
            if self._loaded:
                self.free_encoders()
            dtype = torch.float32 if prefix == "vae" else "auto"  # SDXL's VAE overflows in float16.
            names = (name for name in self._components if name.startswith(prefix))
            models = {name: self._load_model(name, dtype).to(self.device) for name in names}
            self._loaded[prefix] = self._create_adapter(models)
        return self._loaded[prefix]

    def _get_class(self, component: str) -> Any:
        library, class_name = self._components[component]
        # model_index.json may name any module, and importing one runs its code.
        if library not in ("diffusers", "transformers") or not hasattr(import_extra(library, "diffusers"), class_name):
            raise ValueError(
                f"the {component} of {self.name} must be a class of diffusers or transformers, "
                f"got {library}.{class_name}"
            )
        return getattr(import_extra(library, "diffusers"), class_name)

    def _load_model(self, component: str, dtype: torch.dtype | str) -> Any:
        model_class, path = self._get_class(component), self.directory / component
        try:
            model, report = model_class.from_pretrained(
                path, use_safetensors=True, dtype=dtype, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            reason = " ".join(str(error).split())[:400]
            raise ValueError(f"cannot load {path} from safetensors (pickles are never loaded): {reason}") from error
        if report["missing_keys"]:  # The libraries would leave these weights random.
            raise ValueError(f"{path} lacks the weight {min(report['missing_keys'])}")
        return model.eval()

    def _create_adapter(self, models: dict[str, Any]) -> PipelineAdapter:
        """Build the stock pipeline from `models`. A VAE or denoiser that is not among them is on the meta device."""
        components = {name: None for name, entry in self._index.items() if isinstance(entry, list) and name[0] != "_"}
        for name in self._components.keys() - models.keys():
            component_class, path = self._get_class(name), self.directory / name
            if name in ("vae", self._adapter_class.denoiser_name):
                with torch.device("meta"):
                    components[name] = component_class.from_config(component_class.load_config(path))
            elif name == "scheduler" or (name.startswith("tokenizer") and "vae" not in models and models):
                components[name] = component_class.from_pretrained(path)
        options = {name: value for name, value in self._index.items() if name[0] != "_"}
        if "requires_safety_checker" in options or "safety_checker" in options:
            options["requires_safety_checker"] = False
        pipeline_class = getattr(self._diffusers, self._adapter_class.pipeline_class)
        return self._adapter_class(pipeline_class(**options | components | models))


def _read_dtypes(path: Path) -> set[str]:
    try:
        with safe_open(path, "pt") as file:
            return {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _move_to_cpu(embeddings: Embeddings) -> Embeddings:
    return {name: value.cpu() for name, value in embeddings.items()}
