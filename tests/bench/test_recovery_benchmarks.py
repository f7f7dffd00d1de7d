"""Runs `bench.crash_recovery` and `bench.soak` at a small size."""

import asyncio
import sys

import pytest

from bench import crash_recovery, soak
from cueline.actors.tools import admission


@pytest.mark.parametrize(
    ("stage", "delay_seconds"), [("", 0.003), ("started", 0), ("started", 0.025), ("closed", 0)]
)
def test_resume_after_kill_has_no_duplicate_booking_or_lost_record(stage, delay_seconds):
    assert crash_recovery.kill_and_resume(delay_seconds, after_stage=stage).violations == []


def test_benchmark_detects_disabled_duplicate_check(monkeypatch):
    monkeypatch.setattr(admission, "find_suspects", lambda *_: [])
    assert "a double booking" in crash_recovery.kill_and_resume(0, after_stage="closed").violations


@pytest.mark.skipif(sys.platform != "linux", reason="resource usage is read from /proc")
def test_sessions_with_random_hang_ups_leak_no_resources(tmp_path):
    async def run_batch():
        initial_usage = soak.measure_resource_usage()
        soak_test = soak.SoakTest(tmp_path, seed=1, max_session_seconds=0.5)
        final_usage = await soak_test.run_batch(20)
        assert soak.find_leaked_resources(initial_usage, final_usage) == []
        assert soak_test.event_counts["closed by hang-up"] == 20

    asyncio.run(run_batch())
