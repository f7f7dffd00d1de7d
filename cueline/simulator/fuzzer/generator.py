"""Generates the scenario of a seed. The result is the same in every process."""

from msgspec.structs import replace

from cueline.agent import Agent
from cueline.messages.language import ENGLISH
from cueline.simulator.fuzzer.arguments import Schema
from cueline.simulator.fuzzer.dialogues import add_responses, generate_dialogue, prepend_utterances
from cueline.simulator.fuzzer.faults import generate_crashes, generate_faults
from cueline.simulator.fuzzer.features import (
    SUB_AGENT_NAME,
    add_agent_features,
    add_confirmation_answers,
    add_session_features,
)
from cueline.simulator.fuzzer.markup import add_markup
from cueline.simulator.fuzzer.model import ModelRuleGenerator
from cueline.simulator.fuzzer.results import vary_results
from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.fuzzer.tools import generate_tool_script, generate_tools
from cueline.simulator.fuzzer.transcripts import vary_delivery
from cueline.simulator.fuzzer.user import generate_actions, generate_utterances
from cueline.simulator.scenario import RealTools, Scenario, Utterance
from cueline.tools.definition import Tool

_ACTIVITY_AFTER_SPEECH_MS = 4000
"""How long after the last utterance an action, a fault or a crash may start."""
_DRAIN_MS = 40_000
"""How long the caller then stays connected, unless the scenario hangs up early."""


def generate_scenario(seed: int, agent: Agent | None = None, real_tools: RealTools = "reads") -> Scenario:
    """Return the scenario of `seed`.

    Args:
        seed: Determines every random choice.
        agent: The application's agent. If None, the agents and their tools are generated too.
        real_tools: Which of the tools of `agent` really run. The others get scripted results.
    """
    dialogue_rng = SeededRandom(seed, "dialogue")
    dialogue = generate_dialogue(dialogue_rng, can_add_tools=agent is None)
    language = agent.settings.language if agent else ENGLISH
    utterances = generate_utterances(SeededRandom(seed, "caller"), language)
    scenario = _generate_base_scenario(seed, prepend_utterances(dialogue_rng, dialogue, utterances))
    if agent:
        scenario = _add_application_agent(seed, scenario, agent, real_tools)
    else:
        scenario = _add_scripted_agent(seed, scenario)
    scenario = add_responses(dialogue, scenario)
    scenario = add_session_features(SeededRandom(seed, "surroundings"), scenario)
    scenario = add_markup(SeededRandom(seed, "markup"), scenario)
    scenario = vary_results(SeededRandom(seed, "results"), scenario)
    return vary_delivery(SeededRandom(seed, "delivery"), scenario)


def _generate_base_scenario(seed: int, utterances: tuple[Utterance, ...]) -> Scenario:
    rng = SeededRandom(seed, "call")
    activity_end_ms = utterances[-1].end_ms + _ACTIVITY_AFTER_SPEECH_MS
    has_journal = rng.draw_bool(0.3)
    if rng.draw_bool(0.3):
        hang_up_ms = rng.draw_ms(0, activity_end_ms + _ACTIVITY_AFTER_SPEECH_MS)
    else:
        hang_up_ms = activity_end_ms + _DRAIN_MS
    return Scenario(
        title=f"Seed {seed}",
        hang_up_at=hang_up_ms,
        order=rng.draw_optional(0.75, rng.randrange(1000)),
        segments=rng.draw_bool(0.8),
        journal=has_journal,
        caller=utterances,
        app=generate_actions(SeededRandom(seed, "app"), activity_end_ms),
        fault=generate_faults(SeededRandom(seed, "faults"), activity_end_ms, has_journal=has_journal),
        crash=generate_crashes(SeededRandom(seed, "crashes"), activity_end_ms),
    )


def _add_scripted_agent(seed: int, scenario: Scenario) -> Scenario:
    rng = SeededRandom(seed, "agent")
    scenario = replace(
        scenario,
        tools=generate_tools(rng),
        greeting=rng.draw_optional(0.3, rng.draw_one_of("Hello there.", "Hello there. How may we help?")),
        settings={"openers": ["Well now."]} if rng.draw_bool(0.1) else {},
    )
    scenario = add_agent_features(SeededRandom(seed, "features"), scenario)
    schemas = {name: _build_enum_schema("what", f"{name}-one", f"{name}-two") for name in scenario.tools}
    for agent in scenario.agents.values():
        schemas |= {f"transfer_to_{target_name}": {"type": "object"} for target_name in agent.handoffs}
    cancellable_names = [name for name, tool in scenario.tools.items() if tool.cancellable]
    rules = ModelRuleGenerator(SeededRandom(seed, "model"), schemas, cancellable_names).generate_rules()
    if SUB_AGENT_NAME in scenario.agents:
        exit_schemas = {"finish": _build_enum_schema("value", "ana", "bo"), "give_up": {"type": "object"}}
        generator = ModelRuleGenerator(SeededRandom(seed, "clerk"), exit_schemas, cancellable_names=[])
        rules = (*generator.generate_agent_rules(SUB_AGENT_NAME), *rules)
    return replace(scenario, model=rules)


def _build_enum_schema(parameter_name: str, *values: str) -> Schema:
    return {"type": "object", "properties": {parameter_name: {"enum": values}}, "required": [parameter_name]}


def _add_application_agent(seed: int, scenario: Scenario, agent: Agent, real_tools: RealTools) -> Scenario:
    rng = SeededRandom(seed, "agent")
    reachable_agents = [*agent.iter_reachable_agents()]
    all_tools = [tool for reachable in reachable_agents for tool in reachable.all_tools]
    declared_tools = [
        tool for reachable in reachable_agents for tool in reachable.tools if isinstance(tool, Tool)
    ]
    scenario = replace(scenario, real_tools=real_tools)
    if any(tool.confirm for tool in declared_tools):
        scenario = add_confirmation_answers(rng, scenario)
    stubs = {
        tool.name: generate_tool_script(rng)
        for tool in declared_tools
        if not scenario.allows_real_tool(tool.kind)
    }
    schemas = {tool.name: tool.signature.schema for tool in all_tools}
    cancellable_names = [tool.name for tool in all_tools if tool.cancellable]
    rules = ModelRuleGenerator(SeededRandom(seed, "model"), schemas, cancellable_names).generate_rules()
    return replace(scenario, stand_ins=stubs, model=rules)
