"""Every case builds and passes its check at a toy size, and a wrong implementation does not."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_map

from benchmarks import meters, records, runner, steps, tables, workloads
from benchmarks.cases import CASES
from diffperf import train
from diffperf.ops import OPS

CPU = torch.device("cpu")
BY_ID = {case.id: case for case in CASES}


def toy(case):
    """Cases that differ in their size alone are the same at the toy size."""
    return (case.op, case.name.split("-")[0], *case.name.split("-")[2:]) if case.op else case.id


def parameter(case):
    return pytest.param(case, id=case.id, marks=[pytest.mark.slow] * (case.family == "patch" or case.gpu_only))


DISTINCT = {toy(case): case for case in sorted(CASES, key=lambda case: not case.gpu_only)}.values()


@pytest.fixture(autouse=True)
def uncompiled():
    torch.manual_seed(0)
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("case", [parameter(case) for case in DISTINCT])
def test_a_case_passes_its_check(case):
    comparison = case.build(CPU, True)
    errors = runner.check_results(comparison)["errors"]
    assert errors.keys() == comparison.calls.keys() > {runner.OURS} and all(errors.values())


@pytest.mark.parametrize("factor", [1.2, float("nan")])
@pytest.mark.parametrize("implementation", [runner.OURS, "eager"])
@pytest.mark.parametrize(
    "name", ["losses-td_loss-512x3072", "steps-edm-7m", "steps-sampling", "muon-unet-7m", "trainer-mlp", "loading-png"]
)
def test_a_wrong_implementation_fails(name, implementation, factor):
    comparison = BY_ID[name].build(CPU, True)
    wrong = {implementation: lambda: tree_map(lambda result: factor * result, comparison.calls[implementation]())}
    with pytest.raises(runner.WrongResultError):
        runner.check_results(replace(comparison, calls=comparison.calls | wrong))


def test_a_wrong_gradient_fails():
    workload = workloads.edm_loss()

    def plain(f, *rest):
        return workload.plain(2 * f - f.detach(), *rest)

    with pytest.raises(runner.WrongResultError, match="eager"):
        runner.check_results(workloads.build_comparison(replace(workload, plain=plain)))


def test_an_inaccurate_float32_baseline_is_still_checked():
    workload = workloads.mmd_of_sets(near=True)
    halved = {"halved": lambda *inputs: workload.plain(*inputs) / 2}
    with pytest.raises(runner.WrongResultError, match="halved"):
        runner.check_results(workloads.build_comparison(replace(workload, extra_baselines=halved)))


def test_every_op_is_in_the_sweep_and_no_two_cases_share_a_name():
    assert {op.name for op in OPS} <= {case.op for case in CASES if case.family == "sweep"}
    assert len(BY_ID) == len(CASES)


def test_the_digits_case_is_the_commands_default(tmp_path):
    train.main(["--steps=1", "--device=cpu", f"--out={tmp_path / 'run'}"])
    text = (tmp_path / "run" / "config.json").read_text(encoding="utf-8")
    stored = json.loads(text)
    found = stored["settings"] | stored["settings"]["model"] | stored["settings"]["update"] | stored["data"]
    case = BY_ID["steps-digits"].build.keywords
    shape, network = steps.NETWORKS[case["network"]]
    expected = network | {"shape": shape, "batch_size": case["batch"], "objective": case["objective"]}
    assert {name: found[name] for name in expected} == json.loads(json.dumps(expected))
    assert case["muon"] == (found["optimizer"] == "muon")


def test_timing_is_interleaved_and_the_speedup_is_over_the_best_baseline():
    order = []
    costs = {runner.OURS: 2.0, "eager": 9.0, "compiled": 3.0}
    timers = {
        implementation: lambda implementation=implementation: order.append(implementation) or costs[implementation]
        for implementation in costs
    }
    row = {"seconds": runner.time_interleaved(timers, runner.run_rounds, rounds=2, slice_seconds=0)}
    assert order == ["eager", "compiled", runner.OURS] * 2 and runner.compute_speedup(row) == 1.5


def test_the_roofline_is_the_slower_of_bytes_and_arithmetic(monkeypatch):
    monkeypatch.setattr(meters, "measure_copy_bandwidth", lambda device: 1.0)
    conv = workloads.build_comparison(workloads.conv3x3((1, 2, 3, 8)))
    assert conv.flops == 3 * 2 * 2 * 3 * 36 * 4 and conv.moved == 4 * (3 * 128 + 2 * 192 + 2 * 54 + 2 * 3)
    for rate, expected in ((1.0, conv.flops), (100.0, conv.moved)):
        monkeypatch.setattr(meters, "measure_matmul_throughput", lambda device, dtype, rate=rate: rate)
        assert runner.compute_roofline(conv, CPU) == {"floor_seconds": expected}


def test_the_sweep_names_each_ops_worst_ratio_and_every_loss():
    first, second, third = [case for case in CASES if case.family == "sweep" and case.op == "conv3x3"][:3]
    rows = {c.id: {"seconds": {runner.OURS: 1, "eager": s}} for c, s in ((first, 0.9), (second, 0.5), (third, 0.96))}
    text = tables.format_summary({name: row | {"machine": "here"} for name, row in rows.items()})
    assert f"| {second.title} | **0.50×** | 2 of 3 |" in text
    assert f"{first.title} (0.90×)" in text and "0.96" not in text


@pytest.mark.slow
def test_a_run_replaces_its_own_rows_and_prints_its_table(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # With it, pytest-benchmark times nothing.
    records.update_record("rehearsal", tmp_path, {"other": {"kept": True}, "steps-edm-7m": {}})
    words = ["benchmarks/", "--benchmark-only", "--rehearse", "--isa=avx2", f"--record={tmp_path}", "-k", "edm-7m"]
    printed = subprocess.check_output([sys.executable, "-m", "pytest", *words], cwd=records.ROOT, text=True)
    rows = records.read_record("rehearsal", tmp_path)
    row = rows.pop("steps-edm-7m")
    assert rows == {"other": {"kept": True}} and tables.format_speedup(runner.compute_speedup(row)) in printed
    assert "AVX2" in row["machine"] and row["backend"] == "cpu avx2"
    assert 0 < row["saved_bytes"][runner.OURS] < row["peak_bytes"][runner.OURS]
