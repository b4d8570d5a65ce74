"""The compensated ops that replace the EDM and `td_residual` kernels under torch.compile on a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from diffperf.backends import registry
from tests.ops import cases
from tests.ops.backends import Backend
from tests.ops.cases import assert_matches_float64
from tests.ops.test_edm_and_td import assert_each_sample_accurate, make_converged_edm_case, make_converged_td_case

AUTO = Backend("auto", "auto", "cuda" if torch.cuda.is_available() else "cpu")
fusible = cases.parametrize_ops(cases.edm_input, cases.edm_output, cases.edm_loss, cases.td_residual)


@pytest.fixture(autouse=True)
def enable_fusion_on_cpu(monkeypatch):
    monkeypatch.setattr(registry, "_FUSED_ON", ("cpu", "cuda"))


@pytest.fixture
def fake_compiling(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)


@fusible
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_no_kernel_runs_and_float64_is_for_coefficients_only(fake_compiling, make, dtype):
    class DispatchChecker(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            assert op.namespace != "diffperf"
            assert not (isinstance(result, torch.Tensor) and result.dtype == torch.float64 and result.numel() > 3)
            return result

    case = make().map_data(lambda data: data.to(dtype))
    with DispatchChecker():
        outputs, _ = cases.run_case(case, AUTO)
    assert_matches_float64(case, AUTO)
    assert [out.dtype for out in outputs] == [out.dtype for out in case.call(Backend("reference", "reference"))]


@fusible
def test_scalar_coefficients_and_float64_data(fake_compiling, make):
    case = make()
    assert_matches_float64(case.with_options(**dict.fromkeys(case.others, 0.7)), AUTO)
    assert_matches_float64(case.map_data(torch.Tensor.double), AUTO, tolerances=(1e-14, 1e-14))


@pytest.mark.parametrize("make", [make_converged_edm_case, make_converged_td_case])
def test_accurate_under_cancellation(fake_compiling, make):
    assert_each_sample_accurate(make(), AUTO)


@pytest.mark.traced
def test_inductor_keeps_the_accuracy_when_it_fuses_products():
    edm, td = make_converged_edm_case(), make_converged_td_case()
    options = {"cpp.enable_floating_point_contract_flag": "fast"}
    for case in (edm, td):
        assert_each_sample_accurate(
            cases.replace(case, op=torch.compile(case.op, fullgraph=True, options=options)), AUTO
        )


@pytest.mark.traced
@pytest.mark.parametrize(("name", "has_kernel"), [("auto", False), ("cpu", True)])
def test_only_auto_uses_compensated_ops(name, has_kernel):
    graphs, case = [], cases.edm_output()
    op = torch.compile(case.op, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    with torch.no_grad():
        cases.replace(case, op=op).call(Backend(name, name))
    assert ["ops.diffperf" in code for code in graphs] == [has_kernel]
