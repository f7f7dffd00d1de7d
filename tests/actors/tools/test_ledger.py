"""The tool call lifecycle: admission, retries, timeouts, cancellation and the tool step limit."""

import pytest

from cueline.events import CallChanged
from tests.support.scenarios import (
    BOOK_TOOL_CALL,
    CALL_BOOK_RULE,
    OPENING_HOURS_REPLY,
    REPORT_BOOKING_RULE,
    build_utterance,
    filter_events,
    get_tool_outputs,
    run_scenario,
)

BOOKING_REQUEST = build_utterance(500, "Book me for Tuesday.")
BOOK_FRIDAY_TOOL_CALL = {"tool": "book", "args": {"day": "Friday"}}
LOOKUP_TOOL_CALL = {"tool": "look", "args": {"day": "Tuesday"}}


def test_different_writes_in_one_batch_both_run():
    run_scenario(
        BOOKING_REQUEST,
        tools={"book": {}},
        model=[REPORT_BOOKING_RULE, {"call": [BOOK_TOOL_CALL, BOOK_FRIDAY_TOOL_CALL]}],
        expect={"runs": {"book": 2}},
    )


def test_duplicate_detection_compares_validated_arguments():
    equivalent_arguments = ['{"a": 1, "b": {"x": 2, "y": 3}}', '{"b":{"y":3,"x":2.0},"a":1,"again":false}']
    model = [
        {"if_outcome": "book", "count": 2, "say": "Done."},
        {"if_outcome": "book", "call": [{"tool": "book", "args": equivalent_arguments[1]}]},
        {"call": [{"tool": "book", "args": equivalent_arguments[0]}]},
    ]
    result = run_scenario(
        BOOKING_REQUEST, tools={"book": {"returns": "zebra"}}, model=model, expect={"runs": {"book": 1}}
    )
    refusal = get_tool_outputs(result.history)[1]
    assert refusal.startswith("NOT run")
    assert "zebra" in refusal
    assert '"again": true' in refusal


def test_llm_that_ignores_the_refusal_gets_a_request_without_tool_calls():
    result = run_scenario(
        BOOKING_REQUEST,
        tools={"book": {}},
        model=[CALL_BOOK_RULE, REPORT_BOOKING_RULE],
        expect={"runs": {"book": 1}},
    )
    assert [record.request.may_call for record in result.requests[-2:]] == [True, False]
    assert len(get_tool_outputs(result.history)) == 3


def test_failed_write_can_be_retried():
    model = [{"if_outcome": "book", "count": 2, "say": "It is full."}, CALL_BOOK_RULE]
    result = run_scenario(
        BOOKING_REQUEST, tools={"book": {"fails": "full"}}, model=model, expect={"runs": {"book": 2}}
    )
    assert get_tool_outputs(result.history) == ["Failed: full"] * 2


def test_unexpected_exception_makes_the_result_unknown_and_is_only_logged(log):
    model = [{"if_outcome": "book", "count": 2, "say": "I am not sure."}, CALL_BOOK_RULE]
    result = run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"raises": "password hunter2"}},
        model=model,
        expect={"runs": {"book": 1}},
    )
    assert "unknown" in get_tool_outputs(result.history)[0]
    assert b"hunter2" not in result.encode_json()
    assert "hunter2" not in repr(result.events)
    assert "hunter2" in "".join(log)


@pytest.mark.parametrize(("again", "expected_run_count"), [(False, 1), (True, 2)])
def test_write_with_other_arguments_after_an_unknown_result_needs_the_again_flag(again, expected_run_count):
    run_scenario(
        BOOKING_REQUEST,
        build_utterance(8000, "Try Friday."),
        tools={"book": {"raises": "timeout"}},
        model=[
            {"if_outcome": "book", "count": 2, "say": "Done."},
            {"if_caller": "friday", "call": [{**BOOK_FRIDAY_TOOL_CALL, "again": again}]},
            {"if_outcome": "book", "say": "Not sure."},
            CALL_BOOK_RULE,
        ],
        expect={"runs": {"book": expected_run_count}},
    )


def test_repeatable_tool_runs_each_time_unless_an_earlier_tool_call_is_running():
    add_tool_call = {"tool": "add", "args": {}}
    model = [
        {"if_outcome": "add", "count": 3, "say": "Three."},
        {"if_outcome": "add", "call": [add_tool_call]},
        {"call": [add_tool_call, add_tool_call]},
    ]
    run_scenario(
        BOOKING_REQUEST, tools={"add": {"repeatable": True}}, model=model, expect={"runs": {"add": 3}}
    )
    run_scenario(
        BOOKING_REQUEST,
        build_utterance(3000, "Is it in?"),
        tools={"add": {"repeatable": True, "takes": 6000}},
        model=[{"if_outcome": "add", "say": "Added."}, {"call": [add_tool_call]}],
        expect={"runs": {"add": 1}},
    )


def test_default_tool_timeout_is_thirty_seconds_with_fillers_meanwhile():
    result = run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"takes": "forever"}},
        model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE],
        hang_up_at=60_000,
    )
    assert result.requests[-1].start == result.runs[0].start + 30_000
    assert result.transcript.count("Thanks for waiting") >= 2


def test_read_that_times_out_is_cancelled_and_fails():
    model = [{"if_outcome": "look", "say": "No luck."}, {"call": [LOOKUP_TOOL_CALL]}]
    result = run_scenario(
        BOOKING_REQUEST, tools={"look": {"takes": "forever", "timeout": 1000, "read_only": True}}, model=model
    )
    assert result.runs[0].ending == "cancelled"
    assert get_tool_outputs(result.history)[0].startswith("Failed")


@pytest.mark.parametrize(
    ("invalid_tool_call", "expected_hint"),
    [
        ({"tool": "boook"}, "The tools are: book"),
        ({"tool": "book", "args": '{"day": '}, "JSON"),
        ({"tool": "book", "args": "[1]"}, "object"),
    ],
)
def test_invalid_tool_call_returns_a_hint_to_the_llm(invalid_tool_call, expected_hint):
    model = [
        {"if_output": "zebra", "say": "Booked."},
        {"if_output": expected_hint, "call": [BOOK_TOOL_CALL]},
        {"call": [invalid_tool_call]},
    ]
    run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"returns": "zebra"}},
        model=model,
        expect={"runs": {"book": 1}, "heard_once": ["booked"]},
    )


def test_tool_loop_ends_after_five_steps():
    model = [{"call": [{"tool": "add"}]}, {"say": "Enough."}]
    run_scenario(
        BOOKING_REQUEST,
        tools={"add": {"repeatable": True}},
        model=model,
        expect={"runs": {"add": 5}, "heard_once": ["enough"]},
    )


def test_interruption_drops_a_tool_call_of_a_later_tool_step():
    run_scenario(
        BOOKING_REQUEST,
        build_utterance(4000, "No, stop."),
        tools={"hold": {"takes": 200}, "book": {"after_speech": True}},
        model=[
            {"if_caller": "stop", "say": "Stopped."},
            {"if_outcome": "hold", "say": OPENING_HOURS_REPLY, "call": [BOOK_TOOL_CALL]},
            {"call": [{"tool": "hold"}]},
        ],
        expect={"runs": {"hold": 1, "book": 0}},
    )


def test_after_speech_tool_starts_when_the_last_word_has_played():
    result = run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"after_speech": True}},
        model=[REPORT_BOOKING_RULE, {**CALL_BOOK_RULE, "say": OPENING_HOURS_REPLY}],
    )
    assert result.runs[0].start == next(word.end for word in result.heard if word.word == "closed.")


def test_progress_reaches_the_llm_and_is_not_stored():
    run_scenario(
        BOOKING_REQUEST,
        build_utterance(3000, "How far along?"),
        tools={"book": {"takes": 9000, "progress": "half way"}},
        model=[REPORT_BOOKING_RULE, {"if_output": "half way", "say": "Nearly there."}, CALL_BOOK_RULE],
        expect={"heard_in_order": ["nearly there", "zebra"], "history_lacks": ["half way"]},
    )


@pytest.mark.parametrize(("cancellable", "expected_ending"), [(True, "cancelled"), (False, "returned")])
def test_llm_can_stop_only_a_cancellable_tool(cancellable, expected_ending):
    result = run_scenario(
        BOOKING_REQUEST,
        build_utterance(3000, "Never mind, stop."),
        tools={"book": {"takes": 9000, "cancellable": cancellable}, "other": {"cancellable": True}},
        model=[
            {"if_outcome": "stop_tool", "say": "Noted."},
            {"if_caller": "stop", "call": [{"tool": "stop_tool", "args": {"name": "book"}}]},
            CALL_BOOK_RULE,
        ],
    )
    assert result.runs[0].ending == expected_ending
    assert result.transcript.count("Noted") == (1 if cancellable else 2)


def test_write_that_exceeds_the_close_timeout_has_an_unknown_result(log):
    result = run_scenario(
        BOOKING_REQUEST, tools={"book": {"takes": "forever"}}, model=[CALL_BOOK_RULE], hang_up_at=3000
    )
    assert result.runs[0].end == 13_000
    assert "Call simulated: the outcome of book is unknown" in "".join(log)
    assert "unknown" in get_tool_outputs(result.history)[0]


@pytest.mark.parametrize("after_speech", [False, True])
def test_tool_call_generated_after_its_preamble_has_played_still_runs(after_speech):
    run_scenario(
        BOOKING_REQUEST,
        tools={"book": {"after_speech": after_speech}},
        model=[REPORT_BOOKING_RULE, {"say": "Sure!", "call": [BOOK_TOOL_CALL]}],
        fault=[{"in": "llm", "kind": "stall", "to": 2000, "after": 1}],
        expect={"runs": {"book": 1}, "heard_once": ["sure", "zebra"]},
    )


def test_failed_reply_does_not_reset_tool_step_count():
    model = [{"call": [{"tool": "add"}]}, {"say": ""}]
    tools = {"add": {"repeatable": True}}
    expect = {"runs": {"add": 5}, "heard_once": ["having trouble"]}
    run_scenario(BOOKING_REQUEST, tools=tools, model=model, hang_up_at=90_000, expect=expect)


def test_too_deeply_nested_arguments_do_not_close_the_session():
    nested_arguments = '{"a":' + "[" * 600 + "]" * 600 + "}"
    model = [{"if_outcome": "book", "say": "Sorry."}, {"call": [{"tool": "book", "args": nested_arguments}]}]
    assert run_scenario(BOOKING_REQUEST, tools={"book": {}}, model=model).transcript == "Sorry."


def test_dropped_tool_call_is_shown_to_the_llm_and_gets_no_reply():
    result = run_scenario(
        BOOKING_REQUEST,
        build_utterance(3200, "No wait, stop that."),
        tools={"book": {"after_speech": True}},
        model=[{"if_caller": "stop", "say": "Stopped."}, {**CALL_BOOK_RULE, "say": OPENING_HOURS_REPLY}],
        expect={"runs": {"book": 0}, "heard_once": ["stopped"]},
    )
    (reason,) = get_tool_outputs(result.requests[-1].request.messages)
    assert reason.startswith("NOT run: it was dropped, because the agent was interrupted")
    assert filter_events(result, CallChanged)[-1].record.output == reason


def test_forbidden_tool_call_with_text_is_refused_and_gets_no_reply():
    result = run_scenario(
        BOOKING_REQUEST,
        tools={"add": {"repeatable": True}},
        settings={"max_rounds": 1},
        model=[{"say": "Adding.", "call": [{"tool": "add"}], "stubborn": True}],
        expect={"runs": {"add": 1}},
    )
    assert result.transcript == "Adding. Adding."
    assert filter_events(result, CallChanged)[-1].record.state == "refused"
    assert "limit on tool steps" in get_tool_outputs(result.history)[-1]
