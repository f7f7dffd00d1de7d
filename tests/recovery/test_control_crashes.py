"""Hang-ups, transfers, handoffs, idle timeouts and input requests survive a crash at any step, and replay."""

import itertools

import pytest

from cueline.actors.tools import end_call, idle_timer
from cueline.actors.tools.agent_stack import AgentStack
from cueline.events import AgentChanged, Closed, Resumed
from cueline.simulator import run_virtual
from cueline.trace import read_trace
from cueline.trace.replay import replay
from tests.support.clinic import MemoryJournal, get_history_tool_outputs, read_events
from tests.support.control_flows import PIN, TRANSFER_TARGET, Backend, PhoneTransport, run_flow

HANG_UP = {"end_attempts": [None], "close_reason": "application", "spoken_once": ["Farewell"]}
TRANSFER = {"end_attempts": [TRANSFER_TARGET], "close_reason": "transferred", "spoken_once": ["Connecting"]}
HANDOFF = {"handoffs": ["billing"], "spoken_once": ["Billing"]}
EXPECTED_RESULTS = {
    "end_call": HANG_UP,
    "application_hang_up": HANG_UP,
    "transfer": TRANSFER,
    "uninterruptible_transfer": TRANSFER,
    "hand_off": HANDOFF,
    "application_handoff": HANDOFF,
    "idle": {"end_attempts": [None], "close_reason": "idle", "spoken_once": ["still", "Goodbye"]},
    "dtmf": {"payments": [PIN], "spoken_once": ["PIN"], "tool_output": "Paid."},
    "dtmf_timeout": {"spoken_once": ["PIN"], "tool_output": "Failed: No PIN."},
    "sub_agent": {"payments": ["Ada"], "spoken_once": ["Name"], "tool_output": "Paid."},
}


class StepCrasher:
    """Raises once, before or after the ToolExecutor's step number `crash_index`."""

    def __init__(self, crash_index, *, is_after_step):
        self._crash_index = crash_index
        self._is_after_step = is_after_step
        self._step_indexes = itertools.count()
        self.crashed_step = None

    def instrument(self, actor):
        if type(actor).__name__ == "ToolExecutor":
            for step_name in ("receive", "advance", "send"):
                setattr(actor, step_name, self._wrap_step(step_name, getattr(actor, step_name)))

    def _wrap_step(self, step_name, step):
        def run_step(*messages):
            should_crash = next(self._step_indexes) == self._crash_index
            if self._is_after_step or not should_crash:
                step(*messages)
            if should_crash:
                self.crashed_step = (self._crash_index, step_name, *messages)
                raise RuntimeError("injected crash")

        return run_step


async def check_flow(flow_name, **options):
    """Run the flow, assert its expected result, and return the session."""
    expected = EXPECTED_RESULTS[flow_name]
    backend = Backend()
    transport = PhoneTransport()
    session = await run_flow(flow_name, backend, transport, journal=MemoryJournal(), **options)
    expected_handoffs = expected.get("handoffs", [])
    assert transport.end_attempts == expected.get("end_attempts", [])
    assert await read_events(session, Closed) == [Closed(expected.get("close_reason", "application"))]
    assert [event.name for event in await read_events(session, AgentChanged)] == expected_handoffs
    assert backend.on_enter_count == len(expected_handoffs)
    assert (session.agent is backend.billing) == bool(expected_handoffs)
    assert backend.payments == expected.get("payments", [])
    for word in expected["spoken_once"]:
        assert transport.played_text.count(word) == 1, transport.played_text
    if "tool_output" in expected:
        assert expected["tool_output"] in get_history_tool_outputs(session)
    return session


@pytest.mark.parametrize("is_after_step", [False, True])
@pytest.mark.parametrize("flow_name", EXPECTED_RESULTS)
def test_flow_takes_effect_once_after_a_crash_at_any_executor_step(flow_name, is_after_step):
    for crash_index in itertools.count():
        crasher = StepCrasher(crash_index, is_after_step=is_after_step)
        try:
            run_virtual(check_flow(flow_name, instrument=crasher.instrument))
        except AssertionError as error:
            error.add_note(f"crashed step: {crasher.crashed_step!r:.300}")
            raise
        if crasher.crashed_step is None:
            break
    assert crash_index > 10


@pytest.mark.parametrize("flow_name", EXPECTED_RESULTS)
def test_flow_with_a_crash_replays_without_difference(flow_name, tmp_path):
    async def run_with_crash():
        crasher = StepCrasher(12, is_after_step=True)
        session = await check_flow(flow_name, instrument=crasher.instrument, trace=tmp_path)
        assert await read_events(session, Resumed) == [Resumed("crash")]
        return session.trace_path

    assert replay(run_virtual(run_with_crash())).difference is None


def disable_end_call(monkeypatch):
    monkeypatch.setattr(end_call.EndCallController, "_start_attempt", lambda *_: None)


def disable_handoff(monkeypatch):
    monkeypatch.setattr(AgentStack, "_hand_off", lambda *_, **__: None)


def disable_idle_timeout(monkeypatch):
    monkeypatch.setattr(idle_timer.IdleTimer, "handle_timeout", lambda *_: None)


@pytest.mark.parametrize(
    ("flow_name", "mutate", "missing_type"),
    [
        ("end_call", disable_end_call, "EndCallStateChanged"),
        ("transfer", disable_end_call, "CallChanged"),
        ("hand_off", disable_handoff, "AgentChanged"),
        ("idle", disable_idle_timeout, "Say"),
    ],
)
def test_replay_detects_a_changed_decision(flow_name, mutate, missing_type, tmp_path, monkeypatch):
    trace_path = run_virtual(check_flow(flow_name, trace=tmp_path)).trace_path
    assert replay(trace_path).difference is None
    mutate(monkeypatch)
    recorded_line = replay(trace_path).difference.recorded
    assert (recorded_line.source, recorded_line.message["type"]) == ("ToolExecutor", missing_type)


def test_private_digits_are_in_no_message(tmp_path):
    trace_path = run_virtual(check_flow("dtmf", trace=tmp_path)).trace_path
    messages = [line.message for line in read_trace(trace_path).lines]
    assert {"InputRequested", "InputResolved"} <= {message["type"] for message in messages}
    assert not any(f'"{PIN}' in repr(message).replace("'", '"') for message in messages)
    assert {message["key"] for message in messages if message["type"] == "KeyPressed"} == {"•"}
