"""Adds optional features to a generated scenario, such as handoffs, confirmation and DTMF input."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from cueline.simulator.checker.record import DEFAULT_AGENT_NAME
from cueline.simulator.fuzzer.dialogues import CARD_NUMBERS
from cueline.simulator.fuzzer.faults import generate_fault
from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.fuzzer.tools import generate_tool
from cueline.simulator.scenario import (
    AgentUpdate,
    ApplicationAction,
    DtmfInput,
    HookScript,
    Scenario,
    ScriptedAgent,
    Utterance,
)

_Feature = Callable[[SeededRandom, Scenario], Scenario]

SUB_AGENT_NAME = "clerk"
"""The name of the agent that runs the sub-dialogues."""
_SHAPE_REPLACEMENTS = {"ggg": "gee gee gee", "Exact": "Precise", "c1": "see one", "moment": "mo ment"}
_CONFIRMATION_ANSWERS = (
    "Yes.",
    "Yes.",
    "Yes.",
    "Yes please.",
    "Yes, tuesday.",
    "Okay, friday.",
    "No.",
    "Yes?",
    "Yes, but wrong.",
    "Yes, actually make it friday.",
)
_MAX_TIME_AFTER_SPEECH_MS = 5000


def add_session_features(rng: SeededRandom, scenario: Scenario) -> Scenario:
    """Add a random subset of the features that work with any agent, including an application's own."""
    probabilities: dict[_Feature, float] = {
        _add_dtmf_input: 0.12,
        _add_idle_timeouts: 0.15,
        _add_end_call_actions: 0.1,
        _add_context_limit: 0.1,
    }
    return _add_random_features(rng, scenario, probabilities)


def add_agent_features(rng: SeededRandom, scenario: Scenario) -> Scenario:
    """Add a random subset of the features that need scripted agents and tools."""
    probabilities: dict[_Feature, float] = {
        _add_end_call_tool: 0.15,
        _add_confirmation: 0.2,
        _add_dtmf_prompt: 0.1,
        _add_handoffs: 0.25,
        _add_sub_dialogue: 0.12,
        _add_agent_update: 0.08,
        _add_shape_hook: 0.1,
    }
    return _add_random_features(rng, scenario, probabilities)


def add_confirmation_answers(rng: SeededRandom, scenario: Scenario) -> Scenario:
    """Insert an answer after most utterances, at about the time when a confirmation prompt would end."""
    utterances: list[Utterance] = []
    offset_ms = 0
    for utterance in scenario.caller:
        utterances.append(replace(utterance, at=utterance.at + offset_ms))
        if utterance.says and rng.draw_bool(0.7):
            gap_ms = rng.draw_one_of(
                rng.draw_ms(1500, 3500), rng.draw_ms(3000, 5000), rng.draw_ms(4000, 8000)
            )
            answer = replace(
                utterance,
                at=utterances[-1].end_ms + gap_ms,
                says=rng.choice(_CONFIRMATION_ANSWERS),
                lasts=None,
                interim_words=rng.draw_optional(0.2, 1),
            )
            utterances.append(answer)
            offset_ms = answer.end_ms - utterance.end_ms
    return replace(scenario, caller=tuple(utterances), hang_up_at=(scenario.hang_up_at or 0) + offset_ms)


def _add_random_features(
    rng: SeededRandom, scenario: Scenario, probabilities: dict[_Feature, float]
) -> Scenario:
    multiplier = rng.draw_one_of(0, 1, 1, 3)  # some scenarios get no feature, and some get many
    for add_feature, probability in probabilities.items():
        if rng.draw_bool(probability * multiplier):
            scenario = add_feature(rng, scenario)
    return scenario


def _draw_time(rng: SeededRandom, scenario: Scenario) -> int:
    return rng.draw_ms(0, scenario.caller[-1].end_ms + _MAX_TIME_AFTER_SPEECH_MS)


def _update_settings(scenario: Scenario, **settings: object) -> Scenario:
    return replace(scenario, settings=scenario.settings | settings)


def _append_action(scenario: Scenario, action: ApplicationAction) -> Scenario:
    return replace(scenario, app=(*scenario.app, action))


def _update_tool(scenario: Scenario, tool_name: str, **changes: Any) -> Scenario:
    tool = replace(scenario.tools[tool_name], **changes)
    return replace(scenario, tools=scenario.tools | {tool_name: tool})


def _draw_side_effect_tool_name(rng: SeededRandom, scenario: Scenario) -> str:
    tools = scenario.tools.items()
    return rng.choice([name for name, tool in tools if not (tool.read_only or tool.hang_up or tool.transfer)])


def _add_key_presses(rng: SeededRandom, scenario: Scenario) -> Scenario:
    presses = (
        DtmfInput(
            at=_draw_time(rng, scenario),
            press=rng.draw_one_of("7", "#", "73#", "48213", "95062#", rng.choice(CARD_NUMBERS)),
            every=rng.draw_one_of(0, 200, 200, 900),
        )
        for _ in range(rng.draw_one_of(1, 2, 3))
    )
    return replace(scenario, keys=(*scenario.keys, *presses))


def _add_dtmf_input(rng: SeededRandom, scenario: Scenario) -> Scenario:
    scenario = _add_key_presses(rng, scenario)
    return _update_settings(scenario, private_keys=rng.draw_bool(0.4), keys_interrupt=rng.draw_bool(0.8))


def _add_dtmf_prompt(rng: SeededRandom, scenario: Scenario) -> Scenario:
    digit_count = rng.draw_optional(0.5, 5)
    is_private = rng.draw_bool(0.8)
    scenario = _add_key_presses(rng, scenario)
    tool_name = _draw_side_effect_tool_name(rng, scenario)
    return _update_tool(
        scenario, tool_name, keypad="Press{n} keys{n}.", digits=digit_count, private=is_private
    )


def _add_idle_timeouts(rng: SeededRandom, scenario: Scenario) -> Scenario:
    both_names = ["idle_prompt_ms", "idle_hang_up_ms"]
    setting_names = rng.draw_one_of(["idle_prompt_ms"], ["idle_hang_up_ms"], both_names, both_names)
    return _update_settings(
        scenario, **{name: rng.draw_one_of(500, 1000, 2000, 5000) for name in setting_names}
    )


def _add_context_limit(rng: SeededRandom, scenario: Scenario) -> Scenario:
    """Also repeat all the utterances, so that the history is long enough to exceed the limit."""
    offset_ms = scenario.caller[-1].end_ms + rng.draw_ms(1000, 6000)
    repetitions = (replace(utterance, at=utterance.at + offset_ms) for utterance in scenario.caller)
    hang_up_ms = (scenario.hang_up_at or 0) + offset_ms
    scenario = replace(scenario, caller=(*scenario.caller, *repetitions), hang_up_at=hang_up_ms)
    return _update_settings(scenario, context_chars=rng.draw_one_of(0, 100, 200, 500))


def _generate_end_call_fields(rng: SeededRandom, goodbye: str) -> dict[str, Any]:
    fields: dict[str, Any] = rng.draw_one_of(
        {"hang_up": True}, {"hang_up": True}, {"transfer": "+15550100"}, {"transfer": "+15550199"}
    )
    return {**fields, "goodbye": rng.draw_one_of(goodbye, goodbye, goodbye, "", None)}


def _add_optional_transport_fault(rng: SeededRandom, scenario: Scenario) -> Scenario:
    if not rng.draw_bool(0.4):
        return scenario
    fault = replace(generate_fault(rng, "line", max_start_ms=0), to=rng.draw_one_of(8000, 60_000))
    return replace(scenario, fault=(*scenario.fault, fault))


def _add_end_call_actions(rng: SeededRandom, scenario: Scenario) -> Scenario:
    for index in range(rng.draw_one_of(1, 1, 2)):
        fields = _generate_end_call_fields(rng, f"Farewell{index} friend{index}. Ciao{index}.")
        action = ApplicationAction(at=_draw_time(rng, scenario), interruptible=rng.draw_bool(0.7), **fields)
        scenario = _append_action(scenario, action)
    return _add_optional_transport_fault(rng, scenario)


def _add_end_call_tool(rng: SeededRandom, scenario: Scenario) -> Scenario:
    tool = generate_tool(rng, "leave")
    tool = replace(tool, repeatable=rng.draw_bool(0.7), **_generate_end_call_fields(rng, "Bye{n} now{n}."))
    has_result = rng.draw_bool(0.4)
    if not has_result:
        tool = replace(tool, returns=None, verbatim=None, takes=0)
    return _add_optional_transport_fault(rng, replace(scenario, tools=scenario.tools | {"leave": tool}))


def _add_confirmation(rng: SeededRandom, scenario: Scenario) -> Scenario:
    tool_names = [name for name, tool in scenario.tools.items() if not tool.read_only and rng.draw_bool(0.85)]
    for tool_name in tool_names:
        scenario = _update_tool(
            scenario, tool_name, confirm=rng.draw_one_of("{what} wanted?", "{what} wanted.")
        )
    return add_confirmation_answers(rng, scenario)


def _generate_agent(rng: SeededRandom, scenario: Scenario, agent_name: str) -> ScriptedAgent:
    hook = HookScript(
        takes=rng.draw_one_of(0, 0, rng.draw_ms(1, 3000), "forever"),
        says=rng.draw_optional(0.4, "Enter{n} here{n}."),
        replies=rng.draw_optional(0.4, "Introduce yourself."),
    )
    return ScriptedAgent(
        instructions=f"You are {agent_name}.",
        greeting=rng.draw_one_of("", f"{agent_name}greets {agent_name}warmly."),
        tools=rng.draw_optional(0.4, tuple(tool_name for tool_name in scenario.tools if rng.draw_bool(0.5))),
        on_enter=rng.draw_optional(0.3, hook),
    )


def _add_handoffs(rng: SeededRandom, scenario: Scenario) -> Scenario:
    target_names = ["billing", "sales"] if rng.draw_bool(0.3) else ["billing"]
    agents = {DEFAULT_AGENT_NAME: ScriptedAgent(instructions="You are main.")}
    agents |= {name: _generate_agent(rng, scenario, name) for name in target_names}
    for name, agent in agents.items():
        handoffs = tuple(other_name for other_name in agents if other_name != name and rng.draw_bool(0.5))
        agents[name] = replace(agent, handoffs=handoffs)
    scenario = replace(scenario, agents=agents)
    if rng.draw_bool(0.7):
        tool_name = _draw_side_effect_tool_name(rng, scenario)
        result = rng.draw_optional(0.5, scenario.tools[tool_name].returns)
        scenario = _update_tool(scenario, tool_name, hand_off=rng.choice(target_names), returns=result)
    if rng.draw_bool(0.35):
        action = ApplicationAction(at=_draw_time(rng, scenario), hand_off=rng.choice([*agents]))
        scenario = _append_action(scenario, action)
    return scenario


def _add_sub_dialogue(rng: SeededRandom, scenario: Scenario) -> Scenario:
    for tool_name in sorted({"book", _draw_side_effect_tool_name(rng, scenario)}):
        scenario = _update_tool(scenario, tool_name, asks=SUB_AGENT_NAME)
    sub_agent = _generate_agent(rng, scenario, SUB_AGENT_NAME)
    keeps_tools = rng.draw_bool(0.3)
    if not keeps_tools:
        sub_agent = replace(sub_agent, tools=())
    return replace(scenario, agents=scenario.agents | {SUB_AGENT_NAME: sub_agent})


def _add_agent_update(rng: SeededRandom, scenario: Scenario) -> Scenario:
    tool_names = rng.draw_optional(0.5, tuple(name for name in scenario.tools if rng.draw_bool(0.6)))
    update = AgentUpdate(instructions="Hurry.", tools=tool_names)
    return _append_action(scenario, ApplicationAction(at=_draw_time(rng, scenario), update=update))


def _add_shape_hook(rng: SeededRandom, scenario: Scenario) -> Scenario:
    agents = {DEFAULT_AGENT_NAME: ScriptedAgent(), **scenario.agents}
    agent_name = rng.choice([*agents])
    agents[agent_name] = replace(agents[agent_name], shape=_SHAPE_REPLACEMENTS)
    return replace(scenario, agents=agents)
