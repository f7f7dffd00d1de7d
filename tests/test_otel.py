"""The spans of simulated sessions, as the OpenTelemetry SDK exports them."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from cueline import Agent, events, tool
from cueline.otel import record_spans
from cueline.simulator import run_virtual
from cueline.trace import TraceError
from tests.support.scenarios import BOOK_TOOL_CALL, OPENING_HOURS_REPLY, build_utterance
from tests.support.scripted_session import (
    BOOK_UTTERANCE,
    BOOKED_RULE,
    CRASH_ON_FIRST_AUDIO,
    GREETING_RULE,
    HELLO_UTTERANCE,
    run_scripted_session,
)

BOOKING_SCRIPT = {
    "tools": {"book": {"takes": 1500, "returns": "zebra"}},
    "model": [BOOKED_RULE, {"call": [BOOK_TOOL_CALL]}],
}


class SpanCollector(SpanProcessor):
    def __init__(self):
        self.started_count = 0
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider()
        self.provider.add_span_processor(self)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def on_start(self, span, parent_context=None):
        self.started_count += 1

    def run_session(self, *caller, content=False, **script):
        def attach_recorder(session, clock):
            record_spans(session, content=content, tracer_provider=self.provider)

        run_scripted_session(*caller, set_up=attach_recorder, **script)
        assert len(self.exporter.get_finished_spans()) == self.started_count

    def find_spans(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    @property
    def exported_json(self):
        return "".join(span.to_json() for span in self.exporter.get_finished_spans()).lower()


@pytest.fixture
def collector():
    return SpanCollector()


@pytest.mark.parametrize(
    ("content", "text_attributes"), [(False, {}), (True, {"cueline.input.text": "zebra"})]
)
def test_discarded_input_is_span_event_with_text_only_if_content_is_enabled(
    collector, content, text_attributes
):
    async def emit_events():
        watchers = []
        session = SimpleNamespace(watch=watchers.append, call_id="c1", agent=Agent())
        record_spans(session, content=content, tracer_provider=collector.provider)
        watchers[0](events.InputDiscarded("zebra", "echo"))
        watchers[0](events.Closed("hang-up"))

    run_virtual(emit_events())
    [event] = collector.find_spans("cueline.call")[0].events
    assert event.name == "cueline.input_discarded"
    assert event.attributes == {"cueline.reason": "echo", **text_attributes}


def get_duration_ms(span):
    return round((span.end_time - span.start_time) / 1e6)


def test_turn_tool_and_reply_spans_are_children_of_session_span(collector):
    with collector.provider.get_tracer("app").start_as_current_span("request") as outer_span:
        collector.started_count -= 1  # the outer_span span end_times after the session
        collector.run_session(BOOK_UTTERANCE, options={"call_id": "c1"}, **BOOKING_SCRIPT)
    [session_span], [turn], [book], [reply], [delay] = map(
        collector.find_spans,
        ("cueline.call", "cueline.turn", "execute_tool book", "cueline.reply", "cueline.delay"),
    )
    assert session_span.parent == outer_span.get_span_context()
    assert [span.parent for span in (turn, book, reply, delay)] == [session_span.context] * 3 + [
        reply.context
    ]
    assert session_span.attributes == {
        "gen_ai.conversation.id": "c1",
        "gen_ai.agent.name": "main",
        "cueline.close_reason": "hang-up",
    }
    assert book.attributes["gen_ai.operation.name"] == "execute_tool"
    assert book.attributes["cueline.tool.state"] == "done"
    assert get_duration_ms(book) == 1500
    assert get_duration_ms(delay) == reply.attributes["cueline.reply.delay_ms"] == 2670
    assert reply.attributes["cueline.reply.tools_ms"] == 1500
    assert round((book.start_time - reply.start_time) / 1e6) == 700
    assert get_duration_ms(reply) == 2670 + len("All booked.") * 60


def test_delay_part_spans_are_consecutive_and_cover_delay(collector):
    collector.run_session(BOOK_UTTERANCE, **BOOKING_SCRIPT)
    [delay] = collector.find_spans("cueline.delay")
    parts = [span for span in collector.exporter.get_finished_spans() if span.parent == delay.context]
    assert {span.name.removeprefix("cueline.delay."): get_duration_ms(span) for span in parts} == {
        "transcript": 150,
        "llm": 620,
        "tools": 1500,
        "tts": 150,
        "turn_end": 250,
    }
    start_times = [span.start_time for span in parts]
    end_times = [span.end_time for span in parts]
    assert [*start_times, delay.end_time] == [delay.start_time, *end_times]


def test_spans_name_active_agent(collector):
    agents = {"billing": {"greeting": "Billing here."}}
    collector.run_session(
        HELLO_UTTERANCE, model=[GREETING_RULE], agents=agents, app=[{"at": 4000, "hand_off": "billing"}]
    )
    [session_span], [reply], [greeting] = map(
        collector.find_spans, ("cueline.call", "cueline.reply", "cueline.say")
    )
    assert [span.attributes["gen_ai.agent.name"] for span in (reply, greeting)] == ["main", "billing"]
    assert [event.name for event in session_span.events] == ["cueline.handoff"]


@pytest.mark.parametrize("content", [False, True])
def test_transcripts_tool_data_and_error_messages_require_content_option(collector, content):
    fault = {"in": "llm", "kind": "error", "from": 6000}
    collector.run_session(
        BOOK_UTTERANCE,
        build_utterance(6000, "Hello there."),
        content=content,
        fault=[fault],
        **BOOKING_SCRIPT,
    )
    for content_text in ("book tuesday", "tuesday", "zebra", "all booked", "scripted fault"):
        assert (content_text in collector.exported_json) == content, content_text
    error = collector.find_spans("cueline.error")[0]
    assert error.status.status_code == StatusCode.ERROR
    assert error.attributes["error.type"] == "llm"


def test_sensitive_tool_is_redacted_even_with_content_option(collector):
    @tool(sensitive=True)
    async def pay(card: str) -> str:
        """Take a payment."""
        return "receipt zebra"

    rules = [
        {"if_outcome": "pay", **GREETING_RULE},
        {"call": [{"tool": "pay", "args": {"card": "four-two"}}]},
    ]
    collector.run_session(HELLO_UTTERANCE, agent=Agent(tools=[pay]), model=rules, content=True)
    assert collector.find_spans("execute_tool pay")[0].attributes["gen_ai.tool.call.result"] == "[withheld]"
    assert not any(secret in collector.exported_json for secret in ("four-two", "zebra", "sealed"))


def test_interruption_is_event_on_interrupted_reply_span(collector):
    collector.run_session(
        HELLO_UTTERANCE,
        build_utterance(3000, "No stop that."),
        model=[{"if_caller": "stop", **GREETING_RULE}, {"say": OPENING_HOURS_REPLY}],
    )
    interrupted_reply, finished_reply = collector.find_spans("cueline.reply")
    assert [event.name for event in interrupted_reply.events] == ["cueline.interrupted"]
    assert [span.attributes["cueline.speech.ending"] for span in (interrupted_reply, finished_reply)] == [
        "cut",
        "finished",
    ]


@pytest.mark.parametrize("hang_up_ms", [1300, 1400, 2500, 4000])
def test_every_span_ends_within_session_span_at_any_hang_up_time(collector, hang_up_ms):
    collector.run_session(BOOK_UTTERANCE, hang_up_at=hang_up_ms, **BOOKING_SCRIPT)
    [session_span] = collector.find_spans("cueline.call")
    assert collector.find_spans("cueline.turn")
    for span in collector.exporter.get_finished_spans():
        assert session_span.start_time <= span.start_time <= span.end_time <= session_span.end_time


def test_write_timeout_is_error_span_and_late_result_is_second_span(collector):
    collector.run_session(
        BOOK_UTTERANCE, **BOOKING_SCRIPT | {"tools": {"book": {"takes": 3000, "timeout": 1000}}}
    )
    timeout_span, late_span = collector.find_spans("execute_tool book")
    assert timeout_span.attributes["error.type"] == "unknown"
    assert get_duration_ms(timeout_span) == 1000
    assert late_span.attributes["cueline.tool.state"] == "done"


def test_crash_is_error_span_and_session_resumes(collector):
    collector.run_session(HELLO_UTTERANCE, model=[GREETING_RULE], crash=[CRASH_ON_FIRST_AUDIO])
    [session_span], [error], [turn] = map(
        collector.find_spans, ("cueline.call", "cueline.error", "cueline.turn")
    )
    assert error.attributes["error.type"] == "runtime"
    assert [event.name for event in session_span.events] == ["cueline.resumed"]
    assert "cueline.unfinished" not in turn.attributes


def test_session_that_fails_to_open_starts_no_span(collector, tmp_path):
    with pytest.raises(TraceError):
        collector.run_session(HELLO_UTTERANCE, options={"trace": tmp_path / "missing" / "call.jsonl"})
    assert collector.started_count == 0


def test_importing_cueline_does_not_load_opentelemetry():
    code = "import sys, cueline; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
