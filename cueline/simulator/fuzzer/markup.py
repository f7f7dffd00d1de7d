"""Adds markup to the LLM's text: some that must not be spoken, and some content that resembles it."""

from msgspec.structs import replace

from cueline.simulator.fuzzer.rng import SeededRandom
from cueline.simulator.scenario import Scenario

_TEMPLATES_BY_FAULT_NAME = {
    "reasoning_block": (
        "<think>\nhidden{n} hiddenplan{n}.\n</think>\n{text}",
        "<thinking>hidden{n}, hiddenplan{n}?</thinking> {text}",
        "{text} <think>hidden{n}. hiddenplan{n}.</think>",
    ),
    "tool_call_text": (
        '<tool_call> {"name": "hidden{n}", "arguments": {"hiddenkey": "hiddenvalue{n}"}} </tool_call> {text}',
        '{text}\n<tool_call>\n{"name": "hidden{n}", "arguments": {}}\n</tool_call>',
    ),
    "ssml_tag": (
        'S{n} t{n} u{n} v{n} w{n} x{n} <break time="1s" /> y{n}. {text}',
        'S{n} <emphasis level="strong">t{n}</emphasis> u{n}. {text}',
    ),
    "expression_tag": ("[sympathetic] {text}", "S{n} [laughs] t{n}. {text}"),
    "numbered_menu": ("Menu{n}.\n1. Billing{n}\n2. Repairs{n}\n{text}",),
    "star_code": ("Dial{n} *67 first{n}. {text}",),
}
"""The keys are the fault names in the report. `{text}` is the original reply."""


def add_markup(rng: SeededRandom, scenario: Scenario) -> Scenario:
    """Wrap some of the LLM's replies in two kinds of markup, or return `scenario` unchanged."""
    if not rng.draw_bool(0.2):
        return scenario
    templates = [
        template
        for name in rng.sample([*_TEMPLATES_BY_FAULT_NAME], 2)
        for template in _TEMPLATES_BY_FAULT_NAME[name]
    ]
    delta_chars = rng.draw_one_of(None, None, 3, 7)  # short deltas split a tag

    def wrap_text(text: str) -> str:
        return rng.choice(templates).replace("{text}", text) if text and rng.draw_bool(0.6) else text

    rules = (
        replace(
            rule, say=wrap_text(rule.say), then=rule.then and wrap_text(rule.then), delta_chars=delta_chars
        )
        for rule in scenario.model
    )
    return replace(scenario, model=tuple(rules))
