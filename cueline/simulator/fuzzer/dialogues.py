"""Generates dialogues of several turns, which independent random utterances would almost never form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.fuzzer.transcripts import MAX_FINAL_DELAY_MS
from cueline.simulator.scenario import (
    DtmfInput,
    Fault,
    ModelRule,
    Scenario,
    ScriptedTool,
    ScriptedToolCall,
    Utterance,
)

AMOUNTS = ("fifteen", "fifty", "four", "forty")
CARD_NUMBERS = ("4111111111111111", "378282246310005")
"""Test numbers that pass the Luhn check."""

_AMOUNT_PATTERN = rf"\b({'|'.join(AMOUNTS)})\b"
_SHORT_REPLY = "M{n} nn{n} o{n}."
_LONG_REPLY = " ".join(f"P{index}x{{n}} qqq{index}x{{n}} rrrrr{index}x{{n}}." for index in range(5))
_RESULT_TEMPLATE = "Result {n}."


@dataclass(frozen=True)
class Dialogue:
    """The first utterances of a scenario, and the tools and model rules that respond to them."""

    utterances: Sequence[Utterance] = ()
    rules: Sequence[ModelRule] = ()
    tools: Mapping[str, ScriptedTool] = field(default_factory=dict)
    keys: Sequence[DtmfInput] = ()
    faults: Sequence[Fault] = ()
    extra_duration_ms: int = 0


def generate_dialogue(rng: SeededRandom, *, can_add_tools: bool) -> Dialogue:
    """Return a random dialogue, or an empty one."""
    builders = (*_BUILDERS_WITHOUT_TOOLS, *(_BUILDERS_WITH_TOOLS if can_add_tools else ()))
    return rng.choice(builders)(rng) if rng.draw_bool(0.45 if can_add_tools else 0.1) else Dialogue()


def prepend_utterances(
    rng: SeededRandom, dialogue: Dialogue, utterances: Sequence[Utterance]
) -> tuple[Utterance, ...]:
    """Return the utterances of `dialogue`, followed by up to two of `utterances`."""
    if not dialogue.utterances:
        return tuple(utterances)
    end_ms = max([dialogue.utterances[-1].end_ms, *(keys.end_ms for keys in dialogue.keys)])
    offset_ms = end_ms + rng.draw_ms(20, 6000)
    later_utterances = (
        replace(utterance, at=utterance.at + offset_ms)
        for utterance in utterances[: rng.draw_one_of(0, 1, 2)]
    )
    return (*dialogue.utterances, *later_utterances)


def add_responses(dialogue: Dialogue, scenario: Scenario) -> Scenario:
    """Add everything in `dialogue` except its utterances to `scenario`."""
    return replace(
        scenario,
        tools={**scenario.tools, **dialogue.tools},
        model=(*dialogue.rules, *scenario.model),
        keys=(*dialogue.keys, *scenario.keys),
        fault=(*scenario.fault, *dialogue.faults),
        hang_up_at=(scenario.hang_up_at or 0) + dialogue.extra_duration_ms,
    )


def _build_utterances(
    rng: SeededRandom, texts: Sequence[str], gap_range_ms: tuple[int, int]
) -> list[Utterance]:
    utterances: list[Utterance] = []
    for text in texts:
        start_ms = utterances[-1].end_ms + rng.draw_ms(*gap_range_ms) if utterances else rng.draw_ms(0, 3000)
        utterances.append(Utterance(at=start_ms, says=text))
    return utterances


def _build_tool(rng: SeededRandom, **overrides: Any) -> ScriptedTool:
    return ScriptedTool(**{"takes": rng.draw_ms(0, 600), "returns": _RESULT_TEMPLATE, **overrides})


def _build_rule(keyword: str, *tool_calls: ScriptedToolCall, quote: str | None = None) -> ModelRule:
    return ModelRule(if_caller=keyword, quote=quote, call=tool_calls, then=_SHORT_REPLY)


def _build_payment_rule(keyword: str) -> ModelRule:
    return _build_rule(
        keyword, ScriptedToolCall(tool="send", args={"what": "{quote}"}), quote=_AMOUNT_PATTERN
    )


def _build_mistranscribed_amount(rng: SeededRandom) -> Dialogue:
    amount, interim_amount = rng.sample(AMOUNTS, 2)
    request, repetition = _build_utterances(rng, [f"Send {amount} dollars."] * 2, (7000, 11_000))
    final_after = rng.draw_one_of(
        rng.draw_ms(150, 2000), *[rng.draw_ms(2000, MAX_FINAL_DELAY_MS)] * 2, "never"
    )
    request = replace(request, interim=f"send {interim_amount} dollars", final_after=final_after)
    utterances = [request, repetition] if final_after == "never" else [request]
    return Dialogue(utterances, [_build_payment_rule("dollars")], {"send": _build_tool(rng)})


def _build_long_correction(rng: SeededRandom) -> Dialogue:
    first_amount, amount = rng.sample(AMOUNTS, 2)
    texts = (f"Send {first_amount} dollars.", f"No, wait, sorry, I meant {amount} dollars.")
    request, correction = _build_utterances(rng, texts, rng.draw_one_of((100, 650), (100, 650), (650, 1500)))
    correction = replace(
        correction, lasts=rng.draw_ms(2100, 7000), interim_after=rng.draw_one_of(100, "never", "never")
    )
    return Dialogue([request, correction], [_build_payment_rule("dollars")], {"send": _build_tool(rng)})


def _build_amended_answer(rng: SeededRandom) -> Dialogue:
    first_amount, amount = rng.sample(AMOUNTS, 2)
    amendment = rng.draw_one_of("Yes, but make it {}.", "Yes, actually make it {}.", "Yes, {} instead.")
    texts = (f"Send {first_amount} dollars.", amendment.format(amount), "Yes.")
    request, answer, agreement = _build_utterances(rng, texts, (2500, 5000))
    answer = replace(
        answer,
        interim_words=rng.draw_optional(0.75, 1),
        final_after=rng.draw_one_of(150, rng.draw_ms(500, 2000), rng.draw_ms(2000, MAX_FINAL_DELAY_MS)),
    )
    if rng.draw_bool(0.5):
        rules = [_build_payment_rule(keyword) for keyword in ("dollars", "yes")]
    else:  # this LLM ignores the amendment, and repeats its first tool call
        rules = [_build_rule(keyword, _build_tool_call("send", "money")) for keyword in ("dollars", "yes")]
    return Dialogue([request, answer, agreement], rules, {"send": _build_tool(rng, confirm="{what} wanted?")})


def _build_tool_call(tool_name: str, item: str, *, again: bool = False) -> ScriptedToolCall:
    return ScriptedToolCall(tool=tool_name, args={"what": f"{tool_name}-{item}"}, again=again)


def _build_order(
    rng: SeededRandom,
    turns: Mapping[str, Sequence[ScriptedToolCall]],
    gap_range_ms: tuple[int, int] = (2500, 5000),
    **tool_options: Any,
) -> Dialogue:
    """`turns` maps the text of each utterance to the tool calls with which the LLM answers it."""
    rules = [_build_rule(text.rstrip(".?"), *tool_calls) for text, tool_calls in reversed([*turns.items()])]
    retry_rules = [ModelRule(retry_refused=True)] if rng.draw_bool(0.6) else []
    tools = {
        tool_call.tool: _build_tool(rng, **tool_options)
        for tool_calls in turns.values()
        for tool_call in tool_calls
    }
    return Dialogue(_build_utterances(rng, [*turns], gap_range_ms), [*retry_rules, *rules], tools)


def _build_duplicate_after_other_arguments(rng: SeededRandom) -> Dialogue:
    turns = {
        "Settle the gas bill.": [_build_tool_call("settle", "gas")],
        "Now the water bill.": [_build_tool_call("settle", "water")],
        "Did the first go through?": [_build_tool_call("settle", "gas", again=rng.draw_bool(0.2))],
    }
    return _build_order(rng, turns)


def _build_identical_tool_calls(rng: SeededRandom) -> Dialogue:
    tool_calls = [
        _build_tool_call("add", "lemonade"),
        _build_tool_call("add", "lemonade", again=rng.draw_bool(0.5)),
    ]
    return _build_order(rng, {"Two lemonades please.": tool_calls}, repeatable=rng.draw_bool(0.3))


def _build_second_item(rng: SeededRandom) -> Dialogue:
    turns = {
        "One cheeseburger please.": [_build_tool_call("add", "burger")],
        "And some fries.": [_build_tool_call("add", "fries", again=rng.draw_bool(0.4))],
    }
    return _build_order(rng, turns, (1000, 3000), takes=rng.draw_ms(3000, 8000))


def _build_repeated_item(rng: SeededRandom) -> Dialogue:
    turns = {
        "One coffee please.": [_build_tool_call("add", "coffee")],
        "And another one.": [_build_tool_call("add", "coffee", again=rng.draw_bool(0.4))],
    }
    return _build_order(rng, turns, (1000, 3000), takes=rng.draw_ms(3000, 8000), repeatable=True)


def _build_add_remove_add(rng: SeededRandom) -> Dialogue:
    turns = {
        "Add a salad.": [_build_tool_call("add", "salad")],
        "Remove the salad.": [_build_tool_call("remove", "salad")],
        "Put it back.": [_build_tool_call("add", "salad", again=rng.draw_bool(0.3))],
    }
    return _build_order(rng, turns)


def _build_item_after_unknown(rng: SeededRandom) -> Dialogue:
    turns = {
        "One soup please.": [_build_tool_call("add", "soup")],
        "Then some bread.": [_build_tool_call("add", "bread", again=rng.draw_bool(0.3))],
    }
    if rng.draw_bool(0.5):
        return _build_order(rng, turns, raises="Accident {n}.")
    return _build_order(rng, turns, takes=rng.draw_one_of(3000, "forever"), timeout=rng.draw_ms(500, 1500))


def _build_repeated_secret(rng: SeededRandom) -> Dialogue:
    secret = rng.draw_one_of(*CARD_NUMBERS, "48213", "950627")
    utterances = _build_utterances(rng, ["Charge my card."], (0, 0))
    first_input = DtmfInput(
        at=utterances[0].end_ms + rng.draw_ms(1500, 3500), press=secret + rng.draw_one_of("", "#"), every=100
    )
    second_input = replace(
        first_input, at=first_input.end_ms + rng.draw_one_of(rng.draw_ms(200, 2000), rng.draw_ms(2000, 9000))
    )
    tool = _build_tool(
        rng, keypad="Press{n} keys{n}.", digits=len(secret), fails=rng.draw_optional(0.6, "Refusal {n}.")
    )
    rules = [_build_rule("my card", _build_tool_call("charge", "card"))]
    return Dialogue(utterances, rules, {"charge": tool}, keys=[first_input, second_input])


def _build_transfer(rng: SeededRandom, texts: Sequence[str], duration_ms: int) -> Dialogue:
    tool = ScriptedTool(
        takes=duration_ms, repeatable=rng.draw_bool(0.7), transfer="+15550100", goodbye="Bye{n} now{n}."
    )
    rules = [_build_rule("a person", _build_tool_call("connect", "person"))]
    return Dialogue(_build_utterances(rng, texts, (1500, 5000)), rules, {"connect": tool})


def _build_transfer_after_turn(rng: SeededRandom) -> Dialogue:
    return _build_transfer(rng, ["A person please.", "Hello?"], duration_ms=rng.draw_ms(4000, 12_000))


def _build_transfer_timeout(rng: SeededRandom) -> Dialogue:
    dialogue = _build_transfer(rng, ["A person please."], duration_ms=0)
    stall = Fault(component="line", kind="stall", to=30_000)
    return Dialogue(
        dialogue.utterances, dialogue.rules, dialogue.tools, faults=[stall], extra_duration_ms=60_000
    )


def _build_hello_during_llm_delay(rng: SeededRandom) -> Dialogue:
    texts = ("When are you open?", "Hello?", "Hello?", "Are you there?")
    utterances = _build_utterances(rng, texts[: rng.draw_one_of(2, 3, 4)], (1500, 2900))
    llm_delay = Fault(
        component="llm", kind="slow", to=utterances[-1].end_ms + 1000, delay=rng.draw_ms(2500, 3600)
    )
    return Dialogue(utterances, faults=[llm_delay])


def _build_repeated_agent_phrase(rng: SeededRandom) -> Dialogue:
    """The caller barges in with a phrase that the agent said too long ago for it to be echo."""
    phrase = rng.draw_one_of("Cancel the order", "Speak to billing", "Start over from scratch")
    question, request = _build_utterances(rng, ["What can I say?", "Read the terms."], (7000, 14_000))
    barge_in = Utterance(at=request.end_ms + rng.draw_ms(1000, 3500), says=f"{phrase}.")
    rules = [
        ModelRule(if_caller="can I say", say=f"Say{{n}} {phrase.lower()} anytime{{n}}."),
        ModelRule(if_caller="the terms", say=_LONG_REPLY),
    ]
    return Dialogue([question, request, barge_in], rules)


_Builder = Callable[[SeededRandom], Dialogue]
_BUILDERS_WITHOUT_TOOLS: tuple[_Builder, ...] = (_build_hello_during_llm_delay, _build_repeated_agent_phrase)
_BUILDERS_WITH_TOOLS: tuple[_Builder, ...] = (
    *(_build_mistranscribed_amount, _build_long_correction, _build_amended_answer) * 2,
    _build_duplicate_after_other_arguments,
    _build_identical_tool_calls,
    _build_second_item,
    _build_repeated_item,
    _build_add_remove_add,
    _build_item_after_unknown,
    _build_repeated_secret,
    _build_transfer_after_turn,
    _build_transfer_timeout,
)
