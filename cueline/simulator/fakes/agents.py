"""The agents of a simulation: those of the scenario, or an application's with scripted providers."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from cueline.actors.protocols import LLM, TTS
from cueline.agent import Agent
from cueline.messages.settings import Settings
from cueline.runtime.clock import Clock
from cueline.session import sub_agents
from cueline.simulator.checker.record import DEFAULT_AGENT_NAME, OnEnterRun
from cueline.simulator.fakes.tools import ToolScriptRunner
from cueline.simulator.scenario import Scenario, ScenarioError, ScriptedAgent, ToolScript
from cueline.tools.definition import Tool

_BUILT_IN_TOOL_MODULES = (Agent.__module__, sub_agents.__name__)


class SimulatedAgents:
    """Resolves the agent and tool names in a scenario, and applies the scenario to each agent.

    Args:
        clock: The clock of the simulation.
        scenario: The scenario to apply.
        application_agent: The application's first agent, or None to build the agents from `scenario`.
        create_providers: Returns the LLM and the TTS for an agent name. It is called once per name.

    Raises:
        ScenarioError: An agent is invalid, or `scenario` refers to an unknown agent or tool.
    """

    def __init__(
        self,
        clock: Clock,
        scenario: Scenario,
        application_agent: Agent | None,
        create_providers: Callable[[str], tuple[LLM, TTS]],
    ) -> None:
        self._clock = clock
        self._scenario = scenario
        self.on_enter_runs: list[OnEnterRun] = []
        self._get_providers = functools.cache(create_providers)
        self._agents_by_name: dict[str, Agent] = {}  # `get_tool` reads this while the agents are built.
        self.script_runner = ToolScriptRunner(clock, self.get_agent)
        try:
            self._agents_by_name = self._collect_agents(application_agent)
        except (TypeError, ValueError) as error:
            raise ScenarioError(str(error)) from None
        self.first_agent = application_agent or self._agents_by_name[DEFAULT_AGENT_NAME]
        for name in scenario.get_referenced_agent_names():
            self.get_agent(name)
        for name in scenario.get_referenced_tool_names():
            self.get_tool(name)

    def get_agent(self, name: str) -> Agent:
        """Return the agent named `name`, or raise `ScenarioError`."""
        if name not in self._agents_by_name:
            raise ScenarioError(
                f"there is no agent `{name}`; the agents are {', '.join(self._agents_by_name)}"
            )
        return self._agents_by_name[name]

    def get_tool(self, name: str) -> Tool:
        """Return the scenario's or an agent's tool named `name`, or raise `ScenarioError`."""
        if name in self._scenario.tools:
            return self.script_runner.build_tool(name, self._scenario.tools[name])
        for agent in self._agents_by_name.values():
            if name in agent.toolbox:
                return agent.toolbox[name]
        raise ScenarioError(f"no agent has a tool `{name}`")

    def apply_scenario(self, agent: Agent) -> Agent:
        """Return a copy of `agent` with the scenario's providers, settings and tool stubs.

        The session calls this for every agent that it activates, including handoff targets and sub-agents.
        """
        scenario = self._scenario
        llm, tts = self._get_providers(agent.name or DEFAULT_AGENT_NAME)
        greeting = agent.greeting
        if agent is self.first_agent and scenario.greeting is not None:
            greeting = scenario.greeting
        allows_side_effects = scenario.real_tools == "all"
        return dataclasses.replace(
            agent,
            tools=[self._stub_tool_if_needed(tool) for tool in agent.all_tools],
            handoffs=(),
            llm=llm,
            tts=tts,
            greeting=greeting,
            settings=scenario.override_settings(agent.settings),
            on_enter=self._record_hook_runs(agent.on_enter) if allows_side_effects else None,
            on_turn=agent.on_turn if allows_side_effects else None,
            prepare=None if scenario.real_tools == "none" else agent.prepare,
        )

    def _record_hook_runs(self, hook: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
        """Wrap an asynchronous `hook`, so that each of its runs is added to `on_enter_runs`."""
        if hook is None or not inspect.iscoroutinefunction(hook):
            return hook

        @functools.wraps(hook)
        async def run_hook(session: Any) -> Any:
            run = OnEnterRun(self._clock.now())
            self.on_enter_runs.append(run)
            try:
                return await hook(session)
            finally:
                run.end_ms = self._clock.now()

        return run_hook

    def _stub_tool_if_needed(self, tool: Tool) -> Tool:
        if tool.name in self._scenario.stand_ins:
            return self.script_runner.stub_tool(tool, self._scenario.stand_ins[tool.name])
        is_built_in = getattr(tool.function, "__module__", None) in _BUILT_IN_TOOL_MODULES
        if is_built_in or self._scenario.allows_real_tool(tool.kind):
            return tool
        return self.script_runner.stub_tool(tool, ToolScript())

    def _collect_agents(self, application_agent: Agent | None) -> dict[str, Agent]:
        if application_agent:
            return {
                agent.name or DEFAULT_AGENT_NAME: agent for agent in application_agent.iter_reachable_agents()
            }
        scripts = {DEFAULT_AGENT_NAME: ScriptedAgent(), **self._scenario.agents}
        return {name: self._build_agent(name, script) for name, script in scripts.items()}

    def _build_agent(self, name: str, script: ScriptedAgent) -> Agent:
        tool_names = self._scenario.tools if script.tools is None else script.tools
        on_enter = (
            functools.partial(self.script_runner.run_hook, script.on_enter) if script.on_enter else None
        )
        return Agent(
            name=name,
            instructions=script.instructions,
            greeting=script.greeting,
            tools=[self.get_tool(tool_name) for tool_name in tool_names],
            handoffs=lambda: [self.get_agent(agent_name) for agent_name in script.handoffs],
            settings=self._scenario.override_settings(Settings()),
            on_enter=on_enter,
            shape=functools.partial(_replace_substrings, script.shape) if script.shape else None,
        )


def _replace_substrings(replacements: Mapping[str, str], text: str) -> str:
    for substring, replacement in replacements.items():
        text = text.replace(substring, replacement)
    return text
