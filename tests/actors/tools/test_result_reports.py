"""How tool results are reported to the user, by an LLM reply or as verbatim text."""

import pytest

from tests.support.scenarios import (
    BOOK_TOOL_CALL,
    CALL_BOOK_RULE,
    OPENING_HOURS_REPLY,
    REPORT_BOOKING_RULE,
    build_utterance,
    get_tool_outputs,
    run_scenario,
)

BOOKING_REQUEST = build_utterance(500, "Book me for Tuesday.")


def test_late_result_replaces_unknown_and_is_reported():
    result = run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"takes": 9000, "timeout": 2000, "returns": "zebra"}},
        model=[{"if_output": "unknown", "say": "Unconfirmed."}, REPORT_BOOKING_RULE, CALL_BOOK_RULE],
        expect={"heard_once": ["unconfirmed", "zebra"], "heard_in_order": ["unconfirmed", "zebra"]},
    )
    assert get_tool_outputs(result.history) == ["zebra"]


def test_result_stays_unreported_after_an_interrupted_reply():
    result = run_scenario(
        BOOKING_REQUEST,
        build_utterance(3400, "Wait, what?"),
        build_utterance(12_000, "Goodbye then."),
        tools={"book": {"takes": 200}},
        model=[
            {"if_untold": "book", "say": "As I said, zebra."},
            {"if_caller": "goodbye", "say": "Bye."},
            REPORT_BOOKING_RULE,
            CALL_BOOK_RULE,
        ],
    )
    assert result.transcript.endswith("As I said, zebra. Bye.")
    assert get_tool_outputs(result.history) == ["Done."]


def test_result_during_a_reply_truncates_it_at_the_sentence_end():
    result = run_scenario(
        BOOKING_REQUEST,
        build_utterance(3000, "When are you open?"),
        tools={"book": {"ends_at": 6000}},
        model=[REPORT_BOOKING_RULE, {"if_caller": "open", "say": OPENING_HOURS_REPLY}, CALL_BOOK_RULE],
    )
    assert result.transcript == "We open at nine on weekdays and close at six. You are booked, code zebra."
    assert not any(word.cut for word in result.heard)
    assert "Saturdays" not in repr(result.requests[-1].request)


def test_result_of_a_replys_own_tool_call_does_not_truncate_it():
    result = run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"takes": 100}},
        model=[REPORT_BOOKING_RULE, {**CALL_BOOK_RULE, "say": OPENING_HOURS_REPLY}],
    )
    assert result.transcript == f"{OPENING_HOURS_REPLY} You are booked, code zebra."
    assert result.requests[-1].request.messages[1].content == OPENING_HOURS_REPLY


@pytest.mark.parametrize("read_only", [False, True])
def test_verbatim_result_replaces_the_llm_reply(read_only):
    tools = {"book": {"verbatim": "Booked for Tuesday.", "read_only": read_only}}
    result = run_scenario(BOOKING_REQUEST, tools=tools, model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE])
    assert result.transcript == "Booked for Tuesday."
    assert not any(get_tool_outputs(record.request.messages) for record in result.requests)


def test_verbatim_result_does_not_suppress_the_reply_to_a_question_or_another_result():
    run_scenario(
        BOOKING_REQUEST,
        build_utterance(3000, "When are you open?"),
        tools={"book": {"ends_at": 3500, "verbatim": "Booked."}},
        model=[{"if_caller": "open", "say": "At nine."}, CALL_BOOK_RULE],
        expect={"heard_once": ["booked at nine"]},
    )
    run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"verbatim": "Booked."}, "text": {}},
        model=[{"if_outcome": "text", "say": "Text sent."}, {"call": [BOOK_TOOL_CALL, {"tool": "text"}]}],
        expect={"heard_once": ["booked text sent"]},
    )


def test_empty_verbatim_result_suppresses_the_reply():
    result = run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"verbatim": ""}},
        model=[REPORT_BOOKING_RULE, {**CALL_BOOK_RULE, "say": "On screen."}],
    )
    assert result.transcript == "On screen."


@pytest.mark.parametrize(
    ("verbatim_text", "expected_transcript"), [("", "Booked."), ("All set.", "All set.")]
)
def test_tool_loop_that_ends_in_a_verbatim_result_gets_one_reply(verbatim_text, expected_transcript):
    model = [
        {"if_outcome": "show", "say": "Booked."},
        {"if_outcome": "book", "call": [{"tool": "show"}]},
        CALL_BOOK_RULE,
    ]
    result = run_scenario(
        BOOKING_REQUEST, tools={"book": {}, "show": {"verbatim": verbatim_text}}, model=model
    )
    assert result.transcript == expected_transcript


def test_late_result_does_not_repeat_the_verbatim_text_of_its_batch():
    run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"verbatim": "Code zebra."}, "text": {"takes": 9000, "timeout": 1000}},
        model=[
            {"if_outcome": "text", "say": "About the text."},
            {"call": [BOOK_TOOL_CALL, {"tool": "text"}]},
        ],
        expect={"heard_once": ["zebra"]},
    )


def test_reply_truncated_by_another_result_counts_as_reported():
    run_scenario(
        BOOKING_REQUEST,
        build_utterance(3000, "Text me too."),
        tools={"book": {"ends_at": 6000}, "text": {"ends_at": 7000}},
        model=[
            {"if_untold": "book", "say": "Code zebra."},
            {"if_outcome": "text", "say": "Text sent."},
            {"if_outcome": "book", "say": "You are booked, code zebra. The text is on its way."},
            {"if_caller": "text", "call": [{"tool": "text"}]},
            CALL_BOOK_RULE,
        ],
        expect={"heard_once": ["zebra", "text sent"], "never_heard": ["on its way"]},
    )
