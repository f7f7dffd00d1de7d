"""Reports a session as OpenTelemetry spans."""

import asyncio
import time
from collections.abc import Mapping

from cueline import events
from cueline.extras import require_extra
from cueline.messages.tools import ToolCallRecord
from cueline.redaction import redact_tokens
from cueline.session import Session

with require_extra("otel"):
    from opentelemetry import context, trace
    from opentelemetry.trace import Span, StatusCode, TracerProvider

_NS_PER_MS = 1_000_000
_NS_PER_SECOND = 1_000_000_000
_Attributes = Mapping[str, str | int | bool]


def record_spans(
    session: Session, *, content: bool = False, tracer_provider: TracerProvider | None = None
) -> None:
    """Report `session` as spans under the current span. Call it on the loop, before entering the session.

    Args:
        session: The session to report.
        content: Whether spans include transcripts, tool arguments and results, and error messages. Those of
            sensitive tools are always redacted.
        tracer_provider: The provider that receives the spans. By default, the global one.
    """
    tracer = trace.get_tracer("cueline", tracer_provider=tracer_provider)
    session.watch(_SpanRecorder(session, tracer, include_content=content).handle_event)


class _SpanRecorder:
    """No span starts before the first event, so a session that fails to open leaves no span open."""

    def __init__(self, session: Session, tracer: trace.Tracer, *, include_content: bool) -> None:
        self._session = session
        self._tracer = tracer
        self._includes_content = include_content
        self._parent_context = context.get_current()
        self._loop = asyncio.get_running_loop()
        self._start_ns = time.time_ns()
        self._loop_start_seconds = self._loop.time()
        self._now_ns = 0  # 0 until the first event
        self._session_span: Span = trace.INVALID_SPAN
        self._turn_span: Span | None = None
        self._speech_spans: dict[str, Span] = {}  # by utterance id
        self._tool_spans: dict[str, Span] = {}  # by tool call id
        self._tool_states: dict[str, str] = {}  # by tool call id

    def handle_event(self, event: events.Event) -> None:
        if not self._now_ns:
            self._start_session_span()
        # Like the reply delays, this follows the loop's clock, so a step of the wall clock has no effect.
        self._now_ns = self._start_ns + round((self._loop.time() - self._loop_start_seconds) * _NS_PER_SECOND)
        match event:
            case events.CallerWords(turn_id, text):
                if self._turn_span is None:
                    self._turn_span = self._start_span("cueline.turn", {"cueline.turn.number": turn_id})
                self._turn_span.set_attributes(self._filter_content({"cueline.turn.text": text}))
            case events.TurnCommitted() if self._turn_span:
                self._turn_span.end(self._now_ns)
                self._turn_span = None
            case events.ReplyTimed():
                self._start_reply_span(event)
            case events.SpeechStarted(utterance_id, kind) if kind != "reply":
                span = self._start_span(f"cueline.{kind}", {"cueline.speech.id": utterance_id})
                self._speech_spans[utterance_id] = span
            case events.SpeechEnded(utterance_id) if utterance_id in self._speech_spans:
                self._end_speech_span(event)
            case events.CallChanged(record):
                self._update_tool_span(record)
            case events.Interrupted(_, cause):
                for span in self._speech_spans.values():
                    span.add_event("cueline.interrupted", {"cueline.cause": cause}, self._now_ns)
            case events.DraftDropped(reason, request_count):
                attributes: _Attributes = {"cueline.reason": reason, "cueline.requests": request_count}
                span = self._turn_span or self._session_span
                span.add_event("cueline.draft_dropped", attributes, self._now_ns)
            case events.InputDiscarded(text, reason):
                attributes = {"cueline.reason": reason, **self._filter_content({"cueline.input.text": text})}
                self._session_span.add_event("cueline.input_discarded", attributes, self._now_ns)
            case events.ErrorOccurred(source, message):
                span = self._start_span(
                    "cueline.error", self._filter_content({"cueline.error.message": message})
                )
                _set_error_status(span, source)
                span.end(self._now_ns)
            case events.LoopBlocked(component_name, duration_ms):
                attributes = {"cueline.culprit": component_name}
                self._start_span("cueline.loop_blocked", attributes, elapsed_ms=duration_ms).end(self._now_ns)
            case events.AgentChanged(name):
                self._session_span.add_event("cueline.handoff", {"gen_ai.agent.name": name}, self._now_ns)
            case events.Resumed(cause):
                self._session_span.add_event("cueline.resumed", {"cueline.after": cause}, self._now_ns)
            case events.Closed(reason):
                self._end_all_spans(reason)

    def _start_session_span(self) -> None:
        self._session_span = self._tracer.start_span(
            "cueline.call",
            self._parent_context,
            attributes=self._get_common_attributes(),
            start_time=self._start_ns,
        )

    def _start_span(
        self, name: str, attributes: _Attributes, *, elapsed_ms: int = 0, parent: Span | None = None
    ) -> Span:
        """Start a span that began `elapsed_ms` ago, by default under the session's span."""
        return self._tracer.start_span(
            name,
            trace.set_span_in_context(parent or self._session_span, self._parent_context),
            attributes={**self._get_common_attributes(), **attributes},
            start_time=self._get_past_time_ns(elapsed_ms),
        )

    def _get_past_time_ns(self, elapsed_ms: int) -> int:
        return max(self._start_ns, self._now_ns - elapsed_ms * _NS_PER_MS)

    def _get_common_attributes(self) -> _Attributes:
        attributes = {
            "gen_ai.conversation.id": self._session.call_id,
            "gen_ai.agent.name": self._session.agent.name,
        }
        return {key: value for key, value in attributes.items() if value}

    def _filter_content(self, attributes: Mapping[str, str]) -> _Attributes:
        if not self._includes_content:
            return {}
        return {key: redact_tokens(text) for key, text in attributes.items()}

    def _start_reply_span(self, timing: events.ReplyTimed) -> None:
        attributes: _Attributes = {
            "cueline.speech.id": timing.utterance,
            "cueline.reply.since": timing.since,
            "cueline.reply.delay_ms": timing.delay_ms,
            **{f"cueline.reply.{part}_ms": duration_ms for part, duration_ms in timing.parts.items()},
        }
        reply_span = self._start_span("cueline.reply", attributes, elapsed_ms=timing.delay_ms)
        self._speech_spans[timing.utterance] = reply_span
        delay_span = self._start_span("cueline.delay", {}, elapsed_ms=timing.delay_ms, parent=reply_span)
        # The parts are totals with no start times, so their spans are placed consecutively.
        elapsed_ms = timing.delay_ms
        for part, duration_ms in timing.parts.items():
            if duration_ms:
                span = self._start_span(f"cueline.delay.{part}", {}, elapsed_ms=elapsed_ms, parent=delay_span)
                elapsed_ms -= duration_ms
                span.end(self._get_past_time_ns(elapsed_ms))
        delay_span.end(self._now_ns)

    def _end_speech_span(self, event: events.SpeechEnded) -> None:
        span = self._speech_spans.pop(event.utterance)
        span.set_attribute("cueline.speech.ending", event.ending)
        span.set_attributes(self._filter_content({"cueline.speech.heard": event.heard}))
        if event.ending == "failed":
            _set_error_status(span, event.ending)
        span.end(self._now_ns)

    def _update_tool_span(self, record: ToolCallRecord) -> None:
        tool_call = record.call
        if record.state == self._tool_states.get(tool_call.id):
            return
        self._tool_states[tool_call.id] = record.state
        if tool_call.id not in self._tool_spans:
            attributes: _Attributes = {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": tool_call.name,
                "gen_ai.tool.call.id": tool_call.id,
                "gen_ai.tool.type": "function",
                **self._filter_content({"gen_ai.tool.call.arguments": tool_call.arguments}),
            }
            self._tool_spans[tool_call.id] = self._start_span(f"execute_tool {tool_call.name}", attributes)
        span = self._tool_spans[tool_call.id]
        span.set_attribute("cueline.tool.state", record.state)
        if record.state == "running":
            span.add_event("cueline.running", timestamp=self._now_ns)
        elif record.state == "done":
            span.set_attributes(self._filter_content({"gen_ai.tool.call.result": record.output}))
        elif record.state in ("failed", "unknown"):
            span.set_attributes(self._filter_content({"cueline.error.message": record.output}))
            _set_error_status(span, record.state)
        if not record.in_flight:
            self._tool_spans.pop(tool_call.id).end(self._now_ns)

    def _end_all_spans(self, close_reason: str) -> None:
        for span in (self._turn_span, *self._speech_spans.values(), *self._tool_spans.values()):
            if span:
                span.set_attribute("cueline.unfinished", True)
                span.end(self._now_ns)
        self._session_span.set_attribute("cueline.close_reason", close_reason)
        if close_reason == "error":
            _set_error_status(self._session_span, "runtime")
        self._session_span.end(self._now_ns)


def _set_error_status(span: Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
