"""Records a session's inputs and outputs for the checker."""

import asyncio
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import msgspec

from cueline.actors.protocols import LLM, Transport
from cueline.adapters.playout_recorder import PlayoutRecorder
from cueline.agent import Agent
from cueline.events import Closed, ErrorOccurred, Event
from cueline.messages.audio import Speech
from cueline.messages.chat import Request, ToolCall
from cueline.providers.capabilities import ProviderWrapper, get_capabilities
from cueline.session import Session
from cueline.session.callbacks import run_callback
from cueline.session.providers import normalize_providers
from cueline.simulator.checker.record import (
    DEFAULT_AGENT_NAME,
    EndCallRequest,
    ObservedRequest,
    SessionApiCall,
    SessionRecord,
    TextTransform,
)
from cueline.simulator.tool_instrumentation import ToolRecorder, current_run, parse_tool_arguments
from cueline.tools.definition import Tool
from cueline.tools.handles import Handle, SpeechHandle


class Observer:
    """Instruments a session's methods, tools, hooks and LLMs, and stores what they do in `record`."""

    def __init__(self, playout_recorder: PlayoutRecorder, record: SessionRecord | None = None) -> None:
        self.playout_recorder = playout_recorder
        self.events: list[tuple[int, Event]] = []
        """Each event of the session, with its time in milliseconds."""
        self.record = record or SessionRecord()
        self.record.transport_calls = playout_recorder.transport_calls
        self.record.events = self.events
        self.tool_recorder = ToolRecorder(playout_recorder.now, self.record)
        self.last_request_task: asyncio.Task[Any] | None = None
        """The task that made the latest LLM request. Another request from the same task is a retry."""
        self._instrumented_agents: list[Agent] = []

    def get_time_ms(self) -> int:
        """Return the time since the start of the session."""
        return self.playout_recorder.now()

    def create_session(
        self,
        agent: Agent,
        transport: Transport,
        transform_agent: Callable[[Agent], Agent] = lambda agent: agent,
        **options: Any,
    ) -> Session:
        """Create an instrumented session.

        Args:
            agent: The first agent.
            transport: The transport of the session.
            transform_agent: Applied to each agent of the session before it is instrumented.
            options: Further keyword arguments for `Session`.
        """
        session = _RecordingSession(agent, transport, **options)
        session.observer = self
        session.adapt = lambda original_agent: self._instrument_agent(transform_agent(original_agent))
        self.tool_recorder.session = session
        return session

    def instrument_llm(self, llm: LLM, agent_name: str | None = None) -> LLM:
        """Return a wrapper of `llm` that records each request and its response."""
        if get_capabilities(llm).context_tokens is not None:
            self._lower_context_limit(0)  # No character limit is documented for `context_tokens`.
        return _RecordingLLM(llm, self, agent_name)

    def find_toolbox(self, request: Request) -> Mapping[str, Tool]:
        """Return the tools, by name, of the agent that made `request`."""
        for agent in self._instrumented_agents:
            if agent.tool_specs is request.tools:
                return agent.toolbox
        return {}

    async def record_events(self, session: Session) -> AsyncIterator[Event]:
        """Record and yield each event of `session` until it closes, then record its final state."""
        async for event in session.events():
            now_ms = self.get_time_ms()
            self.events.append((now_ms, event))
            if isinstance(event, ErrorOccurred):
                self.record.errors.append((now_ms, event))
            elif isinstance(event, Closed):
                self.record.close_events.append((now_ms, event))
            yield event
        self.record.history = session.history
        self.record.last_agent = session.agent.name or DEFAULT_AGENT_NAME

    def encode_json(self, violations: Sequence[str]) -> bytes:
        """Encode the session and `violations` as the object that the `--json` option prints."""
        record = self.record
        runs = [
            {"tool": run.tool.name, "args": run.args, "start": run.start, "end": run.end}
            for run in record.runs
        ]
        requests = [
            {
                "start": observed_request.start,
                "messages": [message.to_openai() for message in observed_request.request.messages],
            }
            for observed_request in record.requests
        ]
        return msgspec.json.encode(
            {
                "heard": self.playout_recorder.played_words,
                "runs": runs,
                "requests": requests,
                "turns": [text for _, text in record.turns],
                "history": [message.to_openai() for message in record.history],
                "violations": violations,
            }
        )

    def _lower_context_limit(self, context_chars: int) -> None:
        if self.record.context_chars is None or context_chars < self.record.context_chars:
            self.record.context_chars = context_chars

    def _instrument_agent(self, agent: Agent) -> Agent:
        agent_name = agent.name or DEFAULT_AGENT_NAME

        async def on_turn(session: Session, text: str) -> None:
            self.record.turns.append((self.get_time_ms(), text))
            if agent.on_turn:
                await run_callback(functools.partial(agent.on_turn, session, text))

        def transform_text(text: str) -> str:
            try:
                transformed_text = agent.transform_text(text)
            except Exception:
                self.record.shape_failure_times.append(self.get_time_ms())
                raise
            self.record.text_transforms.append(TextTransform(agent_name, text, transformed_text))
            return transformed_text

        self._record_agent_configuration(agent)
        instrumented_agent = dataclasses.replace(
            agent,
            tools=[self.tool_recorder.instrument_tool(tool) for tool in agent.all_tools],
            handoffs=(),
            llm=agent.llm
            and [self.instrument_llm(llm, agent_name) for llm in normalize_providers("llm", agent.llm)],
            on_turn=on_turn,
            shape=transform_text if agent.shape else None,
        )
        self._instrumented_agents.append(instrumented_agent)
        return instrumented_agent

    def _record_agent_configuration(self, agent: Agent) -> None:
        record = self.record
        agent_name = agent.name or DEFAULT_AGENT_NAME
        is_first_agent = not self._instrumented_agents
        if is_first_agent:
            record.settings = agent.settings
            record.first_agent = agent_name
            if agent.greeting:
                record.api_calls.append(SessionApiCall(0, "say", agent.greeting, is_greeting=True))
        for settings in (record.settings, agent.settings):
            language = settings.language
            record.builtin_phrases |= {
                *agent.get_cached_phrases(settings),
                language.still_there,
                language.goodbye,
            }
            self._lower_context_limit(settings.context_chars)
        always_had_shape_hook = record.has_shape_hook.get(agent_name, True)
        record.has_shape_hook[agent_name] = always_had_shape_hook and agent.shape is not None


class _RecordingSession(Session):
    """A session that records each call of its public methods."""

    observer: Observer

    def say(self, text: str, *, audio: Speech | None = None, interruptible: bool = True) -> SpeechHandle:
        handle = super().say(text, audio=audio, interruptible=interruptible)
        self._record_api_call("say", text=text, interruptible=interruptible)
        return handle

    def reply(self, instructions: str = "") -> None:
        self._record_api_call("reply", text=instructions)
        super().reply(instructions)

    def interrupt(self) -> None:
        self._record_api_call("interrupt")
        super().interrupt()

    def send_text(self, text: str) -> None:
        self._record_api_call("text", text=text)
        super().send_text(text)

    def wait_for_answer(self, seconds: float) -> None:
        super().wait_for_answer(seconds)
        self._record_api_call("wait", wait_ms=round(seconds * 1000))

    def close(self) -> None:
        self._record_api_call("close")
        super().close()

    def hand_off(self, agent: Agent) -> None:
        super().hand_off(agent)
        self.observer.tool_recorder.record_activation(agent, is_handoff=True)

    def update(self, **changes: Any) -> None:
        super().update(**changes)
        self._record_api_call("update", text=changes.get("instructions") or "")

    def hang_up(self, goodbye: str = "", *, interruptible: bool = True) -> Handle[bool]:
        handle = super().hang_up(goodbye, interruptible=interruptible)
        self._record_end_call_request(transfer_target="", goodbye=goodbye, interruptible=interruptible)
        return handle

    def transfer(self, to: str, goodbye: str = "", *, interruptible: bool = True) -> Handle[bool]:
        handle = super().transfer(to, goodbye, interruptible=interruptible)
        self._record_end_call_request(transfer_target=to, goodbye=goodbye, interruptible=interruptible)
        return handle

    def _record_end_call_request(self, *, transfer_target: str, goodbye: str, interruptible: bool) -> None:
        request = EndCallRequest(
            self.observer.get_time_ms(), transfer_target, goodbye, is_uninterruptible=not interruptible
        )
        self.observer.record.end_requests.append(request)

    def _record_api_call(self, kind: Any, **details: Any) -> None:
        api_call = SessionApiCall(self.observer.get_time_ms(), kind, run=current_run.get(), **details)
        self.observer.record.api_calls.append(api_call)


async def _skip_priming(request: Request) -> None:
    pass


class _RecordingLLM(ProviderWrapper[LLM]):
    def __init__(self, inner: LLM, observer: Observer, agent_name: str | None) -> None:
        super().__init__(inner)
        self._observer = observer
        self._agent_name = agent_name
        if self.capabilities.prime is None:  # Simulations also exercise the Speculator's priming path.
            self.capabilities = msgspec.structs.replace(self.capabilities, prime=_skip_priming)

    async def generate(self, request: Request) -> AsyncIterator[str | ToolCall]:
        observed_request = self._record_request(request)
        try:
            async for chunk in self.inner.generate(request):
                self._record_chunk(observed_request, chunk)
                yield chunk
            observed_request.is_finished = True
        finally:
            observed_request.end = self._observer.get_time_ms()

    def _record_request(self, request: Request) -> ObservedRequest:
        observer = self._observer
        task = asyncio.current_task()
        observed_request = ObservedRequest(
            start=observer.get_time_ms(),
            request=request,
            agent=self._agent_name,
            is_retry=task is observer.last_request_task,
            turn_count=len(observer.record.turns),
        )
        observer.last_request_task = task
        observer.record.requests.append(observed_request)
        return observed_request

    def _record_chunk(self, observed_request: ObservedRequest, chunk: str | ToolCall) -> None:
        if isinstance(chunk, ToolCall):
            tool = self._observer.find_toolbox(observed_request.request).get(chunk.name)
            observed_request.tool_calls.append(chunk)
            observed_request.tools.append(tool)
            observed_request.arguments.append(parse_tool_arguments(chunk, tool))
        elif chunk:
            observed_request.text += chunk
            if not observed_request.first_text_ms:
                observed_request.first_text_ms = self._observer.get_time_ms()
