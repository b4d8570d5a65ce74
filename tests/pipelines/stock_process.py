"""Run the code of each model card where diffperf cannot be imported, and store the pipeline's latents beside it."""

import contextlib
import json
import re
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

sys.modules["diffperf"] = None  # An import now raises ModuleNotFoundError.

for case in map(Path, sys.argv[1:]):
    call = json.loads((case / "call.json").read_bytes())
    (code,) = re.findall(r"```python\n(.*?)```", (case / "fast" / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    code = code.replace("path/to/the/pretrained/pipeline", call.pop("pretrained"))
    code = code.replace('pipeline("a cat",', "pipeline(**call, output_type='latent',").replace("[0]\n", "\n")
    with contextlib.chdir(case / "fast"):
        exec(code, names := {"call": call | load_file(case / "noise.safetensors")})
    save_file({"latents": names["output"].contiguous()}, case / "output.safetensors")
