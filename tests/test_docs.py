"""The manual's links and flags exist, and its tutorial and examples run.

The examples of the other pages run in the tests of their subjects.
"""

import importlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.pipelines.tiny import create_images, create_pipeline

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = ("train", "sample", "evaluate", "encode", "export", "compare")
TEXT_TO_IMAGE_BLOCK_COUNT = 3  # The last section of the tutorial.
OTHER_PROGRAMS_FLAGS = {"--benchmark-only", "--nproc-per-node", "--shutdown-timeout", "--help"}


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def find_code_blocks(page):
    """Return the language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def find_flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*(?:\.[a-z][\w-]*)?(?![\w-]|\.\*)", text))


def run_command(name, arguments):
    importlib.import_module(f"diffperf.{name}").main(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / name if name else page
        assert target.exists(), f"{page.name} links to {name}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_page(target).lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page.name} links to {name}#{anchor}"


def test_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in read_page("README.md")] == []


def test_documented_flags_exist(capsys):
    supported = {}
    for name in COMMANDS:
        with pytest.raises(SystemExit):
            run_command(name, ["--help"])
        supported[name] = find_flags(capsys.readouterr().out)
    known = OTHER_PROGRAMS_FLAGS.union(*supported.values())
    for source in (*(ROOT / "benchmarks").rglob("*.py"), ROOT / "tests" / "conftest.py"):
        known |= set(re.findall(r'\badd\w*\(\s*"(--[\w-]+)"', read_page(source)))
    for page in PAGES:
        assert find_flags(read_page(page)) <= known, page.name
        for name, arguments in re.findall(rf"-m diffperf\.({'|'.join(COMMANDS)}) ([^`#\n]*)", read_page(page)):
            assert find_flags(arguments) <= supported[name], f"{page.name} runs {name} {arguments}"


def shrink_arguments(name, arguments):
    """Return a tutorial command's arguments with a hundredth of its steps or a tenth of its samples."""
    if name == "train":
        arguments = re.sub(r"(--steps \d+)00\b", r"\1 --batch-size 8", arguments)
    return shlex.split(re.sub(r"(--num \d+)\d\b", r"\1", arguments))


@pytest.fixture
def run_blocks(tmp_path, monkeypatch, request):
    """Return a function that runs fenced blocks in an empty directory, and returns the Python blocks' variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # Undoes what the command sets.
    request.addfinalizer(lambda: sys.modules.pop("mine", None))

    def execute_blocks(blocks, **names):
        for language, code in blocks:
            if language == "sh":
                for line in code.splitlines():
                    name, arguments = re.fullmatch(r"python -m diffperf\.(\w+) (.*)", line).groups()
                    run_command(name, shrink_arguments(name, arguments))
            elif file := re.match(r"# (\w+\.py)\n", code):
                Path(file[1]).write_text(code, encoding="utf-8")
                importlib.invalidate_caches()
            else:
                exec(code, names)
        return names

    return execute_blocks


def test_tutorial_trains_scores_and_exports_samplers(run_blocks, capsys):
    names = run_blocks(find_code_blocks("docs/tutorial.md")[:-TEXT_TO_IMAGE_BLOCK_COUNT])
    for run, steps in (("first", 6), ("mine", 30)):
        scores = [json.loads(line) for line in Path("runs", run, "evaluations.jsonl").read_text().splitlines()]
        assert [(score["step"], score["sampling_steps"]) for score in scores] == [(steps, 1), (steps, 2), (steps, 4)]
        assert all(0 < score["distance"] < 1000 for score in scores)
    assert re.search(r"^\W*(runs/)?mine\b.*\d", capsys.readouterr().out, re.MULTILINE), "compare lists the run"
    for path in ("grid.png", "runs/first/samples.png"):
        with Image.open(path) as image:
            assert len(image.getcolors()) > 10
    for images in (names["images"], torch.export.load("mine.pt2").module()(torch.randn(16, 1, 8, 8))):
        assert images.shape == (16, 1, 8, 8) and images.abs().max() <= 1 and images.std(dim=0).min() > 0


def test_tutorial_distills_a_lora_that_the_stock_pipeline_loads(run_blocks):
    create_pipeline("sd").save_pretrained(
        "stable-diffusion-v1-5/stable-diffusion-v1-5"
    )  # A local path is not downloaded.
    blocks = find_code_blocks("docs/tutorial.md")
    names = run_blocks([blocks[0], *blocks[-TEXT_TO_IMAGE_BLOCK_COUNT:]])
    assert names["image"].size == (16, 16) and len(names["image"].getcolors()) > 10
    assert names["pipeline"].scheduler.timesteps.tolist() == [999, 749, 499, 249]
    assert all(weight.any() for name, weight in names["pipeline"].unet.named_parameters() if "conv_out.lora_B" in name)
    assert names["pipeline"].get_active_adapters() and Path("sevens.png").exists()


def test_text_to_image_example_saves_a_lora(run_blocks):
    examples = [block for block in find_code_blocks("docs/text-to-image.md") if block[0] == "python"]
    run_blocks(examples, pipeline=create_pipeline("sd3"), images=create_images("sd3", 4), prompts=list("abcd"))
    assert any(
        weight.any() for name, weight in load_file("fast/pytorch_lora_weights.safetensors").items() if "lora_B" in name
    )


@pytest.mark.parametrize(("page", "gradient"), [("ops.md", "x"), ("tangents.md", "next(model.parameters())")])
def test_page_example_computes_a_gradient(page, gradient):
    ((_, example),), names = find_code_blocks(f"docs/{page}"), {}
    exec(example, names)
    assert eval(gradient, names).grad.isfinite().all()


@pytest.mark.slow
def test_readme_example_runs():
    ((_, example),) = find_code_blocks("README.md")
    # In a new process, where no other test has imported the modules that it reaches through `diffperf`.
    subprocess.run([sys.executable, "-c", f"{example}\nassert f.grad.abs().sum() > 0"], check=True, cwd=ROOT)
