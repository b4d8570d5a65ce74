"""The package's imports point one way."""

import ast
from pathlib import Path

import diffperf

# From the bottom up. A part may import from its own line and from those before it.
LAYERS = [
    "runtime",
    "reference backends kernels _cpu _cuda",
    "ops",
    "forward_ad networks nn model_utils",
    "patching optim samplers",
    "objectives data",
    "evaluation compat conversion pipelines",
    "exporting",
    "training",
    "runs",
    "commands exporting.loading",
    "train sample evaluate encode export compare doctor __init__",
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}


def level(name):
    parts = name.split(".")[1:]
    return LEVELS.get(".".join(parts[:2])) or LEVELS[parts[0]]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_no_module_imports_from_a_higher_layer():
    root = Path(diffperf.__file__).parent
    modules = {".".join(path.relative_to(root.parent).with_suffix("").parts): path for path in root.rglob("*.py")}
    pairs = [(module, name) for module, path in modules.items() for name in imports(path)]
    pairs = [(module, name) for module, name in pairs if name.startswith("diffperf.") and "__" not in name]
    assert ("diffperf.runs.build", "diffperf.training.trainer.Trainer") in pairs
    assert [(module, name) for module, name in pairs if level(name) > level(module)] == []
