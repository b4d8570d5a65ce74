import os
from pathlib import Path

import pytest
import torch

from diffperf.backends.plans import reset_plans

# Read when a kernel is defined. Without a GPU, the Triton tests run on its interpreter.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_addoption(parser):
    parser.addoption("--backends", help="test only these back ends, e.g. cuda,triton; one that cannot run fails")
    parser.addoption("--all-gpus", action="store_true", help="compile every configuration for every GPU")
    parser.addoption("--sanitized", type=Path, help="a directory with the builds that tests/toolchain makes")


@pytest.fixture(autouse=True)
def fresh_plans():
    """Tests replace what planners read, such as a backend."""
    reset_plans()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
