"""The README.md that accompanies a model distilled for a fixed number of steps."""

import re
from pathlib import Path
from typing import Any

from diffperf.pipelines.registry import find_adapter_class

MODEL_CARD = "README.md"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_CACHE_PATH = re.compile(r"/models--(\w[\w.-]*?)--(\w[\w.-]*)/snapshots/", re.ASCII)
_CARD = """\
---
library_name: diffusers
{metadata}tags: [{tags}]
---

# {step_count}-step {kind}

This {kind} was distilled with Inductive Moment Matching by diffperf, and runs in stock diffusers. From this directory:

```python
import diffusers

{code}
```

It is valid only with this scheduler and `num_inference_steps={step_count}`.
Any classifier-free guidance was distilled into the weights, so apply none.
The licence of the pretrained model applies.
"""


def format_model_card(network: Any, *, is_lora: bool) -> str:
    """Return the model card of a `Converted` network, whose code loads the saved files into the stock pipeline."""
    model, step_count, base_model = network.model, network.num_inference_steps, _find_hub_name(network.model)
    load_scheduler = f'diffusers.{type(network.scheduler).__name__}.from_pretrained(".")'
    load_model = f'diffusers.{_get_stock_class_name(model)}.from_pretrained(".")'
    if adapter := find_adapter_class(model):
        name, options = adapter.denoiser_name, f"num_inference_steps={step_count}, guidance_scale=1.0"
        arguments = f'"{base_model or "path/to/the/pretrained/pipeline"}"' + ("" if is_lora else f", {name}={name}")
        lines = [
            *([] if is_lora else [f"{name} = {load_model}"]),
            f"pipeline = diffusers.{adapter.pipeline_class}.from_pretrained({arguments})",
            *(['pipeline.load_lora_weights(".")'] if is_lora else []),
            f"pipeline.scheduler = {load_scheduler}",
            f'output = pipeline("a cat", {options}).{adapter.output_name}[0]',
        ]
    else:
        load_lora = 'model.load_lora_adapter(".", prefix="{}")  # model is the pretrained model'
        lines = [load_lora.format(get_lora_prefix(model)) if is_lora else f"model = {load_model}"]
        lines += [f"scheduler = {load_scheduler}", f"scheduler.set_timesteps({step_count})"]
    return _CARD.format(
        metadata=f"base_model: {base_model}\n" if base_model else "",
        tags="few-step, distillation" + ", lora" * is_lora,
        kind="LoRA" if is_lora else "model",
        step_count=step_count,
        code="\n".join(lines),
    )


def get_lora_prefix(model: Any) -> str:
    """Return the attribute under which pipelines hold this diffusers model, which prefixes the keys of its LoRA."""
    return "unet" if _get_stock_class_name(model).startswith("UNet") else "transformer"


def _get_stock_class_name(model: Any) -> str:
    return next(base.__name__ for base in type(model).__mro__ if base.__module__.startswith("diffusers."))


def _find_hub_name(model: Any) -> str | None:
    """Return the Hub repository that `model` was loaded from. A local path is private, and is never returned."""
    origin = str(model.config.get("_name_or_path", ""))
    if match := _HUB_CACHE_PATH.search(origin):
        return "/".join(match.groups())
    return origin if _HUB_NAME.fullmatch(origin) and not Path(origin).parent.exists() else None
