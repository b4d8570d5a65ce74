import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from diffperf.runs import report
from tests.training.conftest import make_network  # noqa: F401


@pytest.fixture(autouse=True)
def _working_directory_with_data(tmp_path, tmp_path_factory, monkeypatch):
    """data.npy has 16 grey 4×4 images. The plot of the loss, which takes longer than the training, is left empty."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(report, "PREVIEW_SAMPLES", 4)
    monkeypatch.setattr(report, "save_loss_plot", lambda records, path: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # Undoes what the command sets.
    np.save("data.npy", np.random.default_rng(0).integers(256, size=(16, 1, 4, 4), dtype=np.uint8))


@pytest.fixture
def own_code(monkeypatch):
    """The module `mine`, in the current directory."""
    shutil.copy(Path(__file__).with_name("own_code.py"), "mine.py")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("mine", None)
