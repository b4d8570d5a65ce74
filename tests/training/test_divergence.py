"""A trainer says when it has stopped learning, keeps good files, and leaves torch's settings as they were."""

import subprocess
import sys

import pytest
import torch

from diffperf import Trainer
from diffperf.objectives import EDM, IMM
from tests.training.own_networks import MLP, POINTS, flatten_weights


@pytest.mark.parametrize("factor", [torch.nan, 0.0])
def test_steps_that_have_no_gradient_become_an_error(factor):
    trainer = Trainer(MLP(), IMM(), patience=5)
    trainer.step(POINTS)
    trainer.network.register_forward_hook(lambda module, inputs, output: output * factor)
    with pytest.raises(FloatingPointError, match="steps 2 to 6"):
        for _ in range(10):
            trainer.step(POINTS)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda layers: layers[0].weight.mul_(1e30), "grown|finite"),
        (lambda layers: layers[2].weight.mul_(1e4), "grown"),
        (lambda layers: layers[0].bias.fill_(-1e3), "no longer depends on its input"),
        (lambda layers: layers[0].bias.fill_(torch.nan), "weights are no longer finite"),
    ],
)
def test_a_diverged_state_never_replaces_a_good_one(corrupt, message, tmp_path):
    trainer, path = Trainer(MLP(), IMM()), tmp_path / "state"
    trainer.step(POINTS)
    trainer.step(POINTS * torch.nan)  # One bad batch is no divergence.
    trainer.save(path)
    good = path.read_bytes()
    with torch.no_grad():
        corrupt(trainer.network.layers)
    with pytest.raises(FloatingPointError, match=message):
        trainer.save(path)
    assert path.read_bytes() == good
    trainer.load(path)
    assert trainer.step(POINTS).isfinite()


@pytest.mark.parametrize("optimizer", ["muon", "adam"])
def test_the_learning_rate_may_be_set_and_no_other_setting(optimizer):
    trainer = Trainer(MLP(torch.nn.Linear(16, 16), times=1), EDM(), optimizer=optimizer)
    before, trainer.lr = flatten_weights(trainer.network), 1e-7
    trainer.step(POINTS)
    assert trainer.lr == 1e-7 and 0 < (flatten_weights(trainer.network) - before).abs().max() < 2e-7
    with pytest.raises(AttributeError, match="ema_decay"):
        trainer.ema_decay = 0.5
    with pytest.raises(ValueError, match="lr"):
        trainer.lr = -1


SETTINGS = """
import torch
from diffperf.runtime.precision import set_matmul_precision
b = torch.backends
FLAGS = b, b.cudnn, b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv
torch.cuda.is_available = lambda: True

def behaviour():
    own, seen = b.fp32_precision, []
    for mode in ("none", "ieee", "tf32", own):
        b.fp32_precision = mode
        seen.append([flags.fp32_precision for flags in FLAGS])
    return seen

changes = ["pass", "b.fp32_precision = 'tf32'", "b.fp32_precision = 'none'; b.cudnn.conv.fp32_precision = 'tf32'"]
for change in [*changes, "torch.set_float32_matmul_precision('medium')", "b.cudnn.allow_tf32 = False"]:
    exec(change)
    for precision, mode in (("fp32", "ieee"), ("tf32", "tf32")):
        before = behaviour()
        with set_matmul_precision(precision):
            assert b.cudnn.conv.fp32_precision == b.cuda.matmul.fp32_precision == mode, change
        assert behaviour() == before, (change, precision, before, behaviour())
"""


@pytest.mark.slow
def test_torchs_flags_follow_their_parents_as_they_did():
    """In a new process, since the state in which they start cannot be set again."""
    done = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
