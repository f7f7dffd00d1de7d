"""Joins the parts of a session's record, and indexes them by time."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from cueline.messages.base import Message
from cueline.messages.speech import SpeechEnded
from cueline.messages.turns import Acknowledged, TurnAmended, TurnCommitted
from cueline.simulator.checker.analysis.intervals import (
    Intervals,
    Span,
    Timeline,
    clip_spans,
    find_gaps,
    get_end_or_infinity,
    index_spans,
    index_times,
)
from cueline.simulator.checker.analysis.markup import has_tool_call_text
from cueline.simulator.checker.analysis.playout import WordPlayout, list_word_playouts
from cueline.simulator.checker.analysis.requests import Generation
from cueline.simulator.checker.analysis.speech import SpeechIndex
from cueline.simulator.checker.analysis.speech_sources import SpeechSource
from cueline.simulator.checker.analysis.text import find_tokens, tokenize
from cueline.simulator.checker.analysis.tool_calls import ToolCallIndex
from cueline.simulator.checker.analysis.transcripts import TranscriptIndex
from cueline.simulator.checker.analysis.user_input import UserInputIndex
from cueline.simulator.checker.documented_limits import CRASH_WINDOW_MS, MAX_CRASH_COUNT, ON_ENTER_WAIT_MS
from cueline.simulator.checker.record import (
    AgentActivation,
    InputWait,
    ObservedRequest,
    ObservedToolRun,
    SessionRecord,
    Synthesis,
)
from cueline.simulator.checker.tolerances import (
    IDLE_GAP,
    PROVIDER_BACKOFF,
    REAL_TIME_TIE,
    REPEATED_CRASH,
    TIE,
    TTS_FAILURE,
    ToleranceUsage,
)

_JSON_MESSAGE_CHARS = len('{"role":"assistant","content":""}')


class CallAnalysis:
    """Everything that the invariants query about one session. Most indexes are built on first use."""

    def __init__(self, record: SessionRecord) -> None:
        usage = ToleranceUsage(TIE if record.is_scripted else REAL_TIME_TIE)
        self.record = record
        self.settings = record.settings
        self.usage = usage
        self.crashes = index_times(usage, (fault.start_ms for fault in record.get_faults("actor")))
        self.fatal_crash_ms = _find_fatal_crash(self.crashes.times)
        """The time of the crash that exceeded the crash limit, if there was one."""
        self.disconnect_ms = _get_disconnect_time(record)
        """The time of the first hang-up, successful transfer or `close()`, or infinity."""
        self.end_ms = self.disconnect_ms
        """When the session began to close."""
        if self.fatal_crash_ms is not None:
            self.end_ms = min(self.end_ms, self.fatal_crash_ms)
        self._events_by_type = defaultdict[type, list[tuple[int, Message]]](list)
        for time_ms, event in record.events:
            self._events_by_type[type(event)].append((time_ms, event))
        self.tool_calls = ToolCallIndex(record, usage, self.crashes)
        self.word_playouts = list_word_playouts(record, self.end_ms)
        self.speech = SpeechIndex(record, usage, self.tool_calls.generations, self.word_playouts)
        self.transcripts = TranscriptIndex(record, usage, self.end_ms)
        self.user = UserInputIndex(record, usage, self.transcripts, self.speech, self.end_ms)

    def index_events[E: Message](self, event_type: type[E]) -> Timeline[tuple[int, E]]:
        """Return the events of `event_type`, each with its time."""
        entries = (
            (time_ms, event)
            for time_ms, event in self._events_by_type[event_type]
            if isinstance(event, event_type)
        )
        return Timeline(self.usage, entries, lambda entry: entry[0])

    def index_faults(self, component: str) -> Intervals[Span]:
        """Return the spans of the faults that were injected into `component`, widened by the tie."""
        tie_ms = self.usage.tie_ms
        faults = self.record.get_faults(component)
        return index_spans((fault.start_ms - tie_ms, fault.end_ms + tie_ms) for fault in faults)

    @cached_property
    def turn_texts(self) -> list[tuple[float, str]]:
        """The commit time of each turn, and its text after all amendments."""
        texts = {event.turn: event.text for _, event in self.index_events(TurnCommitted)}
        texts |= {event.turn: event.text for _, event in self.index_events(TurnAmended)}
        return [(time_ms, texts[event.turn]) for time_ms, event in self.index_events(TurnCommitted)]

    @cached_property
    def playout_spans(self) -> Intervals[Span]:
        """When the agent's audio was playing."""
        return index_spans((word.start_ms, word.end_ms) for word in self.word_playouts)

    @cached_property
    def queued_words(self) -> Intervals[WordPlayout]:
        """Each word, from when it was sent to the transport until its end."""
        return Intervals(self.word_playouts, lambda word: (word.sent_ms, word.end_ms))

    @cached_property
    def generations(self) -> Timeline[Generation]:
        """The LLM generations, by start time."""
        return Timeline(self.usage, self.tool_calls.generations, lambda generation: generation.start_ms)

    @cached_property
    def tool_queue_spans(self) -> Intervals[Span]:
        """When a tool call was waiting to start for another, for an `on_enter` hook or for a final."""
        final_waits = self.transcripts.final_waits
        hook_spans = index_spans((run.start_ms, run.end_ms) for run in self.record.on_enter_runs)
        spans: list[Span] = []
        for tool_call in self.tool_calls.admitted:
            start_ms, first_change = tool_call.state_changes[0]
            if first_change.state != "queued":
                continue
            exit_times = (time_ms for time_ms, change in tool_call.state_changes if change.state != "queued")
            end_ms = next(exit_times, self.end_ms)
            runs = self.runs.iter_overlapping(start_ms, end_ms)
            spans += clip_spans(((run.start, run.result_ms) for run in runs), start_ms, end_ms)
            spans += clip_spans(final_waits.iter_overlapping(start_ms, end_ms), start_ms, end_ms)
            hold_end_ms = min(end_ms, start_ms + ON_ENTER_WAIT_MS)
            spans += clip_spans(hook_spans.iter_overlapping(start_ms, start_ms), start_ms, hold_end_ms)
        for generation, batch in self.tool_calls.by_generation.items():
            tools = (tool_call.tool for tool_call in batch if tool_call.tool)
            if any(tool.kind != "read" or tool.after_speech for tool in tools):
                emitted_ms = generation.end_ms
                end_ms = min(batch[0].admitted_ms, self.generations.get_time_after(emitted_ms), self.end_ms)
                spans += clip_spans(final_waits.iter_overlapping(emitted_ms, end_ms), emitted_ms, end_ms)
        return index_spans(spans)

    @cached_property
    def runs(self) -> Intervals[ObservedToolRun]:
        """Each tool run, from its start until its result or timeout."""
        return Intervals(self.record.runs, lambda run: (run.start, run.result_ms))

    @cached_property
    def input_waits(self) -> Intervals[InputWait]:
        """The sub-dialogues and DTMF prompts of tools, widened by the tie."""
        tie_ms = self.usage.tie_ms
        return Intervals(self.record.input_waits, lambda wait: (wait.start_ms - tie_ms, wait.end_ms + tie_ms))

    @cached_property
    def activations(self) -> Timeline[AgentActivation]:
        """The handoffs and the starts of sub-dialogues."""
        return Timeline(self.usage, self.record.activations, lambda activation: activation.time_ms)

    @cached_property
    def interruption_times(self) -> Timeline[float]:
        """When user input or `interrupt()` must have interrupted the agent."""
        api_calls = self.record.get_api_calls("interrupt")
        requested_times = (api_call.time_ms for api_call in api_calls if api_call.time_ms < self.end_ms)
        return index_times(self.usage, (*self.user.interruptions.times, *requested_times))

    @cached_property
    def result_times(self) -> Timeline[float]:
        """When a tool's result or timeout became known."""
        times = [run.result_ms for run in self.record.runs]
        times += (run.end for run in self.record.runs if run.end is not None)
        return index_times(self.usage, times)

    @cached_property
    def silence_requests(self) -> Timeline[float]:
        """When `interrupt()`, an uninterruptible goodbye or a tool's DTMF input may have stopped speech."""
        times: list[float] = [api_call.time_ms for api_call in self.record.get_api_calls("interrupt")]
        times += self.user.dtmf.tool_input_times
        times += (
            end_request.time_ms for end_request in self.record.end_requests if end_request.is_uninterruptible
        )
        return index_times(self.usage, times)

    @cached_property
    def agent_changes(self) -> Timeline[float]:
        """When the active agent may have been replaced or updated."""
        times = [
            *self.activations.times,
            *(api_call.time_ms for api_call in self.record.get_api_calls("update")),
        ]
        times += (wait.end_ms for wait in self.record.input_waits if wait.agent)
        return index_times(self.usage, times)

    @cached_property
    def work_spans(self) -> Intervals[Span]:
        """When the LLM or a tool with side effects was running, excluding waits for user input."""
        spans: list[Span] = [(generation.start_ms, generation.end_ms) for generation in self.generations]
        for run in self.tool_calls.side_effect_runs:
            spans += find_gaps(
                run.start, run.result_ms, [(wait.start_ms, wait.end_ms) for wait in run.input_waits]
            )
        return index_spans(spans)

    @cached_property
    def failed_syntheses(self) -> Timeline[Synthesis]:
        """The syntheses with an injected fault, by end time."""
        syntheses = (synthesis for synthesis in self.record.syntheses if synthesis.has_fault)
        return Timeline(self.usage, syntheses, lambda synthesis: get_end_or_infinity(synthesis.end_ms))

    @cached_property
    def tts_fault_spans(self) -> Intervals[Span]:
        """When a synthesis with an injected fault was in progress."""
        return index_spans(map(get_synthesis_span, self.failed_syntheses))

    @cached_property
    def llm_failures(self) -> Timeline[float]:
        """The end times of the LLM requests that had an injected fault or an unusable response."""
        faults = self.index_faults("llm")
        times = (
            get_end_or_infinity(attempt.end)
            for attempt in self.record.requests
            if self._has_unusable_response(attempt) or faults.has_overlapping(attempt.start, attempt.start)
        )
        return index_times(self.usage, times)

    def _has_unusable_response(self, attempt: ObservedRequest) -> bool:
        if attempt.tool_calls and attempt.request.may_call:
            return False
        is_empty = attempt.is_finished and not tokenize(self.speech.get_speakable_text(attempt))
        return is_empty or has_tool_call_text(attempt)

    @cached_property
    def provider_errors(self) -> Timeline[float]:
        """The times of the LLM and TTS error events that follow a real failure of that provider."""
        failures: dict[str, Timeline[float] | Timeline[Synthesis]] = {
            "llm": self.llm_failures,
            "tts": self.failed_syntheses,
        }
        times = (
            time_ms
            for time_ms, error in self.record.errors
            if error.source in failures and failures[error.source].has_near(time_ms, time_ms)
        )
        return index_times(self.usage, times)

    @cached_property
    def shape_failures(self) -> Timeline[float]:
        """When a `shape` hook raised an exception."""
        return index_times(self.usage, self.record.shape_failure_times)

    @cached_property
    def _io_spans(self) -> Intervals[Span]:
        """When the agent may have been waiting for a provider, the journal or a stalled transport."""
        record = self.record
        spans: list[Span] = [(generation.start_ms, generation.end_ms) for generation in self.generations]
        spans += map(get_synthesis_span, record.syntheses)
        spans += ((append.start_ms, get_end_or_infinity(append.end_ms)) for append in record.appends or ())
        spans += ((fault.start_ms, fault.end_ms) for fault in record.get_faults("output"))
        return index_spans(spans)

    @cached_property
    def _history_sizes(self) -> tuple[Timeline[tuple[float, int]], list[int]]:
        """The time and the size in characters of each addition to the history, and the running totals."""
        additions: list[tuple[float, int]] = []
        for time_ms, event in self.record.events:
            if isinstance(event, TurnCommitted | TurnAmended | Acknowledged | SpeechEnded):
                text = event.heard if isinstance(event, SpeechEnded) else event.text
                additions.append((time_ms, _JSON_MESSAGE_CHARS + len(text)))
        for tool_call in self.tool_calls.by_id.values():
            if stored_message := self.tool_calls.get_stored_message(tool_call):
                call_chars = _JSON_MESSAGE_CHARS + len(tool_call.llm_output.arguments)
                result_chars = _JSON_MESSAGE_CHARS + len(stored_message.content)
                additions.append((tool_call.generation.end_ms, call_chars + result_chars))
        timeline = Timeline(self.usage, additions, lambda addition: addition[0])
        return timeline, [*accumulate((char_count for _, char_count in timeline), initial=0)]

    def may_exceed_context(self, time_ms: float) -> bool:
        """Return whether the history, written as JSON, may have exceeded the context limit by `time_ms`."""
        timeline, totals = self._history_sizes
        max_chars = self.record.context_chars
        if max_chars is None:
            max_chars = self.settings.context_chars
        return totals[timeline.count_until(time_ms)] > max_chars

    def find_idle_gap(self, start_ms: float, end_ms: float, busy_spans: list[Span]) -> Span | None:
        """Return the first interval in which the agent was idle for longer than the tolerances allow.

        The agent is not idle during `busy_spans`, nor while it speaks or waits for the user or for I/O.
        """
        for intervals in (self.playout_spans, self.user.endpointing_spans, self._io_spans):
            busy_spans = [*busy_spans, *intervals.iter_overlapping(start_ms, end_ms)]
        for gap_start_ms, gap_end_ms in find_gaps(start_ms, end_ms, busy_spans, self.usage.tie_ms):
            if self.usage.allow(IDLE_GAP, gap_end_ms - gap_start_ms):
                continue
            error_ms = next(self.provider_errors.iter_backward(gap_start_ms), -math.inf)
            if not self.usage.allow(PROVIDER_BACKOFF, self._measure_silence(error_ms, gap_end_ms)):
                return gap_start_ms, gap_end_ms
        return None

    def _measure_silence(self, start_ms: float, end_ms: float) -> float:
        gaps = find_gaps(start_ms, end_ms, self.playout_spans.iter_overlapping(start_ms, end_ms))
        return sum(gap_end_ms - gap_start_ms for gap_start_ms, gap_end_ms in gaps)

    def has_recent_tts_failure(self, source: SpeechSource, time_ms: float) -> bool:
        """Return whether the TTS failed on `source` within the `tts_failure` tolerance before `time_ms`."""
        start_ms = max(source.created_at_ms, time_ms - TTS_FAILURE.bound_ms)
        return any(self.iter_tts_failures(source, start_ms, time_ms)) and self.usage.allow(TTS_FAILURE, 0)

    def iter_tts_failures(self, source: SpeechSource, start_ms: float, end_ms: float) -> Iterator[Synthesis]:
        """Yield the syntheses of text from `source` that failed in the interval."""
        for synthesis in self.failed_syntheses.iter_near(start_ms, end_ms):
            if find_tokens(tokenize(synthesis.source_text), source.tokens) is not None:
                yield synthesis

    def has_crashed_twice(self, time_ms: float) -> bool:
        """Return whether the `repeated_crash` tolerance applies to input that arrived at `time_ms`."""
        crash_times = [*self.crashes.iter_near(time_ms, time_ms)]
        return len(crash_times) > 1 and self.usage.allow(REPEATED_CRASH, crash_times[1] - crash_times[0])

    def may_be_interrupted(self, start_ms: float, end_ms: float) -> bool:
        """Return whether user input or a silence request in the interval allows speech to be dropped."""
        if self.user.input_times.has_near(start_ms, end_ms):
            return True
        return self.silence_requests.has_near(start_ms, end_ms)


def get_synthesis_span(synthesis: Synthesis) -> Span:
    """Return the start and the end of `synthesis`. The end is infinity if it never ended."""
    return synthesis.start_ms, get_end_or_infinity(synthesis.end_ms)


def _find_fatal_crash(crash_times: list[float]) -> float | None:
    for first_ms, last_ms in zip(crash_times, crash_times[MAX_CRASH_COUNT:], strict=False):
        if last_ms - first_ms < CRASH_WINDOW_MS:
            return last_ms
    return None


def _get_disconnect_time(record: SessionRecord) -> float:
    times = [record.hang_up_ms]
    times += (
        attempt.end_ms for attempt in record.end_attempts if attempt.succeeded or not attempt.transfer_target
    )
    times += (api_call.time_ms for api_call in record.get_api_calls("close"))
    return min(times)
