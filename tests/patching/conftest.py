import sys

import pytest
import torch

# The checkout's kernels/ hides Hugging Face's package of that name. Marked as absent, it is left alone by diffusers.
sys.modules.setdefault("kernels", None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
