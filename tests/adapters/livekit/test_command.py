"""`cueline livekit` as a process, dispatched to rooms by the server."""

import asyncio
import os
import runpy
import signal
import sys
import uuid
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from cueline.cli import main
from cueline.simulator.fakes import wait_until
from tests.adapters.livekit.participants import api, measure_tone_ms
from tests.support.booking_call import set_up_booking_call
from tests.support.paths import REPOSITORY_ROOT
from tests.support.real_time import use_real_time

pytestmark = pytest.mark.timeout(300)

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples"
VENDOR_KEYS = dict.fromkeys(("DEEPGRAM_API_KEY", "OPENAI_API_KEY", "CARTESIA_API_KEY"), "unused")
ECHO_AGENT_SOURCE = """
import asyncio, math, struct
from cueline import Agent, Speech
from cueline.providers.energy import EnergyVAD
from cueline.simulator.fakes import FakeLLM, FakeSTT

class SilentSTT:
    def open(self):
        return FakeSTT()

class EchoLLM(FakeLLM):
    def get_response(self, request):
        return f"You wrote {request.messages[-1].content}"

class ToneTTS:
    async def synthesize(self, text):
        samples = (int(8000 * math.sin(index * math.tau * 500 / 8000)) for index in range(2400))
        yield Speech(struct.pack("<2400h", *samples), 8000)

stt = SilentSTT()
llm = EchoLLM(latency_ms=0)
tts = ToneTTS()
vad = EnergyVAD()

def agent(ctx, room):
    if ctx.job.metadata == "broken":
        raise LookupError("no such customer")
    return Agent(greeting=f"{ctx.job.metadata} in {room.name}")
"""


class WorkerProcess:
    def __init__(self, process, agent_name, log_path):
        self.process = process
        self._agent_name = agent_name
        self._log_path = log_path

    def read_log(self):
        return self._log_path.read_text()

    async def add_caller(self, room, metadata=""):
        """Join `room` with a token that dispatches this worker's agent to it."""
        dispatch = api.RoomAgentDispatch(agent_name=self._agent_name, metadata=metadata)
        return await room.add_participant(dispatch=dispatch)

    async def wait_for_exit(self):
        return await asyncio.wait_for(self.process.wait(), 90)


@asynccontextmanager
async def start_worker(server, log_directory, *arguments, env=os.environ, ready_text="Registered"):
    """Run `cueline livekit`, and yield a `WorkerProcess` once its log contains `ready_text`."""
    agent_name = f"cueline-test-{uuid.uuid4().hex[:8]}"
    log_path = log_directory / "worker.log"
    options = ["--name", agent_name, "--health-port", "0", "--max-load", "inf"]
    with log_path.open("w") as log_file:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "cueline", "livekit", *map(str, arguments), *options),
            env={**env, **server.environment},
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        )
    try:
        await wait_until(lambda: ready_text in log_path.read_text() or process.returncode is not None, 200)
        assert process.returncode is None
        yield WorkerProcess(process, agent_name, log_path)
        assert server.api_secret not in log_path.read_text()
    finally:
        print(log_path.read_text())
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            await process.wait()


@pytest.fixture
def echo_agent_path(tmp_path):
    (tmp_path / "echo.py").write_text(ECHO_AGENT_SOURCE)
    return tmp_path / "echo.py"


@pytest.mark.models
@pytest.mark.alone
@pytest.mark.timeout(600)
def test_booking_call_over_livekit(server, tmp_path):
    async def run_caller(booking, clips):
        async with start_worker(server, tmp_path, *booking.arguments, env=booking.environment) as worker:
            async with server.create_room() as room:
                caller = await worker.add_caller(room)
                for clip in clips:
                    await caller.send(clip)
                await wait_until(lambda: "Yes, parking is free." in caller.get_final_captions(), 30)
                await asyncio.sleep(0.5)
            worker.process.terminate()
            assert await worker.wait_for_exit() == 0
            return caller

    with set_up_booking_call(tmp_path) as booking:
        caller = asyncio.run(run_caller(booking, booking.generate_caller_clips()))
        print(caller.get_final_captions())
        booking.assert_completed(caller.heard())
    assert not any("Christmas" in text for text in caller.get_final_captions())


@use_real_time
async def test_jobs_are_rejected_above_max_calls_and_while_draining(server, tmp_path, echo_agent_path):
    async with (
        start_worker(server, tmp_path, echo_agent_path, "--max-calls", "2") as worker,
        server.create_room() as first_room,
        server.create_room() as second_room,
        server.create_room() as third_room,
        server.create_room() as late_room,
    ):
        first_caller = await worker.add_caller(first_room, "Ada")
        await wait_until(lambda: first_caller.get_final_captions() == [f"Ada in {first_room.name}"], 30)
        second_caller = await worker.add_caller(second_room, "Bob")
        await wait_until(lambda: second_caller.get_final_captions() == [f"Bob in {second_room.name}"], 30)
        await wait_until(
            lambda: measure_tone_ms(first_caller.heard(), 500) and measure_tone_ms(second_caller.heard(), 500)
        )
        over_limit_caller = await worker.add_caller(third_room)
        await asyncio.sleep(1)
        assert not over_limit_caller.room.remote_participants

        await second_caller.hang_up()
        worker.process.terminate()
        await wait_until(lambda: "Taking no more calls" in worker.read_log())
        late_caller = await worker.add_caller(late_room)
        await first_caller.send_text("this.")
        await wait_until(lambda: first_caller.get_final_captions()[1:] == ["You wrote this."])
        assert not late_caller.room.remote_participants
        await first_caller.hang_up()
        assert await worker.wait_for_exit() == 0


@use_real_time
async def test_factory_exception_ends_only_its_job_and_drain_times_out(server, tmp_path, echo_agent_path):
    async with (
        start_worker(server, tmp_path, echo_agent_path, "--drain", "1") as worker,
        server.create_room() as failing_room,
        server.create_room() as room,
    ):
        failing_caller = await worker.add_caller(failing_room, "broken")
        await wait_until(lambda: "LookupError: no such customer" in worker.read_log(), 30)
        await wait_until(lambda: not failing_caller.room.remote_participants)
        caller = await worker.add_caller(room)
        await wait_until(caller.get_final_captions, 30)
        worker.process.terminate()
        await wait_until(lambda: not caller.room.remote_participants)
        assert await worker.wait_for_exit() == 0


@pytest.mark.models
def test_ported_example_runs_in_a_process_with_a_background_track(server, tmp_path):
    async def run_caller(arguments):
        async with (
            start_worker(server, tmp_path, *arguments, env={**os.environ, **VENDOR_KEYS}) as worker,
            server.create_room() as room,
        ):
            assert "Each call gets a process" in worker.read_log()
            caller = await worker.add_caller(room)
            await wait_until(lambda: "Good evening, how can I help?" in caller.get_final_captions(), 120)
            assert "ERROR" not in worker.read_log()
            assert any(caller.heard())
            assert any(caller.pcm_by_track_name["background_audio"])
            await caller.hang_up()
            worker.process.terminate()
            assert await worker.wait_for_exit() == 0

    with set_up_booking_call(tmp_path) as booking:  # its options replace the hosted providers
        options = [*booking.arguments[1:], "--voice", "en_US-john-medium"]
        asyncio.run(run_caller([EXAMPLE_DIRECTORY / "port_livekit_after.py", *options]))


@use_real_time
async def test_rejected_credentials_log_the_http_status_and_no_secret(server, tmp_path, echo_agent_path):
    misconfigured_server = replace(server, api_secret="a wrong secret, long enough to sign with")
    async with start_worker(
        misconfigured_server, tmp_path, echo_agent_path, ready_text="(HTTP 401)"
    ) as worker:
        worker.process.terminate()
        assert await worker.wait_for_exit() == 0
        assert "eyJ" not in worker.read_log(), "a signed token"
        assert misconfigured_server.api_key not in worker.read_log()


def test_unported_example_loads():
    module_globals = runpy.run_path(str(EXAMPLE_DIRECTORY / "port_livekit_before.py"))
    assert asyncio.run(module_globals["reserve"]("Ada", "6 pm")) == "Reserved for Ada at 6 pm."


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"LIVEKIT_API_KEY": "key"}, "set LIVEKIT_URL, LIVEKIT_API_SECRET to reach your LiveKit server"),
        (
            {"LIVEKIT_URL": "127.0.0.1", "LIVEKIT_API_KEY": "key", "LIVEKIT_API_SECRET": "secret"},
            "LIVEKIT_URL must begin with wss:// or ws://",
        ),
    ],
)
def test_invalid_environment_variable_is_a_one_line_error(monkeypatch, capsys, variables, expected_message):
    monkeypatch.setattr(os, "environ", variables)
    assert main(["livekit"]) == 2
    assert capsys.readouterr().err == f"cueline: {expected_message}\n"


FAULTY_AGENT_SOURCE = """
from cueline import ToolCall, ToolContext

llm = FakeLLM(ToolCall("write"), latency_ms=0)

async def write(ctx: ToolContext) -> None:
    print("write began in", ctx.session.call_id, flush=True)
    await asyncio.sleep(2.5)
    print("write ended", flush=True)

async def agent(ctx):
    async def raise_on_shutdown():
        print("callback", flush=True)
        raise ConnectionError

    ctx.add_shutdown_callback(raise_on_shutdown)
    if ctx.job.metadata == "stuck":
        print("stuck", flush=True)
        await asyncio.Future()
    return Agent(greeting="Hi.", tools=[write])
"""


@use_real_time
async def test_hang_up_cancels_a_blocked_factory_and_shutdown_waits_for_a_write(server, tmp_path):
    (tmp_path / "faulty_agent.py").write_text(ECHO_AGENT_SOURCE + FAULTY_AGENT_SOURCE)
    async with (
        start_worker(server, tmp_path, tmp_path / "faulty_agent.py", "--processes", "--drain", "1") as worker,
        server.create_room() as first_room,
        server.create_room() as second_room,
    ):
        first_caller = await worker.add_caller(first_room, "stuck")
        await wait_until(lambda: "stuck" in worker.read_log(), 30)
        await first_caller.hang_up()
        await wait_until(lambda: "callback" in worker.read_log(), 30)
        caller = await worker.add_caller(second_room)
        await wait_until(caller.get_final_captions, 30)
        await caller.send_text("Go.")
        await wait_until(lambda: "write began" in worker.read_log(), 30)
        assert f"write began in {caller.room.local_participant.sid}" in worker.read_log()
        os.killpg(worker.process.pid, signal.SIGTERM)
        assert await worker.wait_for_exit() == 0
        assert "write ended\ncallback" in worker.read_log()
