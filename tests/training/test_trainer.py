"""`diffperf.Trainer` on networks and data that are not ours."""

import copy
import re
from collections import UserDict
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from benchmarks.trainer import build_steps
from diffperf import Trainer, samplers
from diffperf.networks import MinGapTimeEmbedding
from diffperf.objectives import EDM, GMMN, IMM, TD
from diffperf.runtime.precision import set_matmul_precision
from diffperf.training.cuda_graph import copy_inputs
from diffperf.training.live import is_built_in
from diffperf.training.randomness import derive_step_seed
from tests.training.own_networks import MLP, POINTS, LoRA, Policy, make_policy_conditions, make_stateful_network


class EqualTimes(IMM):
    """Gives both passes the student's inputs, and keeps their outputs."""

    def run_networks(self, student, target, inputs):
        OUTPUTS.append(super().run_networks(student, target, inputs._replace(target=inputs.student)))
        return OUTPUTS[-1]


OUTPUTS = []


def assert_shares_masks(trainer, x0=POINTS, **conditions):
    OUTPUTS.clear()
    weights = copy.deepcopy(trainer.network.state_dict())
    for _ in range(4):
        trainer.step(x0, **conditions)
    assert OUTPUTS and all(torch.equal(student, target) for student, target in OUTPUTS)
    assert all(student.requires_grad and not target.requires_grad for student, target in OUTPUTS)
    assert any(not torch.equal(value, weights[name]) for name, value in trainer.network.state_dict().items())


def test_steps_equal_a_float64_loop_written_from_the_paper():
    network = MLP(times=1)
    exact = copy.deepcopy(network).double()
    optimizer, average = torch.optim.Adam(exact.parameters(), 1e-2), copy.deepcopy(exact)
    trainer = Trainer(network, EDM(sigma_data=0.7), lr=1e-2, ema_decay=0.5, ema_ramp=None, seed=3)
    for number in range(1, 6):
        torch.manual_seed(derive_step_seed(3, number))
        sigma = torch.empty(16, 1).normal_(-1.2, 1.2).exp().double()
        x, variance = POINTS + sigma * torch.randn(16, 3), sigma**2 + 0.49
        c_out = 0.7 * sigma / variance.sqrt()
        denoised = 0.49 / variance * x + c_out * exact(x / variance.sqrt(), sigma[:, 0].log() / 4)
        loss = ((denoised - POINTS) / c_out).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for mean, weight in zip(average.parameters(), exact.parameters(), strict=True):
            mean.detach().lerp_(weight.detach(), 0.5)
        assert_close(trainer.step(POINTS), loss.float())
    assert_close(trainer.average.state_dict(), average.float().state_dict())


@pytest.mark.parametrize("shape", [(), (3,), (4, 2), (2, 1, 2, 3)])
@pytest.mark.parametrize(("objective", "times"), [(IMM(), 2), (TD(), 1), (TD(family="vp"), 1), (EDM(), 1)])
def test_samples_may_have_any_shape(objective, times, shape):
    x0 = torch.randn(8, *shape)
    trainer = Trainer(MLP(size=x0[0].numel(), times=times), objective)
    assert trainer.step(x0).isfinite() and trainer.update.applied == 1
    samples = trainer.sample(torch.randn(5, *shape), steps=2)
    assert samples.shape == (5, *shape) and samples.dtype == torch.float32 and samples.isfinite().all()


def test_nested_conditions_are_split_with_their_samples():
    network, conditions = Policy(), make_policy_conditions()
    whole, split = (Trainer(copy.deepcopy(network), IMM(k=4), accumulate=parts) for parts in (1, 2))
    assert_close(split.step(POINTS, **conditions), whole.step(POINTS, **conditions))
    assert_close(split.update.grad_norm, whole.update.grad_norm)
    assert not torch.allclose(whole.sample(POINTS, **conditions), whole.sample(POINTS, **make_policy_conditions()))


def test_the_network_gets_the_users_keywords_and_no_other():
    class Open(MLP):
        def forward(self, x, t, s, seed=None, **keywords):
            seen.append((seed, list(keywords), t.dtype))
            return super().forward(x, t, s)

    seen, trainer = [], Trainer(Open(), IMM())
    trainer.step(POINTS, x0=POINTS)
    trainer.sample(POINTS, steps=1, noise=POINTS)
    assert seen == [(None, ["x0"], torch.float32)] * 2 + [(None, ["noise"], torch.float32)]


def test_a_network_with_our_time_embedding_gets_unrounded_times():
    network, seen = MLP(), []
    network.forward = lambda x, t, s: seen.append(t.dtype) or x * network.time(t, s)
    network.time = MinGapTimeEmbedding(3, features=4)
    Trainer(network, IMM()).step(POINTS)
    assert seen == [torch.float64] * 2


def test_sampling_is_the_plain_sampler_on_the_ema_with_the_objectives_settings():
    options = {"schedule": "cosine", "parameterization": "identity", "sigma_data": 0.8, "t_min": 0.01}
    trainer = Trainer(MLP(), IMM(**options), ema_decay=0.5)
    trainer.step(POINTS)
    expected = samplers.pushforward(
        lambda x, t, s: trainer.average(x, t.float(), s.float()), POINTS, 3, grid="edm", **options
    )
    assert torch.equal(trainer.sample(POINTS, 3, sampler_options={"grid": "edm"}), expected)


def test_a_step_neither_uses_nor_moves_the_global_generator():
    network = MLP(nn.Dropout())
    first, second, other = (Trainer(copy.deepcopy(network), IMM(), seed=seed) for seed in (None, 0, 1))
    state, loss = torch.get_rng_state(), first.step(POINTS)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(9)
    assert second.step(POINTS) == loss != other.step(POINTS)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_stock_dropout_has_one_mask_for_both_passes_and_a_new_one_for_each_part(accumulate):
    network, masks = MLP(nn.Dropout()), []
    network.layers[1].register_forward_hook(lambda module, inputs, output: masks.append(str((output == 0).tolist())))
    assert_shares_masks(Trainer(network, EqualTimes(), accumulate=accumulate))
    assert len(set(masks)) == 4 * accumulate


class Mixed(nn.Module):
    """Draws masks in several ways and layouts."""

    def __init__(self):
        super().__init__()
        self.convolution, self.attention = nn.Conv2d(3, 8, 1), nn.MultiheadAttention(8, 2, 0.3, batch_first=True)

    def forward(self, x, t, s):
        h = nn.functional.dropout(self.convolution(x), 0.3).flatten(2).mT
        return self.attention(h, h, h, need_weights=False)[0].mT[:, :3].reshape(x.shape)


@pytest.mark.traced
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_stock_dropout_has_one_mask_for_both_passes(backend, batch):
    assert_shares_masks(Trainer(Mixed(), EqualTimes(), compile={"backend": backend}), batch)


def test_dropout_that_was_added_to_our_network_has_one_mask_too(make_network, batch):
    network = make_network("dit", second_time="identity", depth=1)
    network.blocks[0].expand = LoRA(network.blocks[0].expand, dropout=0.5)
    assert_shares_masks(Trainer(network, EqualTimes()), batch)


def test_recomputing_a_block_repeats_the_dropout_that_was_added_to_it(make_network, batch):
    def gradient(recompute):
        network = make_network("dit", depth=1, recompute=recompute)
        network.blocks[0].expand = LoRA(network.blocks[0].expand, dropout=0.5)
        network(batch, torch.ones(8)).square().sum().backward()
        return network.blocks[0].expand.down.weight.grad

    assert_close(gradient(True), gradient(False))


@pytest.mark.parametrize("kind", ["ddpm++", "ncsn++", "dit"])
def test_our_networks_are_known_as_ours(kind, make_network):
    assert is_built_in(make_network(kind, second_time="stride", classes=2))


@pytest.mark.traced
def test_compiled_passes_in_two_dtypes_are_rejected_if_the_network_has_dropout():
    options = {"precision": "bf16", "target_precision": "fp32", "compile": {"backend": "eager"}}
    assert Trainer(MLP(), IMM(), **options).step(POINTS).isfinite()
    with pytest.raises(ValueError, match=r"masks.*target_precision"):
        Trainer(MLP(nn.Dropout()), IMM(), **options).step(POINTS)


@pytest.mark.traced
@pytest.mark.parametrize(("objective", "times", "graphs"), [(IMM(), 2, 1), (TD(), 1, 2)])
def test_compile_traces_the_users_layers_once(objective, times, graphs):
    torch.compiler.reset()
    network, compiler = make_stateful_network(times), CompileCounterWithBackend("eager")
    eager, compiled = (Trainer(copy.deepcopy(network), objective, compile=c) for c in (False, {"backend": compiler}))
    for _ in range(3):
        assert_close(compiled.step(POINTS), eager.step(POINTS))
    assert sum("batch_norm" in graph.code for graph in compiler.graphs) == graphs
    assert_close(compiled.update.state_dict(), eager.update.state_dict())


def test_buffers_reach_the_emas_and_survive_a_bad_batch():
    class Counting(MLP):
        def forward(self, *inputs):
            self.calls = self.calls + self.training  # Replaces the buffer.
            return super().forward(*inputs)

    network = Counting(nn.BatchNorm1d(16), times=1)
    network.register_buffer("calls", torch.tensor(0))
    network.register_buffer("mask", torch.tensor([-torch.inf, 0]))
    trainer = Trainer(network, TD())
    trainer.step(POINTS)
    good = copy.deepcopy(dict(network.named_buffers()))
    assert good["calls"] == 1 and good["layers.1.running_mean"].all()
    assert trainer.step(POINTS * torch.nan).isnan()
    for module in (network, trainer.average):
        assert_close(dict(module.named_buffers()), good, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "radam", torch.optim.AdamW])
def test_frozen_and_unused_parameters_stay_as_they_are(optimizer):
    network = make_stateful_network()
    network.layers[3].base.half().register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    before = copy.deepcopy(dict(network.named_parameters()))
    settings = {"weight_decay": 0.1} if isinstance(optimizer, str) else {}
    trainer = Trainer(network, IMM(), optimizer=optimizer if settings else optimizer(network.parameters()), **settings)
    for _ in range(3):
        trainer.step(POINTS)
    for module in (network, trainer.average):
        same = {name for name, value in module.named_parameters() if torch.equal(value, before[name])}
        assert same - {"layers.0.bias"} == {"spare.weight", "spare.bias", "layers.3.base.weight", "layers.3.base.bias"}


def test_tied_sliced_and_sparse_parameters_train_as_under_torch():
    class Odd(MLP):
        def forward(self, x, t, rows):
            return super().forward(x, t) * self.sliced + self.table(rows) + self.tied(rows)

    network, rows = Odd(times=1), torch.arange(16) % 4
    network.sliced = nn.Parameter(torch.randn(3, 100)[:, 0])
    network.table = network.tied = nn.Embedding(4, 3, sparse=True)
    clone = copy.deepcopy(network)
    clone.table.sparse = False
    clone.sliced.data = clone.sliced.detach().contiguous()
    ours, reference = (
        Trainer(network, EDM(), lr=2e-3),
        Trainer(clone, EDM(), optimizer=torch.optim.Adam(clone.parameters(), 2e-3)),
    )
    for _ in range(3):
        assert_close(ours.step(POINTS, rows=rows), reference.step(POINTS, rows=rows))
    assert_close(ours.average.state_dict(), reference.average.state_dict())


def test_gradients_from_outside_a_step_do_not_leak_into_it():
    network = MLP()
    clean, used = (Trainer(copy.deepcopy(network), IMM()) for _ in range(2))
    used.network(POINTS, *POINTS.T[:2]).sum().backward()
    for trainer in (clean, used):
        trainer.step(POINTS)
    assert used.update.grad_norm == clean.update.grad_norm


@pytest.mark.parametrize(
    ("x0", "conditions", "message"),
    [
        (POINTS, {"goal": POINTS.to("meta")}, "goal is on meta"),
        (POINTS, {"code": [POINTS.clone().requires_grad_()]}, "code requires a gradient"),
        (POINTS.double(), {}, "x0 must be a float32 tensor, not torch.float64"),
        (POINTS.numpy(), {}, "x0 must be a float32 tensor, not ndarray"),
        (POINTS[:0], {}, r"x0 .* shape \(0, 3\)"),
        (POINTS, {"tokens": UserDict(ids=POINTS)}, "tokens holds a UserDict"),
    ],
)
def test_a_bad_batch_is_named(x0, conditions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Trainer(MLP(), IMM(), accumulate=2).step(x0, **conditions)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [(lambda f: f[:, :1], r"output has shape \(16, 1\), but its input has \(16, 3\)"), (lambda f: (f,), "not tuple")],
)
def test_a_bad_output_is_named_in_training_and_in_sampling(corrupt, message):
    network = MLP()
    network.register_forward_hook(lambda module, inputs, output: corrupt(output))
    trainer = Trainer(network, IMM())
    for method in (trainer.step, trainer.sample):
        with pytest.raises((TypeError, ValueError), match=message):
            method(POINTS)
    assert trainer.steps == 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n: Trainer(n, IMM), "an instance"),
        (lambda n: Trainer(n.forward, IMM()), "nn.Module"),
        (lambda n: Trainer(n.half(), IMM()), "layers.0.weight must be float32"),
        (lambda n: Trainer(n.requires_grad_(False), IMM()), "no parameter"),
        (lambda n: Trainer(MLP(nn.LazyLinear(16)), IMM()), "no shape yet"),
        (lambda n: Trainer(n, IMM(), precision="half"), "precision"),
        (lambda n: Trainer(n, IMM(), learning_rate=1), "unexpected keyword argument 'learning_rate'"),
        (lambda n: Trainer(n, IMM(), optimizer="sgd"), "optimizer"),
        (lambda n: Trainer(n, IMM(), optimizer=torch.optim.SGD), "optimizer must be"),
        (lambda n: Trainer(n, IMM(), betas=(0.9, 1)), "betas"),
        (lambda n: Trainer(n, IMM(), lr_schedule="cosine"), "decay_steps"),
        (lambda n: Trainer(n, IMM(), decay_steps=9), "lr_schedule"),
        (lambda n: Trainer(n, IMM(), cuda_graphs=True), "needs a GPU"),
        (lambda n: Trainer(n, IMM(), optimizer=torch.optim.SGD(n.parameters()), lr=1), "`lr` would have no effect"),
        (lambda n: Trainer(n, IMM(), optimizer=torch.optim.SGD(MLP().parameters())), "not the network's"),
        (lambda n: Trainer(n, IMM(), optimizer=torch.optim.SGD(n.layers[0].parameters())), "no optimizer has"),
        (lambda n: Trainer(n, IMM(), optimizer=[torch.optim.SGD(n.parameters())] * 2), "twice"),
        (lambda n: Trainer(MinGapTimeEmbedding(4), IMM(second_time="identity")), "second_time identity.* stride"),
        (lambda n: Trainer(n, GMMN(particles=8)).step(POINTS, labels=POINTS), "no conditions"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(MLP())


@pytest.mark.parametrize("change", [lambda n: n.double().float(), lambda n: n.requires_grad_()])
def test_a_network_that_would_silently_stop_learning_is_rejected(change):
    trainer = Trainer(make_stateful_network(), IMM())
    change(trainer.network)
    with pytest.raises(RuntimeError, match="new Trainer"):
        trainer.step(POINTS)


def test_16_bit_reductions_are_off_and_torchs_newer_flags_survive():
    def reductions():
        return matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction

    matmul = torch.backends.cuda.matmul
    with set_matmul_precision("fp32"):  # Puts everything back after the test.
        matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = True
        matmul.fp32_precision = "tf32"
        with set_matmul_precision("fp16"):
            assert reductions() == (False, False) and not matmul.allow_tf32
        assert reductions() == (True, True) and matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("level", ["highest", "high", "medium"])
def test_a_programs_own_matmul_precision_is_overridden_and_restored(level):
    with set_matmul_precision("fp32"):  # Puts everything back after the test.
        torch.set_float32_matmul_precision(level)
        with set_matmul_precision("fp32"):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == level


def test_a_cuda_graphs_inputs_keep_their_addresses_and_their_form():
    held, later = copy_inputs((), (POINTS, make_policy_conditions())), (POINTS + 1, make_policy_conditions())
    address = held[1]["observation"]["cameras"][1].data_ptr()
    assert copy_inputs(held, later)[1]["observation"]["cameras"][1].data_ptr() == address
    assert_close(held, later, rtol=0, atol=0)
    for wrong in ((POINTS, {}), (POINTS, make_policy_conditions(1)), (POINTS.long(), make_policy_conditions())):
        with pytest.raises(ValueError, match="CUDA graph needs"):
            copy_inputs(held, wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_stock_dropout_has_one_mask_in_a_cuda_graph(compile):
    trainer = Trainer(make_stateful_network().cuda(), EqualTimes(), cuda_graphs=True, compile=compile)
    assert_shares_masks(trainer, POINTS.cuda())


def test_the_benchmarks_hand_written_loop_does_the_trainers_work():
    steps = build_steps()
    for number in range(1, 4):
        torch.manual_seed(derive_step_seed(0, number))
        assert_close(steps["hand-written"](), steps["Trainer"](), rtol=1e-3, atol=0)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (Path(__file__).parents[2] / "docs" / "trainer.md").read_text(encoding="utf-8"), {}
    first, padding, meanflow, guidance, optimizers = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(first, names)
    assert names["trainer"].steps == 10 and names["actions"].shape == (5, 8, 2)
    exec(padding, names)
    assert names["loss"].isfinite() and names["trainer"].steps == 11
    exec(meanflow, names)
    assert names["images"].shape == (4, 3, 16, 16) and names["images"].isfinite().all()
    exec(guidance, names)
    assert (names["actions"].mean() - 400).abs() < 100
    exec(optimizers, names)
    assert names["trainer"].step(names["x0"], observation=names["observation"]).isfinite()
