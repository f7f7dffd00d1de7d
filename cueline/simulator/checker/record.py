"""The observations that the checker reads. Times are in milliseconds from the start of the session."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from cueline.adapters.playout_recorder import TransportCall
from cueline.messages.base import Message
from cueline.messages.chat import ChatMessage, Request, ToolCall
from cueline.messages.session import Closed, ErrorOccurred
from cueline.messages.settings import Settings

DEFAULT_AGENT_NAME = "main"
"""The name that the simulator uses for an agent with no name."""


class ToolDeclaration(Protocol):
    """The options with which a tool was declared."""

    @property
    def name(self) -> str:
        """The name by which the model calls the tool."""

    @property
    def kind(self) -> str:
        """The side-effect class: `read`, `write` or `repeatable`."""

    @property
    def timeout_ms(self) -> int:
        """How long the tool may run."""

    @property
    def cancellable(self) -> bool:
        """Whether the model may stop the tool while it runs."""

    @property
    def after_speech(self) -> bool:
        """Whether the tool starts only once the agent's speech has ended."""

    @property
    def sensitive(self) -> bool:
        """Whether the tool's arguments and result are secrets."""

    @property
    def confirm(self) -> object:
        """The confirmation prompt or its function. It is falsy if the tool needs no confirmation."""


@dataclass(eq=False, slots=True)
class InputWait:
    """A tool's wait for user input: a sub-dialogue if `agent` is set, and otherwise a DTMF prompt."""

    start_ms: int
    end_ms: float = math.inf
    agent: str | None = None
    is_private: bool = False
    digits: str = ""


@dataclass(eq=False, slots=True)
class AgentActivation:
    """A request to make `agent` the active agent, by a handoff or for a sub-dialogue."""

    time_ms: int
    agent: str
    greeting: str
    is_handoff: bool


@dataclass(eq=False, slots=True)
class OnEnterRun:
    """One run of an asynchronous `on_enter` hook."""

    start_ms: int
    end_ms: float = math.inf


@dataclass(eq=False, slots=True)
class EndCallRequest:
    """A request from a tool or the application to hang up, or to transfer if `transfer_target` is set."""

    time_ms: int
    transfer_target: str
    goodbye: str
    is_uninterruptible: bool = False


@dataclass(eq=False, slots=True)
class EndCallAttempt:
    """A call of the transport's hang-up method, or of its transfer method if `transfer_target` is set."""

    start_ms: int
    transfer_target: str
    end_ms: float = math.inf
    succeeded: bool = False


@dataclass(frozen=True, slots=True)
class ConfirmationPrompt:
    """The text that a tool's `confirm` option produced. It may be produced without being played."""

    time_ms: int
    tool_name: str
    args: dict[str, Any]
    text: str


@dataclass(frozen=True, slots=True)
class TextTransform:
    """The input and the output of one invocation of an agent's `shape` hook."""

    agent: str
    input_text: str
    output_text: str


@dataclass(eq=False, slots=True)
class ObservedToolRun:
    """One execution of a tool function. `start` and `end` are in milliseconds."""

    tool: ToolDeclaration
    args: dict[str, Any]
    start: int
    idempotency_key: str | None = None
    end: int | None = None
    ending: Literal["returned", "declined", "raised", "cancelled"] | None = None
    result: object = None
    text: str | None = None
    """The result if it is a string, or the text of the exception."""
    exception: BaseException | None = None
    """Set if `ending` is "raised"."""
    verbatim_text: str | None = None
    """The text of a `Verbatim` result."""
    cancelled_ms: int | None = None
    """When cancellation was first requested, whether or not the run stopped."""
    input_waits: list[InputWait] = field(default_factory=list)
    handoff: AgentActivation | None = None
    end_request: EndCallRequest | None = None
    needs_report: bool = True
    """Whether the result has content to report, besides a handoff, hang-up or transfer."""

    def __repr__(self) -> str:
        return f"<{self.tool.name}({self.args}) from {self.start} to {self.end}: {self.ending} {self.text!r}>"

    @property
    def deadline_ms(self) -> float:
        """When the run times out. Time spent waiting for user input does not count."""
        deadline_ms: float = self.start + self.tool.timeout_ms
        last_wait_end_ms: float = self.start
        for wait in self.input_waits:
            if wait.start_ms < deadline_ms and wait.end_ms > last_wait_end_ms:
                deadline_ms = deadline_ms + wait.end_ms - max(wait.start_ms, last_wait_end_ms)
                last_wait_end_ms = wait.end_ms
        return deadline_ms

    @property
    def result_ms(self) -> float:
        """When the run ended or timed out. A read that the LLM cannot stop also ends when it is cancelled."""
        abandoned_ms = self.cancelled_ms if self.tool.kind == "read" and not self.tool.cancellable else None
        return min(time_ms for time_ms in (self.deadline_ms, self.end, abandoned_ms) if time_ms is not None)

    @property
    def late_result_ms(self) -> int | None:
        """When a run with side effects produced a result after its timeout, or None if it did not."""
        is_late = self.end is not None and self.end > self.result_ms and self.tool.kind != "read"
        return self.end if is_late and self.ending in ("returned", "declined") else None


@dataclass(eq=False, slots=True)
class ObservedRequest:
    """One attempt at an LLM request, with its response. `start` and `end` are in milliseconds."""

    start: int
    request: Request
    agent: str | None = None
    is_retry: bool = False
    """Whether this is a retry of the previous request."""
    text: str = ""
    first_text_ms: int | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    tools: list[ToolDeclaration | None] = field(default_factory=list)
    """For each tool call, its tool, or None if the agent has no such tool."""
    arguments: list[dict[str, Any] | None] = field(default_factory=list)
    """For each tool call, its parsed arguments, or None if they are invalid."""
    end: int | None = None
    is_finished: bool = False
    turn_count: int = 0
    """The number of turns that were committed before the request."""

    @property
    def is_truncated(self) -> bool:
        """Whether the request has fewer user messages than `turn_count`."""
        return sum(1 for message in self.request.messages if message.role == "user") < self.turn_count


@dataclass(eq=False, slots=True)
class Synthesis:
    """One TTS request."""

    start_ms: int
    text: str
    words: Sequence[str]
    agent: str
    source_text: str
    """The text before the agent's `shape` hook."""
    end_ms: int | None = None
    has_fault: bool = False


@dataclass(eq=False, slots=True)
class UserSpeechInterval:
    """The time interval of one user utterance or noise."""

    start_ms: int
    end_ms: int
    text: str = ""
    """The text that the user spoke, regardless of the transcript. Empty for noise and a resent final."""
    is_muted: bool = False
    """Whether the transport stopped sending frames, so that no silent frame follows the utterance."""


@dataclass(eq=False, slots=True)
class TranscriptEvent:
    """One transcript that the STT delivered."""

    time_ms: int
    speech: UserSpeechInterval
    text: str
    is_final: bool
    has_segment_number: bool
    resent_intervals: tuple[UserSpeechInterval, ...] = ()
    """The utterances whose finals it repeats: one for a duplicate final, several for a cumulative one."""

    @property
    def is_resent(self) -> bool:
        """Whether the transcript repeats earlier finals."""
        return bool(self.resent_intervals)


@dataclass(eq=False, slots=True)
class SessionApiCall:
    """A call of a session method, by the application or by the tool execution `run`."""

    time_ms: int
    kind: Literal["say", "reply", "interrupt", "text", "wait", "close", "update"]
    text: str = ""
    interruptible: bool = True
    wait_ms: int = 0
    run: ObservedToolRun | None = None
    is_greeting: bool = False
    """Whether this entry represents the first agent's greeting."""


@dataclass(frozen=True, slots=True)
class InjectedFault:
    """A scripted fault that was triggered."""

    component: str
    kind: str
    start_ms: int
    end_ms: int
    detail: str = ""


@dataclass(eq=False, slots=True)
class JournalAppend:
    """One append to the journal."""

    start_ms: int
    entries: Sequence[bytes]
    end_ms: int | None = None
    is_stored: bool = False


@dataclass(eq=False)
class SessionRecord:
    """Everything that was observed at the boundaries of one session.

    A real session has no script, so the checks that need one are skipped for it.
    """

    settings: Settings = field(default_factory=Settings)
    builtin_phrases: set[str] = field(default_factory=set)
    """Fillers, openers and error phrases, split into the clauses that the TTS receives."""
    is_scripted: bool = False
    context_chars: int | None = None
    """The smallest limit on a request's history among the agents, from their settings and their models."""
    hang_up_ms: float = math.inf
    first_agent: str = DEFAULT_AGENT_NAME
    last_agent: str = DEFAULT_AGENT_NAME
    has_shape_hook: dict[str, bool] = field(default_factory=dict)
    """By agent name, whether it always has a `shape` hook. A sub-agent may inherit one only sometimes."""

    speech_intervals: list[UserSpeechInterval] = field(default_factory=list)
    transcripts: list[TranscriptEvent] = field(default_factory=list)
    requests: list[ObservedRequest] = field(default_factory=list)
    syntheses: list[Synthesis] = field(default_factory=list)
    words_by_sample: dict[bytes, tuple[Synthesis, int]] = field(default_factory=dict)
    """The synthesis and word index for each sample value. The scripted TTS uses one value per word."""
    transport_calls: Sequence[TransportCall] = ()
    runs: list[ObservedToolRun] = field(default_factory=list)
    api_calls: list[SessionApiCall] = field(default_factory=list)
    turns: list[tuple[int, str]] = field(default_factory=list)
    appends: list[JournalAppend] | None = None
    faults: list[InjectedFault] = field(default_factory=list)
    key_presses: list[tuple[int, str]] = field(default_factory=list)
    activations: list[AgentActivation] = field(default_factory=list)
    on_enter_runs: list[OnEnterRun] = field(default_factory=list)
    end_requests: list[EndCallRequest] = field(default_factory=list)
    end_attempts: list[EndCallAttempt] = field(default_factory=list)
    shape_failure_times: list[int] = field(default_factory=list)
    confirmation_prompts: list[ConfirmationPrompt] = field(default_factory=list)
    text_transforms: list[TextTransform] = field(default_factory=list)
    quoted_values: set[str] = field(default_factory=set)
    """Argument values, in lower case, that the scripted model copied from a caller message in its request."""

    events: Sequence[tuple[int, Message]] = ()
    errors: list[tuple[int, ErrorOccurred]] = field(default_factory=list)
    close_events: list[tuple[int, Closed]] = field(default_factory=list)
    history_snapshots: list[tuple[int, Sequence[ChatMessage]]] = field(default_factory=list)
    """Snapshots of the history that were taken during the session, each with its time."""
    history: Sequence[ChatMessage] = ()
    leaked_resources: list[str] = field(default_factory=list)

    @property
    def input_waits(self) -> list[InputWait]:
        """The waits for user input of all runs."""
        return [wait for run in self.runs for wait in run.input_waits]

    @property
    def transferred_to(self) -> str | None:
        """The target of the first successful transfer, or None."""
        return next(
            (
                attempt.transfer_target
                for attempt in self.end_attempts
                if attempt.transfer_target and attempt.succeeded
            ),
            None,
        )

    def get_faults(self, component: str) -> list[InjectedFault]:
        """Return the faults that were injected into `component`."""
        return [fault for fault in self.faults if fault.component == component]

    def get_api_calls(self, kind: str) -> list[SessionApiCall]:
        """Return the session method calls of one `kind`."""
        return [api_call for api_call in self.api_calls if api_call.kind == kind]
