import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.testing import assert_close

from diffperf import Trainer
from diffperf.objectives import IMM
from tests.training.own_networks import flatten_weights

ONE_LEVEL = {"multipliers": (1,), "dropout": 0.2}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def run_steps(trainer, batch, count):
    return torch.stack([trainer.step(batch) for _ in range(count)])


def compute_outputs_at_equal_times(trainer, batch):
    """The target's and the student's outputs when r = t."""

    class EqualTimes(IMM):
        def run_networks(self, student, target, inputs):
            return super().run_networks(student, target, inputs._replace(target=inputs.student))

    outputs, trainer = [], Trainer(trainer.network, EqualTimes(k=8))
    trainer.network.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    trainer.backward(batch, {})
    trainer.backward(batch, {})
    return outputs


@pytest.mark.parametrize("kind", [pytest.param("ddpm++", marks=pytest.mark.slow), "dit"])
def test_fused_and_unfused_training_stay_together(objective, kind, make_trainer, batch):
    fused, unfused = (make_trainer(objective, kind, backend=name) for name in ("auto", "reference"))
    start = flatten_weights(fused.network)
    assert_close(run_steps(fused, batch, 30), run_steps(unfused, batch, 30), atol=0, rtol=1e-3)
    apart = (flatten_weights(fused.network) - flatten_weights(unfused.network)).norm()
    assert apart < 0.05 * (flatten_weights(fused.network) - start).norm()


@pytest.mark.slow
def test_training_lowers_the_loss(objective, make_trainer, batch):
    trainer = make_trainer(objective, multipliers=(1,), options={"optimizer": "adam"})
    history = []
    for _ in range(80):
        trainer.steps = 0  # The same noise every time.
        history.append(trainer.step(batch))
    assert history[-1] < 0.7 * history[0]


def test_student_and_target_share_their_dropout(make_trainer, batch):
    target, student, next_target, _ = compute_outputs_at_equal_times(make_trainer("imm", dropout=0.3), batch)
    assert torch.equal(target, student)
    assert not torch.equal(target, next_target)
    assert student.requires_grad and not target.requires_grad


def test_td_takes_its_target_from_its_own_ema(make_trainer, batch):
    trainer, calls = make_trainer("td", dropout=0.3), []
    target = trainer.update.averages["target"].tensors["stem.bias"].fill_(7)
    trainer.network.stem.register_forward_hook(lambda m, *_: calls.append((m.training, torch.equal(m.bias, target))))
    trainer.step(batch)
    assert calls == [(False, True), (True, False)]


def test_each_pass_runs_in_its_own_precision_and_the_flags_are_restored(make_trainer, batch):
    def flags():
        return torch.backends.cuda.matmul.allow_tf32

    trainer, seen, before = make_trainer("imm", options={"precision": "fp16", "target_precision": "tf32"}), [], flags()
    trainer.network.register_forward_hook(lambda module, inputs, output: seen.append((output.dtype, flags())))
    trainer.step(batch)
    assert seen == [(torch.float32, True), (torch.float16, False)]
    assert flags() == before


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_16_bit_training_keeps_a_float32_ema_that_moves(precision, make_trainer, batch):
    trainer = make_trainer(
        "edm", options={"precision": precision, "optimizer": "adam", "ema_decay": 0.9999, "ema_ramp": None}
    )
    before = flatten_weights(trainer.average)
    assert_close(run_steps(trainer, batch, 1), run_steps(make_trainer("edm"), batch, 1), atol=0, rtol=0.02)
    run_steps(trainer, batch, 5)
    after = flatten_weights(trainer.average)
    assert after.dtype == flatten_weights(trainer.network).dtype == torch.float32
    assert (after != before).float().mean() > 0.9


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize(("kind", "settings"), [("ncsn++", {"dropout": 0.2}), ("dit", {"recompute": True})])
def test_compiling_has_no_break_and_no_recompilation(objective, kind, settings, make_trainer, batch):
    compiler = CompileCounterWithBackend("eager")
    trainer = make_trainer(objective, kind, options={"compile": {"backend": compiler}}, **settings)
    first = run_steps(trainer, batch, 1)
    graphs = compiler.frame_count
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled = torch.cat([first, run_steps(trainer, batch, 3)])
    assert graphs >= 6 and not counters["graph_break"]
    eager = make_trainer(objective, kind, **settings)
    assert_close(compiled, torch.cat([run_steps(eager, batch, 1), run_steps(eager, batch, 3)]))


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize(("kind", "depth"), [("ddpm++", "blocks"), ("dit", "depth")])
def test_blocks_of_equal_shape_share_compiled_code(kind, depth, make_trainer, batch):
    def graphs(count):
        torch.compiler.reset()
        settings = ONE_LEVEL if kind == "ddpm++" else {}
        compiler = CompileCounterWithBackend("eager")
        trainer = make_trainer("edm", kind, options={"compile": {"backend": compiler}}, **{depth: count}, **settings)
        trainer.step(batch)
        return compiler.frame_count

    assert graphs(2) == graphs(5)


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.parametrize("kind", ["ddpm++", "dit"])
def test_a_whole_network_is_one_graph(kind, make_network, batch):
    network = make_network(kind, second_time="stride", **ONE_LEVEL if kind == "ddpm++" else {})
    inputs, seed = (batch, torch.ones(8), torch.zeros(8)), torch.tensor(1)
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    assert_close(compiled(*inputs, seed=seed), network(*inputs, seed=seed))


@pytest.mark.slow
@pytest.mark.traced
def test_inductor_trains_like_eager_and_shares_dropout(make_trainer, batch):
    compiled, eager = (make_trainer("imm", options={"compile": on}, **ONE_LEVEL) for on in (True, False))
    before = flatten_weights(compiled.average)
    assert_close(run_steps(compiled, batch, 3), run_steps(eager, batch, 3), atol=0, rtol=1e-3)
    assert not torch.equal(flatten_weights(compiled.average), before)
    make_trainer("imm", **ONE_LEVEL).network.load_state_dict(compiled.network.state_dict())
    target, student, next_target, _ = compute_outputs_at_equal_times(compiled, batch)
    assert_close(target, student)
    assert not torch.allclose(target, next_target, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_never_synchronizes(objective, precision, make_trainer, batch):
    trainer, batch = make_trainer(objective, device="cuda", options={"precision": precision}, dropout=0.2), batch.cuda()
    trainer.step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = trainer.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("objective", "kind", "settings", "compiled"),
    [
        ("edm", "ncsn++", {"recompute": True, "dropout": 0.2}, False),
        ("td", "dit", {}, False),
        ("imm", "ddpm++", {"dropout": 0.2}, False),
        ("edm", "ddpm++", ONE_LEVEL, True),
    ],
)
def test_a_cuda_graph_trains_like_eager(objective, kind, settings, compiled, make_trainer, batch):
    graphed, eager = (
        make_trainer(objective, kind, device="cuda", options=options, **settings)
        for options in ({"cuda_graphs": True, "compile": compiled}, {})
    )
    batches = [batch.cuda() * (1 - number / 10) for number in range(8)]

    def history(trainer):
        return torch.stack([trainer.step(images) for images in batches])

    assert_close(history(graphed), history(eager), atol=0, rtol=1e-2)
    assert graphed.update.applied == 8
