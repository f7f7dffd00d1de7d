"""`LocalLLM` with a real child process that is slow, hung or dead. The child runs a stub, not a model."""

import asyncio
import json
import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from cueline import ChatMessage, Request, Settings
from cueline.providers import llama, load_progress
from cueline.providers.failover.llm import FallbackLLM
from cueline.providers.llama import LocalLLM, child
from cueline.simulator import run_virtual

REQUEST = Request((ChatMessage("user", "Hi"),))


@pytest.fixture
def create_llm(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("stub_xllamacpp.py"), tmp_path / "xllamacpp.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    llm = LocalLLM(tmp_path / "model.gguf")

    def configure_llm(**stub_config):
        (tmp_path / "model.gguf").write_text(json.dumps(stub_config))
        return llm

    yield configure_llm
    asyncio.run(llm._get_server()).process.stop()


async def get_child_pid(llm):
    return int("".join([text async for text in llm.generate(REQUEST)]).split()[0])


def test_dead_child_is_restarted_once_for_concurrent_requests(create_llm, log):
    async def run_requests():
        llm = create_llm()
        old_pid = await get_child_pid(llm)
        os.kill(old_pid, signal.SIGKILL)
        await asyncio.to_thread(os.waitid, os.P_PID, old_pid, os.WEXITED | os.WNOWAIT)
        new_pids = await asyncio.gather(*map(get_child_pid, (llm, llm, LocalLLM(llm.model))))
        assert len(set(new_pids)) == 1
        assert old_pid not in new_pids
        assert not psutil.pid_exists(old_pid)

    asyncio.run(run_requests())
    assert sum("exited with status -9" in record for record in log) == 1


def test_reply_continues_after_the_child_dies_in_mid_stream(create_llm):
    async def run_requests():
        pids = []
        async for text in FallbackLLM([create_llm(token_count=4, token_s=0.3)], Settings()).generate(REQUEST):
            if text.strip() and not pids:
                os.kill(int(text), signal.SIGKILL)
            pids += text.split()
        return pids

    assert len(set(asyncio.run(run_requests()))) == 2


def test_hung_child_is_killed_and_the_request_is_retried(create_llm, monkeypatch, log):
    async def run_requests():
        llm = FallbackLLM([create_llm()], Settings())
        old_pid = await get_child_pid(llm)
        monkeypatch.setattr(child, "_STALL_CHECK_INTERVAL_S", 0.5)
        os.kill(old_pid, signal.SIGSTOP)
        assert await get_child_pid(llm) != old_pid

    asyncio.run(run_requests())
    assert any("used no CPU time" in record for record in log)


def test_busy_child_does_not_time_out(create_llm, monkeypatch, log):
    monkeypatch.setattr(child, "_STALL_CHECK_INTERVAL_S", 0.5)
    llm = FallbackLLM([create_llm(prompt_s=2)], Settings(first_token_ms=10, next_token_ms=10))
    assert psutil.pid_exists(asyncio.run(get_child_pid(llm)))
    assert log == []


def test_no_session_timeout_applies_to_a_local_llm():
    class SlowLLM(LocalLLM):
        async def generate(self, request):
            for text in ("", " ", "", "42", " "):
                await asyncio.sleep(600)
                yield text

    assert run_virtual(get_child_pid(FallbackLLM([SlowLLM()], Settings(attempts=1)))) == 42


@pytest.mark.parametrize(("min_rate", "expected_warning_count"), [(50, 1), (0.1, 0)])
def test_priming_measures_the_token_rate_and_warns_once(
    create_llm, monkeypatch, capsys, min_rate, expected_warning_count
):
    monkeypatch.setattr(load_progress, "_is_output_forced", True)
    monkeypatch.setattr(load_progress, "_FIRST_REPORT_DELAY_S", 0)
    monkeypatch.setattr(llama, "_MIN_TOKENS_PER_SECOND", min_rate)
    llm = create_llm(token_count=7, token_s=0.1)
    for instructions in ("Be brief.", "Be kind."):
        asyncio.run(llm.prime(Request((ChatMessage("system", instructions),))))
    stderr = capsys.readouterr().err
    rates = re.findall(r"generates ([\d.]+) tokens/s.*--llm openai:MODEL", stderr)
    assert len(rates) == expected_warning_count
    assert all(1 < float(rate) < 20 for rate in rates)
    assert f"Loading {llm.model}: done" in stderr
    assert stderr.count(f"Priming {llm.model}: done") == 1
