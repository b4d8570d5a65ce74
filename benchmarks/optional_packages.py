"""The packages that `make gpu-check` can do without, and a pytest plugin that skips the files which import them."""

import importlib.util

import pytest

OPTIONAL = {"diffusers": "patch on diffusers' models", "geomloss": "the baseline of the MMD"}


def list_missing_packages() -> list[str]:
    return [name for name in OPTIONAL if importlib.util.find_spec(name) is None]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    error = report.call.excinfo.value if report.failed else None
    cause = getattr(error, "__cause__", None)  # pytest wraps a test file's ImportError
    if isinstance(cause, ModuleNotFoundError) and cause.name in list_missing_packages():
        report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"Skipped: needs {cause.name}")
    return report
