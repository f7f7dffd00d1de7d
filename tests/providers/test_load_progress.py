"""Progress output for slow start-up steps."""

import asyncio

import pytest

from cueline.providers import load_progress
from cueline.providers.load_progress import report_progress, report_warning, set_fraction_done
from cueline.simulator.fakes import wait_until


@pytest.fixture
def output_lines(monkeypatch):
    lines = []
    monkeypatch.setattr(load_progress, "_write_line", lines.append)
    monkeypatch.setattr(load_progress, "_is_output_forced", True)
    monkeypatch.setattr(load_progress, "_FIRST_REPORT_DELAY_S", 0)
    monkeypatch.setattr(load_progress, "_REPORT_INTERVAL_S", 0.01)
    return lines


def wait_for_line(lines, prefix):
    asyncio.run(wait_until(lambda: any(line.startswith(prefix) for line in lines)))


def test_slow_step_reports_its_fraction_and_completion(output_lines):
    with report_progress("Converting"):
        wait_for_line(output_lines, "Converting: running")
        set_fraction_done(0.25)
        wait_for_line(output_lines, "Converting: 25%")
    assert output_lines[-1].startswith("Converting: done")


def test_fast_step_reports_nothing(output_lines, monkeypatch):
    monkeypatch.setattr(load_progress, "_FIRST_REPORT_DELAY_S", 60)
    with report_progress("Loading"):
        set_fraction_done(1)
    assert output_lines == []


def test_failed_step_is_not_reported_as_done(output_lines):
    def load_model():
        with report_progress("Loading"):
            wait_for_line(output_lines, "Loading: running")
            raise MemoryError

    with pytest.raises(MemoryError):
        load_model()
    assert not any("done" in line for line in output_lines)


def test_application_without_a_terminal_gets_only_a_log_record(output_lines, monkeypatch, capsys, log):
    monkeypatch.setattr(load_progress, "_is_output_forced", False)
    with report_progress("Loading"):
        report_warning("too slow")
    assert output_lines == []
    assert ["too slow" in line for line in log] == [True]
