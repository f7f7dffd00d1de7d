"""`Session`, the application's interface to one call, and the `ToolContext` that refers back to it."""

import asyncio
import contextvars
import dataclasses
import itertools
import os
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, overload

from cueline.actors.protocols import LLM, STT, TTS, VAD, LiveKitPlugin, SupportsEvents, Transport, TurnModel
from cueline.actors.replies.chat_context import RECONNECTION_INSTRUCTION
from cueline.agent import Agent
from cueline.events import Closed, Event, Resumed, SpeechEnded, StateChanged, TurnCommitted
from cueline.journal import Journal
from cueline.journal.reader import build_history
from cueline.journal.sqlite import resolve_journal
from cueline.journal.writer import JournalWriter
from cueline.messages.audio import BYTES_PER_SAMPLE, Speech
from cueline.messages.base import Message
from cueline.messages.chat import ChatMessage
from cueline.messages.end_call import EndCallRequested
from cueline.messages.replies import ReplyRequested
from cueline.messages.session import AgentState, InterruptRequested
from cueline.messages.speech import Say
from cueline.messages.tools import ToolReplyRequested, ToolSpeechRequested
from cueline.messages.turns import EndpointingDelayRequested, TextTyped
from cueline.redaction import SecretStore
from cueline.runtime.actor import Actor
from cueline.session.agent_lookup import find_resumed_agent, redact_history
from cueline.session.agent_registry import AgentRegistry
from cueline.session.callbacks import CallbackRunner
from cueline.session.event_log import EventPublisher
from cueline.session.initial_history import validate_history
from cueline.session.lifecycle import SessionDependencies, SessionRuntime
from cueline.session.providers import SessionProviders, normalize_providers
from cueline.session.tool_runner import ToolTask
from cueline.tool_effects import Handoff, Transfer
from cueline.tools.context import ToolContextBase, check_text
from cueline.tools.definition import Tool
from cueline.tools.handles import Handle, SpeechHandle
from cueline.trace.recorder import Trace, TraceRecorder

_Path = str | os.PathLike[str]


class Session:
    """One call. Use it as `async with Session(...) as session:`; leaving the block ends the call.

    The methods that are not `async` may be called from any thread.

    Args:
        agent: The agent that answers the call.
        transport: The connection to the caller.
        stt: A speech-to-text provider, or a list in order of preference.
        llm: A language model, or a list in order of preference.
        tts: A text-to-speech provider, or a list in order of preference.
        vad: The voice activity detector. The default is Silero.
        turn_model: A model that predicts whether the caller has finished a turn.
        history: Earlier messages, as `ChatMessage`s or in OpenAI's format. A resumed call ignores them.
        userdata: Any object, for tools and hooks to read as `userdata`.
        call_id: Identifies the call in the journal and in idempotency keys. The default is random.
        journal: Durable storage, or the path of a SQLite file. If it holds `call_id`, the call resumes.
        trace: Where to record a trace.
        agents: Agents that a resumed call may need and that no declared handoff leads to.
    """

    def __init__(
        self,
        agent: Agent,
        transport: Transport,
        *,
        stt: STT | LiveKitPlugin | Sequence[STT | LiveKitPlugin],
        llm: LLM | LiveKitPlugin | Sequence[LLM | LiveKitPlugin],
        tts: TTS | LiveKitPlugin | Sequence[TTS | LiveKitPlugin],
        vad: VAD | LiveKitPlugin | None = None,
        turn_model: TurnModel | None = None,
        history: Iterable[ChatMessage | Mapping[str, Any]] = (),
        userdata: Any = None,
        call_id: str | None = None,
        journal: Journal | _Path | None = None,
        trace: Trace | _Path | None = None,
        agents: Iterable[Agent] = (),
    ) -> None:
        if not isinstance(call_id, str | None):
            raise TypeError(f"call_id must be a str, not {call_id!r}")
        self.userdata = userdata
        self.call_id = call_id or str(uuid.uuid4())
        self.state: AgentState = "idle"
        self.resumed = False
        """True if the journal already held this call."""
        self.instrument: Callable[[Actor[Any]], None] | None = None
        """For test harnesses: called with each actor as it is started."""
        self.adapt: Callable[[Agent], Agent] | None = None
        """For test harnesses: returns a substitute for each agent that takes part."""
        self._initial_agent = agent
        self._other_agents = tuple(agents)
        self._transport = transport
        self._publisher = EventPublisher(self.call_id)
        if isinstance(transport, SupportsEvents):
            self.watch(transport.show)
        self._providers = SessionProviders(agent, stt, llm, tts, vad, turn_model)
        self._secrets = SecretStore()
        self._initial_history = redact_history(
            validate_history(history), agent, self._other_agents, self._secrets
        )
        self._cached_history = (0, tuple(self._initial_history))
        """The count of journal entries, and the history that they give."""
        self._callbacks = CallbackRunner(self, self._send, self._create_tool_context)
        self._journal_writer = JournalWriter(resolve_journal(journal), self.call_id)
        self._trace = None if trace is None else Trace.from_value(trace)
        self._recorder = TraceRecorder(self._trace) if self._trace else None
        self._speech_handles: dict[str, SpeechHandle] = {}
        self._say_numbers = itertools.count(1)
        self._end_call_numbers = itertools.count(1)
        self._runtime: SessionRuntime | None = None
        self._is_entered = False
        self._is_closed = False

    async def __aenter__(self) -> Self:
        if self._is_entered:
            raise RuntimeError("a Session is one call; make a new one for the next")
        self._is_entered = True
        self._publisher.watcher_context = contextvars.copy_context()
        registry = await self._open()
        dependencies = SessionDependencies(
            transport=self._transport,
            providers=self._providers,
            registry=registry,
            secrets=self._secrets,
            journal_writer=self._journal_writer,
            recorder=self._recorder,
            callbacks=self._callbacks,
            emit_event=self._emit_event,
            instrument=self.instrument,
            is_resumed=self.resumed,
        )
        self._runtime = SessionRuntime(dependencies)
        self._runtime.start()
        if self.resumed:
            self._send(Resumed("session"))
            self.reply(RECONNECTION_INSTRUCTION)
        return self

    async def __aexit__(self, *_: object) -> None:
        runtime = self._get_runtime()
        runtime.close("application")
        assert runtime.close_task
        try:
            await asyncio.shield(runtime.close_task)
        except asyncio.CancelledError:  # closing has a deadline, and must record the results of writes
            await asyncio.shield(runtime.close_task)
            raise

    def events(self) -> AsyncIterator[Event]:
        """Iterate over every event from the start of the call, up to and including `Closed`."""
        return self._publisher.log.iter_events()

    def watch(self, callback: Callable[[Event], object]) -> None:
        """Call `callback` on the loop with each event. It must not block, and is removed if it raises."""
        self._publisher.watchers.append(callback)

    @property
    def history(self) -> tuple[ChatMessage, ...]:
        """The caller's turns, the agent's speech as far as it was played, and each finished tool call."""
        entry_count, history = self._cached_history
        if len(self._journal_writer.entries) != entry_count:
            entries = self._journal_writer.entries.copy()
            history = build_history(entries)
            self._cached_history = (len(entries), history)
        return self._secrets.detokenize_history(history)

    @property
    def agent(self) -> Agent:
        """The agent that owns the call. During a sub-dialogue, this is still the outer agent."""
        return self._runtime.agent_host.base_agent if self._runtime else self._initial_agent

    @property
    def keys(self) -> str:
        """The caller's last DTMF entry, even if it was private."""
        return self._runtime.dtmf.last_entry if self._runtime else ""

    @property
    def trace_path(self) -> Path | None:
        """The trace's file once the call has started, or None if nothing is recorded."""
        return self._recorder.path if self._recorder else None

    def say(self, text: str, *, audio: Speech | None = None, interruptible: bool = True) -> SpeechHandle:
        """Speak `text` as soon as nobody else is speaking, and return a handle for its `SpeechEnded`.

        `audio` is played in place of the TTS. If `interruptible` is false, the caller cannot cut it off.
        Raises `TypeError` if `text` is no string, and `ValueError` if `audio` is not 16-bit PCM.
        """
        check_text("say", text)
        if audio is not None and (audio.sample_rate <= 0 or len(audio.pcm) % BYTES_PER_SAMPLE):
            raise ValueError("audio must be whole 16-bit samples at a positive sample rate")
        say = Say(f"say-{next(self._say_numbers)}", text, audio, interruptible=bool(interruptible))
        handle = SpeechHandle()
        self._speech_handles[say.utterance_id] = handle
        task = self._callbacks.current_task
        self._send(ToolSpeechRequested(task.execution_id, say) if task else say)
        if self._is_closed:
            self._resolve_speech_handle(SpeechEnded.for_dropped_say(say.utterance_id))
        return handle

    def reply(self, instructions: str = "") -> None:
        """Have the model speak, following `instructions`. A reply that is due and has not begun gets them."""
        check_text("reply", instructions)
        if task := self._callbacks.current_task:
            self._send(ToolReplyRequested(task.execution_id, task.redact(instructions)))
        else:
            self._send(ReplyRequested(instructions))

    def interrupt(self) -> None:
        """Stop speaking, and drop queued speech and tool calls. Writes that have started continue."""
        self._send(InterruptRequested())

    def send_text(self, text: str) -> None:
        """Submit `text` as the caller's turn."""
        check_text("send_text", text)
        self._send(TextTyped(text))

    def wait_for_answer(self, seconds: float) -> None:
        """End the caller's next turn after `seconds` of silence. Raises `ValueError` if that is negative."""
        if seconds < 0:
            raise ValueError(f"seconds must not be negative, but is {seconds}")
        self._send(EndpointingDelayRequested(round(seconds * 1000)))

    def hand_off(self, agent: Agent) -> None:
        """Make `agent` own the call. It speaks its greeting, if it has one; call `reply()` for more.

        Raises `TypeError` if `agent` is no `Agent`, or if its `llm` or `tts` is no provider.
        """
        agent = Handoff(agent).agent
        runtime = self._get_runtime()
        for name, provider in (("llm", agent.llm), ("tts", agent.tts)):
            if provider is not None:
                normalize_providers(name, provider)  # validates it in the calling thread
        runtime.call_on_loop(lambda: runtime.agent_host.request_handoff(agent))

    def update(
        self, *, instructions: str | None = None, tools: Sequence[Tool | Callable[..., Any]] | None = None
    ) -> None:
        """Replace the agent's `instructions` or `tools` for the rest of this call, resumes included.

        Drafts that have not begun to play are made again. Invalid values raise as they do in `Agent(...)`.
        """
        fields: dict[str, Any] = {"instructions": instructions, "tools": tools}
        changes = {name: value for name, value in fields.items() if value is not None}
        dataclasses.replace(self.agent, **changes)  # validates them in the calling thread
        runtime = self._get_runtime()
        runtime.call_on_loop(lambda: runtime.agent_host.update_agent(changes))

    def hang_up(self, goodbye: str = "", *, interruptible: bool = True) -> Handle[bool]:
        """End the call once no reply or tool result is pending and `goodbye` has been played.

        If `interruptible` is false, `goodbye` plays immediately and the caller cannot cancel the request.
        The handle resolves to whether the call ended. Raises `RuntimeError` inside a running tool.
        """
        return self._request_end_call(None, goodbye, interruptible=interruptible)

    def transfer(self, to: str, goodbye: str = "", *, interruptible: bool = True) -> Handle[bool]:
        """Like `hang_up`, but transfer the caller to `to`, a phone number or a SIP URI.

        Raises `ValueError` if `to` is empty.
        """
        return self._request_end_call(Transfer(to).to, goodbye, interruptible=interruptible)

    def close(self) -> None:
        """Begin to end the call, with no goodbye. This returns immediately, so a tool may call it."""
        runtime = self._get_runtime()
        runtime.call_on_loop(lambda: runtime.close("application"))

    async def wait_idle(self) -> None:
        """Wait until the agent has nothing left to say or do, or the call has closed."""
        runtime = self._runtime
        while runtime and not self._is_closed and (self.state != "idle" or runtime.dtmf.is_capture_ending):
            await self._publisher.log.wait_for_event()

    async def wait_closed(self) -> None:
        """Wait for the `Closed` event."""
        while not self._is_closed:
            await self._publisher.log.wait_for_event()

    async def _open(self) -> AgentRegistry:
        """Steps that may fail precede the journal, in which an opened call counts as begun."""
        registry = AgentRegistry(
            self._initial_agent,
            providers=self._providers,
            secrets=self._secrets,
            run_prepare_hook=self._callbacks.run_prepare_hook,
            on_block=self._callbacks.report_blocked_loop,
            adapt=self.adapt,
        )
        if self._trace:
            self._trace.prepare_directory()
        await self._providers.load(self.history, registry.active.agent)
        self.resumed = await self._journal_writer.open(self._initial_history)
        try:
            root_agents = (self._initial_agent, *self._other_agents)
            agent = find_resumed_agent(self._journal_writer.entries, root_agents, self.call_id)
            if agent is not self._initial_agent:
                registry.active = registry.register(agent)
                await registry.load_providers(registry.active)
            if self._recorder:
                await self._recorder.open(self.call_id, has_turn_model=self._providers.turn_model is not None)
        except BaseException:
            await self._journal_writer.close(0)
            raise
        return registry

    def _create_tool_context(self, task: ToolTask, idempotency_seed: str) -> ToolContext:
        # A change to this derivation would give a resumed call new idempotency keys.
        idempotency_key = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self.call_id}\n{idempotency_seed}"))
        return ToolContext(self, idempotency_key, task)

    def _request_end_call(self, target: str | None, goodbye: str, *, interruptible: bool) -> Handle[bool]:
        task = self._callbacks.current_task
        if task and not task.ended:
            raise RuntimeError("a tool ends the call by returning HangUp(...) or Transfer(...)")
        if not isinstance(goodbye, str):
            raise TypeError(f"the goodbye must be a str, not {goodbye!r}")
        request = EndCallRequested(
            request_id=f"application-{next(self._end_call_numbers)}",
            reason="application" if target is None else "transferred",
            transfer_target=target,
            goodbye=goodbye,
            interruptible=bool(interruptible),
            is_from_application=True,
        )
        handle = Handle[bool]()
        runtime = self._get_runtime()
        runtime.call_on_loop(lambda: runtime.end_call.register_handle(request.request_id, handle))
        self._send(request)
        return handle

    def _get_runtime(self) -> SessionRuntime:
        if self._runtime is None:
            raise RuntimeError("the call has not started; use `async with Session(...) as session:`")
        return self._runtime

    def _send(self, message: Message) -> None:
        self._get_runtime().dispatcher.send(message)

    def _emit_event(self, event: Event) -> None:
        match event:
            case StateChanged(state):
                self.state = state
            case SpeechEnded():
                self._resolve_speech_handle(event)
            case TurnCommitted(_, text):
                runtime = self._get_runtime()
                agent = runtime.registry.active.agent
                if agent.on_turn:
                    runtime.tasks.spawn(self._callbacks.run_on_turn_hook(agent, text))
            case Closed():
                self._is_closed = True
                self.state = "idle"
                for utterance_id in list(self._speech_handles):
                    self._resolve_speech_handle(SpeechEnded.for_dropped_say(utterance_id))
        self._publisher.publish(event)

    def _resolve_speech_handle(self, ended: SpeechEnded) -> None:
        if handle := self._speech_handles.pop(ended.utterance, None):
            handle._resolve(ended)


class ToolContext(ToolContextBase):
    """A tool parameter with this annotation is supplied by Cueline and hidden from the model.

    The methods that are not `async` may be called from any thread.
    """

    session: Session

    @overload
    async def run(self, agent: Agent, *, or_fail: str = "") -> str: ...
    @overload
    async def run[T](self, agent: Agent, returns: type[T], *, or_fail: str = "") -> T: ...
    @overload
    async def run(self, agent: Agent, returns: Any, *, or_fail: str = "") -> Any: ...
    async def run(self, agent: Agent, returns: Any = str, *, or_fail: str = "") -> Any:
        """Let `agent` talk to the caller until it has a value of the type `returns`, and return that.

        Raises:
            NoAnswerError: The caller gave no value or hung up, or the call was handed off.
            ToolError: In place of `NoAnswerError`, with the text `or_fail`, if that is given.
        """
        with self._convert_no_answer(or_fail):
            return await self._task.run_sub_agent(agent, returns)
