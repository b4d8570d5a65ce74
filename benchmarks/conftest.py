"""The options, the choice of cases and the closing table. Torch must not load before `--isa` has taken effect."""

import gc
import os
from pathlib import Path

import pytest

AVX2 = {
    "DIFFPERF_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
}
ROWS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    addoption = parser.getgroup("diffperf").addoption
    addoption("--full", action="store_true", help="every case, and not only the README's; -k also picks from all")
    addoption("--long", action="store_true", help="the training runs in place of the cases, which take hours")
    addoption("--isa", choices=["avx2"], default=os.environ.get("DIFFPERF_CPU_ISA"), help="for all implementations")
    addoption("--record", type=Path, metavar="DIR", help="update the rows of this run in the directory's JSON files")
    addoption("--rehearse", action="store_true", help="at toy sizes with no generated code, GPU cases included")
    addoption("--lock", type=Path, help="a file that runs share to prepare, and that one holds alone to time")
    addoption("--fashion", default="/usr/share/datasets/fashion-mnist", help="with --long: Fashion-MNIST")
    addoption("--cifar", type=Path, help="with --long: a directory with CIFAR-10's images in train/ and test/")
    addoption("--data", help="with --long: images on which both recipes train for equal times")
    addoption("--minutes", type=float, default=3, help="for each of those runs")
    addoption("--features", default="inception", help="that score them; offline, inception:PATH or pixels")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.option.isa not in (None, "avx2"):
        raise pytest.UsageError(f"torch cannot be held to DIFFPERF_CPU_ISA={config.option.isa}")
    os.environ.update(AVX2 if config.option.isa else {})
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Spares a cold start the compiler's trial programs.
    config.option.benchmark_quiet = True  # Its table has our times alone. --benchmark-verbose shows it.
    config.addinivalue_line("markers", "headline: a figure of the README")
    config.stash[ROWS] = {}


def pytest_unconfigure():
    gc.unfreeze()  # Frozen objects are never freed, and Triton's bindings would report each as a leak at exit.


def pytest_collection_modifyitems(config, items):
    import torch

    def is_chosen(item):
        if item.path.parent != Path(__file__).parent:
            return True
        if item.path.name == "test_long.py" or config.option.long:
            return item.path.name == "test_long.py" and config.option.long
        case = item.callspec.params["case"]
        can_run = not case.gpu_only or config.option.rehearse or torch.cuda.is_available()
        return can_run and (case.headline or config.option.full or config.option.keyword)

    items[:] = filter(is_chosen, items)


@pytest.fixture
def device(pytestconfig):
    """Also sets what every measurement needs: true float32, and no silent limit on compiled shapes."""
    import torch

    from diffperf.runtime.precision import set_matmul_precision

    rehearse = pytestconfig.option.rehearse
    compiler = torch.compiler.set_stance(force_backend="aot_eager" if rehearse else None)
    torch.backends.cudnn.benchmark = True  # As the training command does.
    with compiler, set_matmul_precision("fp32"), torch._dynamo.config.patch(recompile_limit=256):
        torch.manual_seed(0)
        yield torch.device("cuda", 0) if torch.cuda.is_available() and not rehearse else torch.device("cpu")


@pytest.fixture
def record(pytestconfig):
    from benchmarks import records

    def store(name, rows):
        if directory := pytestconfig.option.record:
            records.update_record("rehearsal" if pytestconfig.option.rehearse else name, directory, rows)

    return store


@pytest.fixture
def rows(pytestconfig):
    return pytestconfig.stash[ROWS]


def pytest_terminal_summary(terminalreporter, config):
    if config.stash[ROWS]:
        from benchmarks import tables

        terminalreporter.section("diffperf over the best plain PyTorch")
        terminalreporter.line(tables.format_summary(config.stash[ROWS]))
        if config.option.rehearse:
            terminalreporter.line("A rehearsal's figures mean nothing.")
