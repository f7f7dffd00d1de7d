"""Starts a session's actors from its journal, and restarts them after a crash."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from cueline.actors import ACTOR_CLASSES
from cueline.actors.dependencies import ActorDependencies
from cueline.actors.tools.executor import ToolExecutor
from cueline.actors.turns.detector import TurnDetector
from cueline.journal.writer import JournalWriter
from cueline.messages.audio import Transcript
from cueline.messages.base import Message
from cueline.messages.journal import ActorsRestarted, ActorsStarted
from cueline.messages.replies import GenerationEnded, ReplyRequested
from cueline.messages.session import Closing, ErrorOccurred, InterruptRequested, Resumed
from cueline.messages.speech import Say, SayFiller
from cueline.messages.tools import ToolProgressed, ToolReplyRequested, ToolResultRecovered
from cueline.messages.turns import DtmfInputUpdated, EndpointingDelayRequested, TextTyped
from cueline.runtime.actor import Actor
from cueline.runtime.dispatcher import Crash, Dispatcher
from cueline.runtime.log import log_failure
from cueline.session.agent_host import SessionAgentHost
from cueline.session.agent_registry import AgentRegistry
from cueline.session.audio_input import AudioInput
from cueline.session.recovery_state import RecoveryState
from cueline.session.tool_runner import ToolTaskRunner

_MAX_RESTARTS = 3
_RESTART_WINDOW_MS = 60_000

_UserInput = Transcript | TextTyped | DtmfInputUpdated
_Idempotent = (
    InterruptRequested | EndpointingDelayRequested | ToolReplyRequested | ToolProgressed | ToolResultRecovered
)


class Supervisor:
    """Calls `on_restart_limit` if the actors crash more than `_MAX_RESTARTS` times in the restart window."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        dependencies: ActorDependencies,
        *,
        audio_input: AudioInput,
        registry: AgentRegistry,
        agent_host: SessionAgentHost,
        tool_runner: ToolTaskRunner,
        journal_writer: JournalWriter,
        on_restart_limit: Callable[[], None],
        instrument: Callable[[Actor[Any]], None] | None,
    ) -> None:
        self._dispatcher = dispatcher
        self._dependencies = dependencies
        self._audio_input = audio_input
        self._registry = registry
        self._agent_host = agent_host
        self._tool_runner = tool_runner
        self._journal_writer = journal_writer
        self._on_restart_limit = on_restart_limit
        self._instrument = instrument
        self._recovery_state = RecoveryState(dispatcher)
        self._crash_times_ms: deque[int] = deque(maxlen=_MAX_RESTARTS + 1)
        self._redelivered_event: object = None
        self._closing: Closing | None = None
        self._closing_crash_count = 0
        self.drained = asyncio.Event()
        """Set after `close`, once every tool call has its result or can no longer get one."""

    def start(self) -> None:
        """Start the actors for the first time."""
        self._dispatcher.send(self._start_actors(ACTOR_CLASSES))

    def close(self, deadline_ms: int) -> None:
        """Save the uncommitted transcript, and send `Closing`."""
        self._closing = Closing(deadline_ms)
        if open_turn := self._recovery_state.pop_open_turn():
            self._dispatcher.send(open_turn)
        self._dispatcher.send(self._closing)

    def recover(self, crash: Crash) -> Sequence[Message]:
        """Replace the halted actors, and return the messages that the new ones must receive first."""
        log_failure(f"{crash.component_name} crashed", crash.error)
        now_ms = self._dispatcher.time_ms
        language = self._registry.settings.language
        self._crash_times_ms.append(now_ms)
        abandoned_ids = self._tool_runner.abandon_reads()
        ended_speech, pending_says = self._recovery_state.pop_speech(abandoned_ids, language.code)
        self._clear_transport()
        # Speech that the crash cut is not journalled as ended, so that `ActorsRestarted` continues it.
        finished_speech = [ended for ended in ended_speech if ended.ending == "finished"]
        self._journal_writer.append_entries(*finished_speech, ActorsRestarted())
        events = [ErrorOccurred("runtime", f"{crash.component_name}: {crash.error!r}"), *ended_speech]
        if (
            len(self._crash_times_ms) > _MAX_RESTARTS
            and now_ms - self._crash_times_ms[0] < _RESTART_WINDOW_MS
        ):
            self._on_restart_limit()
        if self._closing:
            return [*self._restart_for_closing(self._closing, abandoned_ids), *events]
        messages: list[Message] = [self._start_actors(ACTOR_CLASSES, abandoned_ids)]
        messages += [*self._audio_input.get_voice_state_messages(), *events, Resumed("crash")]
        if self._recovery_state.is_agent_busy:
            messages.append(SayFiller(f"filler-after-{now_ms}ms", language.filler))
        return [*messages, *pending_says, *self._get_retry_messages(crash.cause, language.please_repeat)]

    def _start_actors(
        self, actor_classes: Sequence[type[Actor[Any]]], abandoned_ids: tuple[int, ...] = ()
    ) -> ActorsStarted:
        config = self._registry.active.config
        for actor_class in actor_classes:
            actor_class.start(self._dispatcher, self._dependencies, config)
        for actor in self._dispatcher.actors:
            if self._instrument and isinstance(actor, Actor):
                self._instrument(actor)
        return ActorsStarted(
            config=config,
            entries=tuple(self._journal_writer.entries),
            actor_names=tuple(actor_class.__name__ for actor_class in actor_classes),
            is_journal_durable=self._journal_writer.is_durable,
            write_tasks=self._tool_runner.create_write_snapshots(),
            abandoned_execution_ids=abandoned_ids,
            transcript_snapshot=self._recovery_state.transcript_snapshot,
            execution_count=self._tool_runner.last_execution_id,
            draft_count=self._recovery_state.draft_count,
            agent_stack=self._agent_host.stack_state,
            pending_handoffs=tuple(self._agent_host.pending_handoffs),
            recent_say_ids=tuple(self._recovery_state.recent_say_ids),
            is_closing=self._closing is not None,
            is_on_enter_running=self._agent_host.is_on_enter_running,
        )

    def _restart_for_closing(self, closing: Closing, abandoned_ids: tuple[int, ...]) -> list[Message]:
        """A session that is closing needs the ToolExecutor, to record the results of its writes.

        It needs the TurnDetector too if the crash kept that from reporting its unclassified segments.
        """
        self._closing_crash_count += 1
        if self._closing_crash_count > _MAX_RESTARTS:
            self.drained.set()
            return []
        actor_classes: list[type[Actor[Any]]] = [ToolExecutor]
        if self._recovery_state.retain_unreported_segments():
            actor_classes.insert(0, TurnDetector)
        return [self._start_actors(actor_classes, abandoned_ids), closing]

    def _get_retry_messages(self, event: object, repeat_request_text: str) -> list[Message]:
        """Redeliver the `event` that was being handled, once. If it crashes again, it is the cause."""
        is_user_input = isinstance(event, _UserInput)
        if event is self._redelivered_event:
            return (
                [Say(f"error-phrase-{self._dispatcher.time_ms}ms", repeat_request_text)]
                if is_user_input
                else []
            )
        if (
            isinstance(event, GenerationEnded) and event.tool_calls
        ):  # their preamble may have finished playing
            return [ReplyRequested()]
        if is_user_input and event is self._recovery_state.last_transcribed_event:
            return []
        if isinstance(event, _Idempotent | _UserInput):
            self._redelivered_event = event
            return [event]
        return []

    def _clear_transport(self) -> None:
        try:
            self._dependencies.audio_sink.clear()
        except Exception as error:  # the transport may be the cause of the crash
            log_failure("The transport could not be cleared", error)
