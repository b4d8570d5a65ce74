"""Torch's private names are in one module, and a missing one fails only the feature that needs it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import diffperf
from diffperf.runtime import torch_internals as internals

PACKAGE = Path(diffperf.__file__).parent


PRIVATE_ATTRIBUTES = {
    *dir(torch),
    *dir(torch.Tensor),
    *dir(nn.Module()),
    *dir(torch.ops.aten.add.Tensor),
    *dir(torch.autograd.forward_ad),
    *dir(torch.UntypedStorage),
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            yield from (path for path in paths if path.startswith("torch") and any(map(is_private, path.split("."))))
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.split(".")[0] in ("torch", "nn", "F", "aten") or (
                owner != "self" and node.attr in PRIVATE_ATTRIBUTES
            ):
                yield ast.unparse(node)


@pytest.mark.parametrize(
    "source", ["torch._C.foo()", "from torch.utils._pytree import tree_map", "import torch._dynamo", "x._version"]
)
def test_the_search_finds_a_private_name(source):
    assert list(private_names(source))


def test_no_other_module_names_one():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.rglob("*.py")}
    files |= {f"kernels/{path.name}": path for path in PACKAGE.parent.glob("kernels/src/*.py")}
    found = {
        name: names
        for name, path in files.items()
        if name != "runtime/torch_internals.py" and (names := list(private_names(path.read_text(encoding="utf-8"))))
    }
    assert not found


def test_this_torch_has_every_name_that_a_feature_needs():
    assert [internals.get_missing_reason(each) for each in (internals.KERNELS, internals.JVP, internals.PATCH)] == [
        None
    ] * 3


def test_a_missing_name_raises_when_it_is_used(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_copy_")
    monkeypatch.setitem(internals._missing, "a feature", [])
    missing = internals._find("torch._foreach_copy_", "a feature")
    for use in (lambda: missing([], []), lambda: internals.require_feature("a feature")):
        with pytest.raises(RuntimeError, match=r"needs torch\._foreach_copy_, which torch .* lacks"):
            use()


WITHOUT_NAMES = """
import pkgutil, sys, warnings, torch, torch._dynamo

def find_nothing(path):
    raise AttributeError(path)

if sys.argv[1] == "all":  # Torch itself could not run without most, so they are only hidden from us.
    pkgutil.resolve_name = find_nothing
else:
    delattr(torch._C, sys.argv[1])
warnings.simplefilter("ignore")
import diffperf

f, x0, x = torch.randn(3, 4, 5)
loss = diffperf.ops.edm_loss(f.requires_grad_(), x0, x, 0.5).sum() + diffperf.nn.MMDLoss()(f, x)
loss.backward()
diffperf.networks.UNet((1, 4, 4), channels=8, multipliers=(1,), blocks=1)(torch.ones(1, 1, 4, 4), torch.ones(1))
print(diffperf.ops.select_backend("cpu"), bool(f.grad.any()))
for feature in (lambda: diffperf.jvp(torch.sin, (x,), (x,)), lambda: diffperf.patch(torch.nn.GroupNorm(1, 1))):
    try:
        feature()
        print("works")
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("missing", "expected"),
    [
        ("_ForceDispatchKeyGuard", ["cpu True", "diffperf.jvp needs torch._C._ForceDispatchKeyGuard, which", "works"]),
        ("all", ["reference True", "diffperf.jvp needs torch.", "diffperf.patch needs torch."]),
    ],
)
def test_the_losses_go_on_without_a_name(missing, expected):
    result = subprocess.run([sys.executable, "-c", WITHOUT_NAMES, missing], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(map(str.startswith, result.stdout.splitlines(), expected)) and len(result.stdout.splitlines()) == 3
