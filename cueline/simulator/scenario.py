"""The scenario format. Each struct is a TOML table, and its fields are the keys in docs/scenarios.md.

Times are milliseconds from the start of the session.
"""

import functools
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli_w
from msgspec import Meta, field
from msgspec.structs import force_setattr

from cueline.actors.text import split_words
from cueline.messages.base import Message
from cueline.messages.migration import TYPE_NAMES, migrate_type_name
from cueline.messages.session import CloseReason
from cueline.messages.settings import Settings

_MAX_TIME_MS = 3_600_000
_UNSET_TIME = -1
_MAX_RESULT_CHARS = 10_000_000
_MAX_QUOTED_LINE_CHARS = 80
_DTMF_DIGITS = frozenset("0123456789*#ABCD")

Milliseconds = Annotated[int, Meta(ge=0, le=_MAX_TIME_MS)]
Count = Annotated[int, Meta(ge=0)]

ActorName = Literal["TurnDetector", "Speculator", "ToolExecutor", "SpeechQueue", "AudioOutput"]
RealTools = Literal["none", "reads", "all"]
ActorStep = Literal["receive", "advance", "send"]
FaultKind = Literal[
    "stall", "error", "empty", "slow", "refusal", "unresponsive", "whitespace", "punctuation", "endless_calls"
]

WORD_DURATION_MS = 300
FAULT_KINDS = {
    "llm": ("stall", "error", "empty", "slow", "whitespace", "punctuation", "endless_calls"),
    "tts": ("stall", "error", "empty", "slow"),
    "stt": ("stall", "error", "empty", "unresponsive"),
    "input": ("stall",),
    "output": ("stall",),
    "journal": ("stall", "error", "slow"),
    "line": ("stall", "error", "slow", "refusal"),
}


class ScenarioError(ValueError):
    """A scenario is unreadable or invalid. The message is a single line that states the cause."""


class _Table(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _UserInput(_Table, frozen=True, kw_only=True):
    """User input that starts `at` a time, `after` a phrase of the agent, or else when the agent is idle."""

    at: Milliseconds = _UNSET_TIME
    after: str | None = None

    def __post_init__(self) -> None:
        if self.is_timed and self.after is not None:
            raise ValueError("set either `at` or `after`, not both")

    @property
    def is_timed(self) -> bool:
        """Whether `at` is set."""
        return self.at != _UNSET_TIME


class Resend(_Table, frozen=True, kw_only=True):
    """A second final, `after` ms after the first, with the text of the last `utterances` utterances."""

    after: Milliseconds = 60
    utterances: Annotated[int, Meta(ge=1)] = 1
    new_segment: bool = False


class Utterance(_UserInput, frozen=True, kw_only=True):
    """A `[[caller]]` entry: the speech of the user, and how the STT transcribes it."""

    says: str
    lasts: Milliseconds | None = None
    interim: str | None = None
    interim_words: Count | None = None
    """The maximum number of words in an interim transcript."""
    interim_after: Milliseconds | Literal["never"] = 100
    final_after: Milliseconds | Literal["never"] = 150
    resend: Resend | None = None
    mutes: bool = False
    """The transport sends no frames between the last voiced frame and the next utterance."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resend and (not self.says or self.final_after == "never"):
            raise ValueError('`resend` needs a final with text, but `says` is "" or `final_after` is "never"')

    @property
    def end_ms(self) -> int:
        """The time at which the speech ends. Without `lasts`, each word takes `WORD_DURATION_MS`."""
        if self.lasts is not None:
            return self.at + self.lasts
        word_count = max(1, len(split_words(self.says)))
        return self.at + word_count * WORD_DURATION_MS


class DtmfInput(_UserInput, frozen=True, kw_only=True):
    """A `[[keys]]` entry: the DTMF digits in `press`, sent at intervals of `every` ms."""

    press: str
    every: Milliseconds = 200

    def __post_init__(self) -> None:
        super().__post_init__()
        invalid_digits = set(self.press) - _DTMF_DIGITS
        if invalid_digits:
            raise ValueError(f"`press` contains {min(invalid_digits)!r}, which is not a DTMF digit")

    @property
    def end_ms(self) -> int:
        """The time one interval after the last digit."""
        return self.at + self.every * len(self.press)


class _CallControl(_Table, frozen=True, kw_only=True):
    """The keys that request a handoff, a hang-up or a transfer."""

    hand_off: str | None = None
    hang_up: bool = False
    transfer: str | None = None
    goodbye: str | None = None

    def __post_init__(self) -> None:
        requested_effects = [effect for effect in (self.hand_off, self.hang_up, self.transfer) if effect]
        if len(requested_effects) > 1:
            raise ValueError("set only one of `hand_off`, `hang_up` and `transfer`")
        if self.goodbye is not None and not (self.hang_up or self.transfer):
            raise ValueError("`goodbye` needs `hang_up` or `transfer`")


class AgentUpdate(_Table, frozen=True, kw_only=True):
    """The arguments of `Session.update`, with tools identified by name."""

    instructions: str | None = None
    tools: tuple[str, ...] | None = None


class ApplicationAction(_CallControl, frozen=True, kw_only=True):
    """An `[[app]]` entry: the `Session` methods that the application calls at the time `at`."""

    at: Milliseconds
    interrupt: bool = False
    say: str | None = None
    interruptible: bool = True
    reply: str | None = None
    text: str | None = None
    wait_for_answer: Milliseconds | None = None
    update: AgentUpdate | None = None
    close: bool = False


class ToolScript(_CallControl, frozen=True, kw_only=True):
    """The behaviour of a scripted tool function. It is also the schema of `[stand_ins.NAME]`."""

    takes: Milliseconds | Literal["forever"] = 0
    ends_at: Milliseconds | None = None
    returns: Any = None
    result_chars: Annotated[int, Meta(ge=1, le=_MAX_RESULT_CHARS)] | None = None
    """The string in `returns` is padded to this length."""
    result_defect: Literal["lone_surrogate", "unserializable"] | None = None
    fails: str | None = None
    raises: str | None = None
    verbatim: str | None = None
    says: str | None = None
    replies: str | None = None
    progress: str | None = None
    ignores_cancel: bool = False
    asks: str | None = None
    keypad: str | None = None
    digits: Annotated[int, Meta(ge=1)] | None = None
    private: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.result_chars and not isinstance(self.returns, str):
            raise ValueError("`result_chars` needs a string in `returns`")


class ScriptedTool(ToolScript, frozen=True, kw_only=True):
    """A `[tools.NAME]` table: a scripted tool function and its `@tool` options."""

    read_only: bool = False
    repeatable: bool = False
    filler: str | None = None
    timeout: Milliseconds = 30_000
    after_speech: bool = False
    cancellable: bool = False
    sensitive: bool = False
    confirm: str | None = None


class HookScript(_Table, frozen=True, kw_only=True):
    """A scripted `on_enter` hook, which calls `say`, sleeps for `takes` ms, and calls `reply`."""

    takes: Milliseconds | Literal["forever"] = 0
    says: str | None = None
    replies: str | None = None


class ScriptedAgent(_Table, frozen=True, kw_only=True):
    """An `[agents.NAME]` table."""

    instructions: str = ""
    greeting: str = ""
    tools: tuple[str, ...] | None = None
    """The names of the agent's tools. None selects every entry of `[tools]`."""
    handoffs: tuple[str, ...] = ()
    on_enter: HookScript | None = None
    shape: dict[str, str] = {}


class ScriptedToolCall(_Table, frozen=True, kw_only=True):
    """A tool call that the scripted LLM emits."""

    tool: str
    args: dict[str, Any] | str = {}
    """A string is emitted without parsing, so it may be malformed JSON."""
    again: bool = False


class ModelRule(_Table, frozen=True, kw_only=True):
    """A `[[model]]` entry: the response of the scripted LLM when all `if_*` conditions hold."""

    if_agent: str | None = None
    if_caller: str | None = None
    if_said: str | None = None
    if_instructed: str | None = None
    if_running: str | None = None
    if_outcome: str | None = None
    count: Count = 1
    if_output: str | None = None
    if_result: str | None = None
    if_untold: str | None = None
    say: str = ""
    call: tuple[ScriptedToolCall, ...] = ()
    then: str | None = None
    """The text that replaces the response once every tool in `call` has a result."""
    stubborn: bool = False
    """If true, emit the tool calls even when the request forbids tool calls."""
    quote: str | None = None
    """A regular expression. Its last match in the caller's messages replaces `{quote}` in `args`."""
    retry_refused: bool = False
    """If true, repeat with `again` the tool calls that were just rejected as duplicates."""
    delta_chars: Annotated[int, Meta(ge=1)] | None = None
    """The length of each text delta. By default, a delta is one word."""

    def __post_init__(self) -> None:
        if self.retry_refused and (self.call or self.then is not None):
            raise ValueError("`retry_refused` cannot be combined with `call` or `then`")
        try:
            re.compile(self.quote or "")
        except re.PatternError as error:
            raise ValueError(f"`quote` is not a regular expression: {error}") from None


class Fault(_Table, frozen=True, kw_only=True):
    """A `[[fault]]` entry: a failure of one component between the times `from` and `to`."""

    component: Literal["llm", "tts", "stt", "input", "output", "journal", "line"] = field(name="in")
    kind: FaultKind
    start: Milliseconds = field(name="from", default=0)
    to: Milliseconds = _MAX_TIME_MS
    after: Count = 0
    """The number of words that the provider outputs before it fails."""
    delay: Milliseconds = 1000

    def __post_init__(self) -> None:
        valid_kinds = FAULT_KINDS[self.component]
        if self.kind not in valid_kinds:
            raise ValueError(
                f"the `kind` of a fault in {self.component} can only be {' or '.join(valid_kinds)},"
                f" got {self.kind!r}"
            )
        if self.to < self.start:
            raise ValueError(f"`to` ({self.to}) must not be less than `from` ({self.start})")


class Crash(_Table, frozen=True, kw_only=True):
    """A `[[crash]]` entry: an exception in an actor, on the `count`th matching step since `from`."""

    actor: ActorName
    step: ActorStep = "receive"
    message: str | None = None
    start: Milliseconds = field(name="from", default=0)
    count: Annotated[int, Meta(ge=1)] = 1
    after: bool = False
    """If true, raise after the step has run instead of before it."""

    def __post_init__(self) -> None:
        if self.message is not None and self.step == "advance":
            raise ValueError("the step `advance` has no message")
        if self.message in TYPE_NAMES:  # A version 1 name. A crash on a removed message never triggers.
            force_setattr(self, "message", migrate_type_name(self.message) or self.message)
        elif self.message is not None and self.message not in get_message_names():
            raise ValueError(f"there is no message `{self.message}`")


@functools.cache
def get_message_names() -> frozenset[str]:
    """Return the names of all message classes."""
    return frozenset(message_class.__name__ for message_class in Message.__subclasses__())


class ExpectedArguments(_Table, frozen=True, kw_only=True):
    """A `ran_with` entry: `args` must be a subset of the arguments of some execution of `tool`."""

    tool: str
    args: dict[str, Any] = {}


class Expectations(_Table, frozen=True, kw_only=True):
    """The `[expect]` table."""

    runs: dict[str, Count] = {}
    ran_with: tuple[ExpectedArguments, ...] | ExpectedArguments = ()
    heard_once: tuple[str, ...] = ()
    never_heard: tuple[str, ...] = ()
    heard_in_order: tuple[str, ...] = ()
    heard_by: dict[str, Milliseconds] = {}
    silent: tuple[tuple[Milliseconds, Milliseconds], ...] = ()
    sound: tuple[tuple[Milliseconds, Milliseconds], ...] = ()
    history_has: tuple[str, ...] = ()
    history_lacks: tuple[str, ...] = ()
    turns: Count | None = None
    max_requests: Count | None = None
    tool_exceptions: Count | None = None
    requests_lack: tuple[str, ...] = ()
    last_request_has: tuple[str, ...] = ()
    last_request_lacks: tuple[str, ...] = ()
    said_by: dict[str, str] = {}
    last_agent: str | None = None
    closed: CloseReason | None = None
    closed_within: tuple[Milliseconds, Milliseconds] | None = None
    transferred_to: str | None = None


class Scenario(_Table, frozen=True, kw_only=True):
    """A scripted session and its expectations. Create one with `parse_scenario` or `load_scenario`."""

    title: str = ""
    agent: str | None = None
    greeting: str | None = None
    settings: dict[str, Any] = {}
    hang_up_at: Milliseconds | None = None
    call_id: str | None = None
    order: Count | None = None
    segments: bool = True
    fallback_stt: bool = False
    journal: bool = False
    real_tools: RealTools = "all"
    caller: tuple[Utterance, ...] = ()
    keys: tuple[DtmfInput, ...] = ()
    app: tuple[ApplicationAction, ...] = ()
    agents: dict[str, ScriptedAgent] = {}
    tools: dict[str, ScriptedTool] = {}
    stand_ins: dict[str, ToolScript] = {}
    model: tuple[ModelRule, ...] = ()
    fault: tuple[Fault, ...] = ()
    crash: tuple[Crash, ...] = ()
    expect: Expectations = field(default_factory=Expectations)

    def __post_init__(self) -> None:
        if self.agent and (self.tools or self.agents):
            raise ValueError("set either `agent`, or `[tools]` and `[agents]`, not both")
        self.override_settings(Settings())  # Validates `[settings]`.

    @property
    def is_empty(self) -> bool:
        """Whether the scenario has no user input, application action, agent or greeting."""
        return not (self.caller or self.keys or self.app or self.agent or self.agents or self.greeting)

    def allows_real_tool(self, tool_kind: str) -> bool:
        """Return whether `real_tools` lets an application's tool of `tool_kind` run its own function."""
        if self.real_tools == "reads":
            return tool_kind == "read"
        return self.real_tools == "all"

    def get_referenced_agent_names(self) -> Iterator[str]:
        """Yield the agent names that the scenario refers to, all of which must exist."""
        tool_scripts = (*self.tools.values(), *self.stand_ins.values())
        yield from (script.hand_off for script in (*tool_scripts, *self.app) if script.hand_off)
        yield from (script.asks for script in tool_scripts if script.asks)
        for agent in self.agents.values():
            yield from agent.handoffs
        if self.agents:  # An application's tools may activate agents that are not declared anywhere.
            yield from (rule.if_agent for rule in self.model if rule.if_agent)

    def get_referenced_tool_names(self) -> Iterator[str]:
        """Yield the tool names that must exist.

        With a misspelled name, a rule's condition would never hold, and `runs = 0` would always hold.
        """
        yield from self.stand_ins
        for action in self.app:
            if action.update:
                yield from action.update.tools or ()
        condition_names = [name for name, run_count in self.expect.runs.items() if run_count == 0]
        for rule in self.model:
            condition_names += filter(
                None, (rule.if_running, rule.if_outcome, rule.if_result, rule.if_untold)
            )
        # A tool that the model calls may be added by another tool during the session.
        called_names = {tool_call.tool for rule in self.model for tool_call in rule.call}
        yield from (name for name in condition_names if name not in called_names)

    def override_settings(self, base_settings: Settings) -> Settings:
        """Return a copy of `base_settings` with the values of the `[settings]` table.

        Raises:
            ValueError: `[settings]` has an unknown key or an invalid value.
        """
        overrides = {
            key: tuple(value) if isinstance(value, list) else value for key, value in self.settings.items()
        }
        unknown_keys = overrides.keys() - set(Settings.__struct_fields__)
        if unknown_keys:
            raise ValueError(f"there is no setting `{min(unknown_keys)}`")
        return Settings(**{**msgspec.structs.asdict(base_settings), **overrides})


def parse_scenario(toml: str) -> Scenario:
    """Parse a scenario.

    Args:
        toml: The text of the scenario.

    Raises:
        ScenarioError: `toml` is not valid TOML, or has an unknown key or an invalid value.
    """
    try:
        return msgspec.convert(tomllib.loads(toml), Scenario)
    except tomllib.TOMLDecodeError as error:
        raise ScenarioError(_format_syntax_error(error, toml)) from None
    except msgspec.ValidationError as error:
        raise ScenarioError(str(error)) from None


def _format_syntax_error(error: tomllib.TOMLDecodeError, toml: str) -> str:
    """Append the `repr` of the invalid line to the message, so that non-printing characters are visible."""
    if error.pos >= len(error.doc):  # The error is at the end of the document, and names no line.
        return str(error)
    invalid_line = toml.split("\n")[error.lineno - 1]
    return f"{error}: {invalid_line[:_MAX_QUOTED_LINE_CHARS]!r}"


def serialize_scenario(scenario: Scenario) -> str:
    """Serialize `scenario` as TOML, omitting default values and empty tables."""
    tables = msgspec.json.decode(msgspec.json.encode(scenario))
    return tomli_w.dumps({key: value for key, value in tables.items() if value not in ({}, [])})


def load_scenario(path: str | Path) -> Scenario:
    """Read a scenario file, and resolve its `agent` key relative to the file's directory.

    Args:
        path: The path of a TOML file in UTF-8.

    Raises:
        ScenarioError: The file cannot be read, or the scenario is invalid or empty.
    """
    path = Path(path)
    try:
        scenario = parse_scenario(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ScenarioError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ScenarioError(f"{path}: the file is not UTF-8 text, which TOML requires") from None
    except ScenarioError as error:
        raise ScenarioError(f"{path}: {error}") from None
    if scenario.is_empty:
        raise ScenarioError(f"{path}: nothing happens in this scenario; add a [[caller]] entry")
    if scenario.agent:
        return msgspec.structs.replace(scenario, agent=str(path.parent / scenario.agent))
    return scenario
