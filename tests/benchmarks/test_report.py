"""The docs say what the committed results say."""

import pytest

from benchmarks import records, report
from benchmarks.cases import CASES


@pytest.mark.parametrize("path", report.list_pages(), ids=lambda path: path.name)
def test_the_generated_tables_match_the_results(path):
    page = path.read_text(encoding="utf-8")
    assert len(report.MARKED.findall(page)) == page.count("<!-- generated:"), "a section has no end"
    assert report.fill_sections(page) == page, "run `make report`"


def test_every_section_is_on_a_page():
    shown = {
        name for path in report.list_pages() for _, name, _ in report.MARKED.findall(path.read_text(encoding="utf-8"))
    }
    assert shown == set(report.SECTIONS)


def test_every_stored_or_quoted_row_has_a_case_and_every_headline_a_row():
    stored = {
        key for name in ("cpu", "cpu-avx2", "gpu") for key, row in records.read_record(name).items() if "errors" in row
    }
    assert stored | {*report.GOALS, *report.ACCURACY} <= {case.id for case in CASES}
    assert {case.id for case in CASES if case.headline} <= records.read_record("cpu").keys()


def test_the_gpu_record_shows_what_was_measured_and_judges_the_goals(monkeypatch):
    origin = {"machine": "a GPU", "commit": "abc"}
    record = {"stage build": {"outcome": "passed"} | origin}
    for name, baseline_seconds in (("steps-imm-56m", 0.08), ("steps-imm-dit-b2", 0.055)):
        record[name] = {"seconds": {"diffperf": 0.05, "compiled": baseline_seconds}, "floor_seconds": 0.03} | origin
    monkeypatch.setattr(report, "read_record", lambda name: record)
    text = report.format_gpu_record()
    assert "| 1.50× | 1.60×, met |" in text and "| 1.25× | 1.10×, missed |" in text and "| 60% |" in text
    assert "### Ops" not in text
