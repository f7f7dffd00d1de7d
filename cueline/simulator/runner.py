"""Runs one scenario."""

import asyncio
import copy
import functools
import io
import itertools
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import msgspec

from cueline.adapters.playout_recorder import PlayedWord
from cueline.agent import Agent
from cueline.agent_file import AgentFile
from cueline.console import ConsoleReporter
from cueline.events import Event
from cueline.messages.chat import ChatMessage
from cueline.messages.session import CloseReason
from cueline.providers.energy import EnergyVAD
from cueline.runtime.clock import Clock
from cueline.runtime.virtual_time import run_virtual
from cueline.session import Session
from cueline.simulator.checker import CheckResult, check_record
from cueline.simulator.checker.analysis.playout import list_word_playouts
from cueline.simulator.checker.record import ObservedRequest, ObservedToolRun, SessionRecord
from cueline.simulator.crashes import CrashInjector
from cueline.simulator.expectations import check_expectations, check_pending_inputs
from cueline.simulator.fakes.agents import SimulatedAgents
from cueline.simulator.fakes.journal import ScriptedJournal
from cueline.simulator.fakes.llm import ScriptedLLM
from cueline.simulator.fakes.providers import FakeTTS, UnresponsiveLLM
from cueline.simulator.fakes.stt import FallbackSTT, ScriptedSTT
from cueline.simulator.fakes.tts import ScriptedTTS
from cueline.simulator.fakes.user import ScriptedTransport
from cueline.simulator.fakes.user_script import UserScriptScheduler
from cueline.simulator.faults import FaultInjector
from cueline.simulator.observer import Observer
from cueline.simulator.resource_leaks import ResourceSnapshot
from cueline.simulator.scenario import ApplicationAction, Scenario, Utterance, load_scenario
from cueline.simulator.tool_exceptions import ToolException, find_tool_exceptions
from cueline.trace.recorder import Trace

AgentSource = Agent | Callable[[], Awaitable[Agent]]

_SNAPSHOT_DELAY_MS = 250
"""From the end of an utterance to a history snapshot. By then a draft has started, and its turn is open."""
_DENSE_SNAPSHOT_COUNT = 50
_CLOSE_TIMEOUT_MS = 60_000
"""A session that is still open this long after the hang-up plus `Settings.close_ms` is abandoned."""


class Result:
    """The observations of one simulated session. Times are milliseconds from its start."""

    def __init__(self, observer: Observer, check_result: CheckResult, unmet: list[str]) -> None:
        record = observer.record
        # Copy the runs, because closing the event loop cancels those that are unfinished.
        record.runs = [copy.copy(run) for run in record.runs]
        self._observer = observer
        self.record = record
        """The input of the checker."""
        self.heard: list[PlayedWord] = observer.playout_recorder.played_words
        """Each word that was played, with its times."""
        self.runs: list[ObservedToolRun] = record.runs
        """Each execution of a tool function."""
        self.requests: list[ObservedRequest] = record.requests
        """Each LLM request."""
        self.turns: list[str] = [text for _, text in record.turns]
        """The text of each user turn."""
        self.history: list[ChatMessage] = list(record.history)
        """The final value of `Session.history`."""
        self.events: list[Event] = [event for _, event in observer.events]
        """Each event of the session, in order."""
        self.closed: CloseReason | None = next((event.reason for _, event in record.close_events), None)
        """The reason for which the session closed, or None if it never closed."""
        self.transferred_to = record.transferred_to
        """The target of a successful transfer, or None."""
        self.last_agent = record.last_agent
        """The name of the agent that was active when the session closed."""
        self.tool_exceptions: list[ToolException] = find_tool_exceptions(self.runs)
        """Unexpected exceptions in the application's own tools."""
        self.violations = check_result.violations
        """Guarantees that did not hold."""
        self.tolerances = check_result.tolerances
        """How often the checker applied each tolerance, by its name."""
        self.unmet = unmet
        """Entries of `[expect]` that did not hold."""

    @property
    def problems(self) -> list[str]:
        """The entries of `violations`, followed by those of `unmet`."""
        return [*self.violations, *self.unmet]

    @property
    def transcript(self) -> str:
        """The words that were played completely, joined by spaces."""
        return " ".join(word.word for word in self.heard if not word.cut)

    def transcript_of(self, agent: str) -> str:
        """Return the part of `transcript` that the TTS of the agent named `agent` synthesized."""
        playouts = list_word_playouts(self.record)
        return " ".join(
            playout.text for playout in playouts if playout.is_complete and playout.agent == agent
        )

    def check(self) -> Result:
        """Return this result if every guarantee and expectation held.

        Raises:
            AssertionError: `problems` is not empty. The message lists them, followed by the conversation.
        """
        __tracebackhide__ = True
        if self.problems:
            raise AssertionError("\n".join((*self.problems, str(self))))
        return self

    def __str__(self) -> str:
        """Format the conversation, followed by the traceback of each of `tool_exceptions`."""
        output = io.StringIO()
        reporter = ConsoleReporter(output)
        for time_ms, event in self._observer.events:
            reporter.print_event(time_ms, event)
        return "\n".join((output.getvalue().rstrip(), *map(str, self.tool_exceptions)))

    def encode_json(self) -> bytes:
        """Encode the result as the object that `cueline simulate --json` prints."""
        encoded_session = self._observer.encode_json(self.violations)
        if not self.tool_exceptions:
            return encoded_session
        fields = msgspec.json.decode(encoded_session, type=dict[str, msgspec.Raw])
        return msgspec.json.encode({**fields, "tool_exceptions": self.tool_exceptions})


def simulate(
    scenario: Scenario | str | Path,
    agent: AgentSource | None = None,
    *,
    userdata: object = None,
    trace: Trace | str | Path | None = None,
) -> Result:
    """Run a scenario on a new virtual-time event loop, and check the guarantees and its expectations.

    A failed check does not raise. Call `Result.check` for that.

    Args:
        scenario: A scenario, or the path of a scenario file.
        agent: An agent, or an async function that returns one. It replaces the scenario's agent and tools.
        userdata: Passed to `Session`.
        trace: Passed to `Session`.

    Raises:
        ScenarioError: The scenario is invalid, or refers to an agent or a tool that does not exist.
    """
    if not isinstance(scenario, Scenario):
        scenario = load_scenario(scenario)
    return run_virtual(_simulate(scenario, agent, userdata=userdata, trace=trace), order=scenario.order)


async def _simulate(
    scenario: Scenario, agent_source: AgentSource | None, **session_options: object
) -> Result:
    if agent_source is None and scenario.agent:
        agent_source = await AgentFile(Path(scenario.agent)).build_agent()
    agent = await agent_source() if callable(agent_source) else agent_source
    return await _Simulation(scenario, agent, session_options).run()


class _Simulation:
    """One session, wired to the scripted fakes of a scenario."""

    def __init__(
        self, scenario: Scenario, application_agent: Agent | None, session_options: dict[str, object]
    ) -> None:
        self._scenario = scenario
        self._has_user_code = application_agent is not None
        self._clock = Clock(asyncio.get_running_loop())
        self._initial_resources = ResourceSnapshot()
        self._record = SessionRecord(is_scripted=True)
        self._scheduler = UserScriptScheduler(self._clock, scenario, self._record)
        self._faults = FaultInjector(self._clock, scenario.fault, self._record)
        self._transport = ScriptedTransport(self._clock, self._scheduler, self._faults, self._record)
        self._observer = Observer(self._transport, self._record)
        self._agents = SimulatedAgents(self._clock, scenario, application_agent, self._create_providers)
        self._record.on_enter_runs = self._agents.on_enter_runs
        self._session = self._create_session(session_options)
        self._agents.script_runner.session = self._session
        self._timers: list[asyncio.TimerHandle] = []
        self._snapshot_flags = _generate_snapshot_flags()

    async def run(self) -> Result:
        session_task = asyncio.create_task(self._run_session())
        await self._wait_for_close(session_task)
        if session_task.done():
            session_task.result()  # Propagates an exception.
            self._record_resource_leaks()
        self._agents.script_runner.is_simulation_finished = True
        check_result = check_record(self._record)
        unmet = check_pending_inputs(self._scheduler.pending_inputs)
        unmet += check_expectations(self._scenario.expect, self._record, self._transport.played_words)
        return Result(self._observer, check_result, unmet)

    def _create_providers(self, agent_name: str) -> tuple[ScriptedLLM, ScriptedTTS]:
        llm = ScriptedLLM(self._clock, self._scenario.model, self._faults, self._record, agent_name)
        tts = ScriptedTTS(self._clock, self._faults, self._record, agent_name)
        return llm, tts

    def _create_session(self, session_options: dict[str, object]) -> Session:
        scenario = self._scenario
        stt = ScriptedSTT(
            self._clock, self._scheduler, self._faults, self._record, has_segment_numbers=scenario.segments
        )
        journal = None
        if scenario.journal or self._faults.get_faults("journal"):
            journal = ScriptedJournal(self._clock, self._faults, self._record)
        session = self._observer.create_session(
            self._agents.first_agent,
            self._transport,
            self._agents.apply_scenario,
            stt=[stt, FallbackSTT(stt)] if scenario.fallback_stt else stt,
            # `apply_scenario` gives every agent its own LLM and TTS, so these two are not used.
            llm=UnresponsiveLLM(),
            tts=FakeTTS(),
            vad=EnergyVAD(),
            call_id=scenario.call_id,
            journal=journal,
            **session_options,
        )
        session.instrument = CrashInjector(self._clock, scenario.crash, self._record).instrument_actor
        return session

    async def _run_session(self) -> None:
        self._scheduler.utterance_listeners.append(self._schedule_history_snapshot)
        scheduler_tasks = self._scheduler.start(self._session, self._transport)
        async with self._session:
            for action in self._scenario.app:
                callback = functools.partial(_apply_action, action, self._session, self._agents)
                self._timers.append(self._clock.call_at(action.at, callback))
            async for _ in self._observer.record_events(self._session):
                pass
        for timer in self._timers:
            timer.cancel()
        for task in scheduler_tasks:
            task.cancel()
        await asyncio.gather(*scheduler_tasks, return_exceptions=True)

    async def _wait_for_close(self, session_task: asyncio.Task[None]) -> None:
        while not session_task.done():
            # Recomputed on each iteration, because untimed user input postpones the hang-up.
            deadline_ms = self._record.hang_up_ms + self._record.settings.close_ms + _CLOSE_TIMEOUT_MS
            remaining_ms = deadline_ms - self._clock.now()
            if remaining_ms <= 0:
                return
            await asyncio.wait([session_task], timeout=remaining_ms / 1000)

    def _record_resource_leaks(self) -> None:
        abandoned_runs = [run for run in self._record.runs if run.ending in (None, "cancelled")]
        self._record.leaked_resources = self._initial_resources.find_leaks(
            self._observer.tool_recorder.running_tasks,
            has_user_code=self._has_user_code,
            allowed_thread_count=len(abandoned_runs),
        )

    def _schedule_history_snapshot(self, utterance: Utterance) -> None:
        if utterance.says and next(self._snapshot_flags):
            snapshot_time_ms = utterance.end_ms + _SNAPSHOT_DELAY_MS
            self._timers.append(self._clock.call_at(snapshot_time_ms, self._record_history_snapshot))

    def _record_history_snapshot(self) -> None:
        self._record.history_snapshots.append((self._clock.now(), self._session.history))


def _generate_snapshot_flags() -> Iterator[bool]:
    """Yield, for each utterance, whether to take a snapshot of the history.

    A snapshot takes time in proportion to the history. After `_DENSE_SNAPSHOT_COUNT` utterances, the interval
    between snapshots doubles each time, which keeps their total time linear.
    """
    yield from itertools.repeat(True, _DENSE_SNAPSHOT_COUNT)
    for exponent in itertools.count():
        yield from itertools.repeat(False, 2**exponent)
        yield True


def _apply_action(action: ApplicationAction, session: Session, agents: SimulatedAgents) -> None:
    if action.interrupt:
        session.interrupt()
    if action.hand_off:
        session.hand_off(agents.get_agent(action.hand_off))
    if action.update:
        tool_names = action.update.tools
        tools = None if tool_names is None else [agents.get_tool(name) for name in tool_names]
        session.update(instructions=action.update.instructions, tools=tools)
    if action.wait_for_answer is not None:
        session.wait_for_answer(action.wait_for_answer / 1000)
    if action.say is not None:
        session.say(action.say, interruptible=action.interruptible)
    if action.reply is not None:
        session.reply(action.reply)
    if action.text is not None:
        session.send_text(action.text)
    if action.hang_up:
        session.hang_up(action.goodbye or "", interruptible=action.interruptible)
    if action.transfer:
        session.transfer(action.transfer, action.goodbye or "", interruptible=action.interruptible)
    if action.close:
        session.close()
