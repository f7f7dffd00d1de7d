import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cueline.providers._output.filter import OutputFilter

TOOL_NAMES = ("book", "get_hours")
ARGUMENTS = '{"day": "Fri}day \\" it\'s"}'
JSON_TOOL_CALL = f'{{"name": "book", "arguments": {ARGUMENTS}}}'

REASONING_BLOCKS = [
    "<think>\nSecret.\n</think>\n",
    "<think></think>",
    "<think>\n<think>Secret.</think>",
    "<Thinking>Secret < 5 <b>secret</b></Thinking>",
    "<thinking>Secret <reflection>secret</reflection> secret</thinking>",
    '<reasoning effort="low">Secret.</reasoning>',
    f"<think>I could write <tool_call>{JSON_TOOL_CALL}</tool_call></think>",
    "<seed:think>Secret.</seed:think>",
    "<scratchpad>Secret.</scratchpad>",
    "[THINK]Secret.[/THINK]",
    "◁think▷Secret.◁/think▷",
    "```thinking\nSecret.\n```",
    "<|begin_of_thought|>Secret.<|end_of_thought|>",
    "<|START_THINKING|>Secret.<|END_THINKING|><|START_RESPONSE|>",
    "<|channel>thought\nSecret.<channel|>",
    "<|channel|>analysis<|message|>Secret.<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|start|>assistant<|channel|>analysis<|message|>Secret.<|channel|>final<|message|>",
]
TOOL_CALLS = [
    f"<tool_call>\n{JSON_TOOL_CALL}\n</tool_call>",
    "<tool_call><function=book><parameter=day>Friday</parameter></function></tool_call>",
    f"<function=book>{ARGUMENTS}</function>",
    f"<function=book{ARGUMENTS}</function>",
    '<function_calls><invoke name="book"><parameter name="day">Friday</parameter></invoke></function_calls>',
    '<minimax:tool_call><invoke name="book"></invoke></minimax:tool_call>',
    '<invoke name="book"/>',
    f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>book<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    '<｜DSML｜function_calls><｜DSML｜invoke name="book"></｜DSML｜invoke></｜DSML｜function_calls>',
    f"<|tool_calls_section_begin|>functions.book:0{ARGUMENTS}<|tool_calls_section_end|>",
    f"<|python_tag|>{JSON_TOOL_CALL}<|eom_id|>",
    f"<|START_ACTION|>[{JSON_TOOL_CALL}]<|END_ACTION|>",
    "<|tool_call>call:book{day:Friday}<tool_call|>",
    "<start_function_call>call:book{day:<escape>Friday<escape>}<end_function_call>",
    f"<|channel|>commentary to=functions.book <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    '```tool_code\nprint(book(day="Friday"))\n```',
    f"```json\n{JSON_TOOL_CALL}\n```\n",
    JSON_TOOL_CALL,
    f"[ {JSON_TOOL_CALL}, {JSON_TOOL_CALL} ]",
    '{\n  "parameters": {"day": "Friday"},\n  "name": "misspelled"\n}',
    "{'name': 'get_hours'}",
    '{"tool_calls": [{"id": "1"}]}',
    '[book(day="Friday"), get_hours()]',
    'book(day="Fri)day")',
    "functions.get_hours()",
    f"book{ARGUMENTS}",
]
UNCLOSED_TOOL_CALLS = [
    f"[TOOL_CALLS] [{JSON_TOOL_CALL}]",
    f"[TOOL_CALLS]book[ARGS]{ARGUMENTS}",
    f"<|tool_call|>[{JSON_TOOL_CALL}]",
    '<tool_call>{"name": "bo',
    "<tool_call",
    '{"a <function=book>Friday</function>',
    '{"name": "book", "argum',
    "<|start|>assistant to=functions.book",
]
ORDINARY_TEXTS = [
    "I think 3 < 5, and a<b.",
    "I can book (or cancel) your book(s), so bring a book",
    "analysis takes a day.",
    'Wait <break time="1s"/> here, or write to <tools@example.com>.',
    "See [our site](https://example.com) or [1], {name}, `code` and <action>.",
    'The record is {"name": "Ann", "age": 3}.',
    'It ends with {"a',
    "It ends with <thin",
]


def filter_deltas(deltas, **options):
    output_filter = OutputFilter(TOOL_NAMES, **options)
    text = "".join(map(output_filter.feed, deltas)) + output_filter.finish()
    return text, output_filter.has_tool_call, output_filter.text_after_tool_call


def filter_text(text):
    """Filter `text` as one delta and as one delta per character, and return the common result."""
    result = filter_deltas([text])
    assert filter_deltas(text) == result
    output, has_tool_call, text_after_tool_call = result
    return " ".join(output.split()), has_tool_call, text_after_tool_call.strip()


@pytest.mark.parametrize("block", REASONING_BLOCKS)
def test_reasoning_is_removed(block):
    assert filter_text(f"{block}We open at ten.") == ("We open at ten.", False, "")
    assert filter_text(f"Yes. {block}At ten.<|im_end|>") == ("Yes. At ten.", False, "")


@pytest.mark.parametrize("opener", ["<think>", "[THINK]", "<|channel|>analysis<|message|>", "<|channel>"])
def test_unclosed_reasoning_is_removed(opener):
    assert filter_text(f"Yes. {opener}Secret. More") == ("Yes.", False, "")


def test_harmony_without_special_tokens_is_filtered():
    assert filter_text("analysisSecret.assistantfinalAt ten.") == ("At ten.", False, "")
    assert filter_text(f"analysisSecret.assistantcommentary to=functions.book json{ARGUMENTS}") == (
        "",
        True,
        "",
    )


@pytest.mark.parametrize("tool_call", TOOL_CALLS)
def test_tool_call_is_removed_and_later_text_is_withheld(tool_call):
    assert filter_text(tool_call) == ("", True, "")
    assert filter_text(f"One moment. {tool_call} It is booked.") == ("One moment.", True, "It is booked.")


@pytest.mark.parametrize("tool_call", UNCLOSED_TOOL_CALLS)
def test_unclosed_tool_call_is_removed(tool_call):
    assert filter_text(f"One moment. {tool_call}") == ("One moment.", True, "")


@pytest.mark.parametrize("text", ORDINARY_TEXTS)
def test_ordinary_text_is_unchanged(text):
    assert filter_text(text) == (text, False, "")


def test_ordinary_deltas_are_not_buffered():
    deltas = ["Sure", ",", " we", " open", " at", " 9", " <", " 10", " (", "or", " later", ")."]
    outputs = list(map(OutputFilter(TOOL_NAMES).feed, deltas))
    assert outputs == [*deltas[:6], " ", "< 10", *deltas[8:]]


def test_reasoning_with_only_a_closing_tag_is_removed():
    text = f"Secret {JSON_TOOL_CALL}.</think>At ten."
    assert filter_deltas([text]) == ("At ten.", False, "")
    assert filter_deltas(text, starts_in_reasoning=True) == ("At ten.", False, "")
    assert filter_deltas("At ten.", starts_in_reasoning=True) == ("At ten.", False, "")


@pytest.mark.parametrize(
    ("opener", "unit"), [("<think>", "a < "), ('{"a": ', "[1] "), ("", "<a"), ("", "[ ")]
)
def test_cost_is_linear_in_length(opener, unit):
    def measure_cost(repeat_count):
        start = time.process_time()
        filter_deltas([opener, *[unit] * repeat_count])
        return time.process_time() - start

    assert measure_cost(10_000) < 30 * measure_cost(1000) + 0.05


FRAGMENTS = [
    *REASONING_BLOCKS,
    *TOOL_CALLS,
    *ORDINARY_TEXTS,
    *" \n<>[]{}()`\"'\\|/=.a",
    *["book", "analysis", "assistantfinal", "<think>", "```", "json", "<|start|>", "<|message|>"] * 4,
]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.integers(2, 12))
def test_output_does_not_depend_on_delta_boundaries(text, delta_length):
    text = f"<think></think>{text}" if "</think>" in text or "/THINK" in text else text
    deltas = [text[start : start + delta_length] for start in range(0, len(text), delta_length)]
    assert filter_deltas([text]) == filter_deltas(text) == filter_deltas(deltas)
