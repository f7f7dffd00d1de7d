"""Endpointing, backchannels, echo and late transcripts."""

import pytest

from cueline import ENGLISH, SPANISH, Agent, Settings
from cueline.actors.text import normalize_words
from cueline.actors.turns.completeness import classify_completeness
from cueline.events import DraftDropped, Interrupted
from tests.support.scenarios import (
    BOOK_TOOL_CALL,
    CALL_BOOK_RULE,
    OPENING_HOURS_REPLY,
    REPORT_BOOKING_RULE,
    build_noise,
    build_utterance,
    filter_events,
    get_word_start_ms,
    run_scenario,
)

OPENING_HOURS_RULES = [{"if_caller": "open", "say": OPENING_HOURS_REPLY}]
OPENING_HOURS_QUESTION = build_utterance(500, "When are you open?")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("When are you open?", "finished"),
        ("What is it for?", "finished"),
        ("Room 204.", "finished"),
        ("My number is 415 555 0123.", "finished"),
        ("March 5, 1980.", "finished"),
        ("何時に開きますか？", "finished"),
        ("when are you open", "neutral"),
        ("I need Tuesday and", "trailing"),
        ("I need Tuesday and.", "trailing"),
        ("It was, um.", "trailing"),
        ("I would like to", "trailing"),
        ("Well...", "trailing"),
        ("My number is 415.", "trailing"),
        ("It's 415-555", "trailing"),
        ("four one five five five", "trailing"),
    ],
)
def test_completeness_is_classified_from_the_text(text, expected):
    assert classify_completeness(text, ENGLISH) == expected


@pytest.mark.parametrize(
    ("first_text", "second_text"),
    [("Yes, book it.", "yes book it"), ("3 p.m.", "3 PM"), ("It’s", "it's"), ("好的。", "好的")],
)
def test_formatting_does_not_change_normalised_words(first_text, second_text):
    assert normalize_words(first_text) == normalize_words(second_text)


@pytest.mark.parametrize(
    ("first_text", "second_text"),
    [("1.5", "15"), ("1.5", "1 5"), ("-5", "5"), (".5", "5"), ("$5", "5%"), ("कि", "की")],
)
def test_normalisation_keeps_meaningful_symbols(first_text, second_text):
    assert normalize_words(first_text) != normalize_words(second_text)


@pytest.mark.parametrize(
    ("text", "expected_delay_ms"),
    [("Tuesday at three.", 300), ("tuesday at three", 500), ("Tuesday and um", 2000)],
)
def test_endpointing_delay_depends_on_the_text(text, expected_delay_ms):
    # Verbatim text that is already synthesized starts to play as soon as the turn ends.
    result = run_scenario(build_utterance(500, text), app=[{"at": 1100, "say": "Noted."}])
    assert get_word_start_ms(result, "Noted") == 1400 + expected_delay_ms


def test_speech_after_a_trailing_pause_joins_the_turn():
    result = run_scenario(build_utterance(500, "My number is 415"), build_utterance(3200, "555 0123."))
    assert result.turns == ["My number is 415 555 0123."]


def test_requested_endpointing_delay_applies_to_one_turn():
    result = run_scenario(
        build_utterance(500, "Main Street."),
        build_utterance(3000, "Springfield."),
        build_utterance(10_000, "Thank you."),
        app=[{"at": 0, "wait_for_answer": 3000}],
    )
    assert result.turns == ["Main Street. Springfield.", "Thank you."]
    assert [word.start for word in result.heard if word.word == "Go"] == [6300, 11_170]


def test_draft_count_is_limited_and_dropped_drafts_are_reported():
    fragments = [build_utterance(500 + 1000 * index, f"item{index} and") for index in range(8)]
    result = run_scenario(*fragments, settings={"max_drafts": 3})
    assert len(result.turns) == 1
    assert len(result.requests) == 4
    dropped_events = filter_events(result, DraftDropped)
    assert [event.reason for event in dropped_events] == ["new words"] * 3
    assert sum(event.characters for event in dropped_events) == 3 * len("Go on.")


def test_corrected_final_produces_one_turn_and_one_write():
    result = run_scenario(
        build_utterance(500, "Book me for Thursday.", interim="book me for Tuesday", final_after=1500),
        tools={"book": {"returns": "zebra"}},
        model=[
            REPORT_BOOKING_RULE,
            {
                "if_caller": "thursday",
                "say": "Thursday, right.",
                "call": [{"tool": "book", "args": {"day": "Thursday"}}],
            },
            {"say": "Tuesday, right.", "call": [BOOK_TOOL_CALL]},
        ],
    )
    assert [run.args for run in result.runs] == [{"day": "Thursday"}]
    assert len(result.turns) == 1
    assert [message.content for message in result.history if message.role == "user"] == [
        "Book me for Thursday."
    ]


def test_late_final_with_the_same_text_only_updates_the_history():
    result = run_scenario(
        build_utterance(500, "When are you open?", final_after=3000),
        model=OPENING_HOURS_RULES,
        expect={"heard_once": [OPENING_HOURS_REPLY]},
    )
    assert result.history[0].content == "When are you open?"


def test_final_without_voice_activity_produces_one_turn_and_one_write():
    run_scenario(
        build_utterance(500, "Book me for Tuesday.", lasts=0),
        tools={"book": {}},
        model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE],
        expect={"runs": {"book": 1}, "turns": 1},
    )


def test_repeated_noise_delays_a_write_for_a_bounded_time():
    noise_bursts = [build_noise(1900 + 700 * index, 200) for index in range(20)]
    result = run_scenario(
        build_utterance(500, "Book me for Tuesday."),
        *noise_bursts,
        tools={"book": {}},
        model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE],
    )
    assert result.runs[0].start <= 2400 + 2000


def test_noise_delays_a_ready_reply_without_dropping_it():
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        build_noise(2200),
        model=OPENING_HOURS_RULES,
        expect={"heard_once": [OPENING_HOURS_REPLY], "max_requests": 2},
    )
    assert 2500 < result.heard[0].start <= 3100


@pytest.mark.parametrize("text", ["Mm-hm.", "Mhm", "Okay, thanks.", "Right, I see.", "Thank you so much."])
def test_playback_resumes_from_the_interrupted_word_after_a_backchannel(text):
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        build_utterance(4000, text, lasts=600),
        model=OPENING_HOURS_RULES,
        expect={"heard_once": [OPENING_HOURS_REPLY], "turns": 1},
    )
    interrupted_word_index = next(index for index, word in enumerate(result.heard) if word.cut)
    assert result.heard[interrupted_word_index].end == 4100
    assert result.heard[interrupted_word_index + 1].word == result.heard[interrupted_word_index].word
    assert result.heard[interrupted_word_index + 1].start <= 4600 + 600
    assert [message.content for message in result.history] == ["When are you open?", OPENING_HOURS_REPLY]


@pytest.mark.parametrize("text", ["No.", "Okay, but wait.", "I", "Yeah, Sunday?"])
def test_text_that_is_no_backchannel_interrupts(text):
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        build_utterance(4000, text),
        model=OPENING_HOURS_RULES,
        expect={"never_heard": ["Saturdays"]},
    )
    assert result.turns[1] == text


def test_backchannel_followed_by_more_speech_joins_the_turn():
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        build_utterance(4000, "Yes."),
        build_utterance(4500, "But on Friday?"),
        model=OPENING_HOURS_RULES,
    )
    assert result.turns[1] == "Yes. But on Friday?"


def test_backchannels_follow_the_language():
    agent = Agent(settings=Settings(language=SPANISH))
    run_scenario(
        OPENING_HOURS_QUESTION,
        build_utterance(4000, "Sí, claro."),
        agent=agent,
        model=OPENING_HOURS_RULES,
        expect={"turns": 1},
    )
    run_scenario(
        OPENING_HOURS_QUESTION,
        build_utterance(4000, "Sí, claro."),
        model=OPENING_HOURS_RULES,
        expect={"turns": 2},
    )


def test_after_two_noise_bursts_only_a_transcript_pauses_the_reply():
    noise_bursts = [build_noise(3000), build_noise(4500), build_noise(6000)]
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        *noise_bursts,
        build_utterance(7500, "Stop now."),
        model=OPENING_HOURS_RULES,
        expect={"sound": [[6150, 6300]], "turns": 2},
    )
    assert "closed" not in result.transcript


@pytest.mark.parametrize("echo", ["at nine on weekdays", "nine"])
def test_echo_starts_no_turn(echo):
    result = run_scenario(
        OPENING_HOURS_QUESTION,
        build_utterance(3200, echo),
        model=OPENING_HOURS_RULES,
        expect={"heard_once": [OPENING_HOURS_REPLY], "turns": 1},
    )
    assert len(filter_events(result, Interrupted)) == 1


def test_answer_may_repeat_words_of_the_question():
    model = [{"if_caller": "open", "say": "Would you like Tuesday morning or some other time?"}]
    assert (
        run_scenario(OPENING_HOURS_QUESTION, build_utterance(4500, "Tuesday morning."), model=model).turns[1]
        == "Tuesday morning."
    )


def test_yes_after_a_question_is_an_answer_even_while_a_tool_runs():
    run_scenario(
        build_utterance(500, "Book me for Tuesday."),
        build_utterance(5000, "Yes."),
        tools={"book": {"takes": 8000}},
        model=[
            REPORT_BOOKING_RULE,
            {"if_caller": "yes", "say": "Text sent."},
            {**CALL_BOOK_RULE, "say": "Want a text too?"},
        ],
        expect={"turns": 2, "heard_by": {"text sent": 6000}},
    )


def test_speech_with_no_transcript_gets_one_request_to_repeat():
    run_scenario(build_noise(500, 1200), expect={"heard_once": ["say it again"], "turns": 0})
    noise_bursts = [build_noise(500 + 10_000 * index, 1200) for index in range(6)]
    assert run_scenario(*noise_bursts, hang_up_at=60_000).transcript.count("say it again") == 3
    assert run_scenario(build_noise(500, 600)).heard == []


def test_close_stores_an_uncommitted_transcript():
    result = run_scenario(build_utterance(500, "Tell the doctor that"), hang_up_at=1900, expect={"turns": 0})
    assert [message.content for message in result.history] == ["Tell the doctor that"]


def test_typed_text_has_no_endpointing_delay():
    result = run_scenario(
        app=[{"at": 100, "text": "Book me."}], tools={"book": {}}, model=[REPORT_BOOKING_RULE, CALL_BOOK_RULE]
    )
    assert result.turns == ["Book me."]
    assert result.runs[0].start == 400


@pytest.mark.parametrize(
    ("reply", "start_ms", "text"),
    [
        ("Would you like Tuesday at three or Friday at four?", 5300, "Friday at four."),
        ("There is a fee and no refund, and that is that.", 3600, "No."),
        ("You can say cancel my order, or ask for a person to talk to.", 4000, "Cancel my order."),
    ],
)
def test_answer_or_objection_that_repeats_agent_text_is_not_echo(reply, start_ms, text):
    assert run_scenario(
        OPENING_HOURS_QUESTION, build_utterance(start_ms, text), model=[{"if_caller": "open", "say": reply}]
    ).turns[1:] == [text]


def test_question_stays_open_during_the_next_sentence():
    model = [{"if_caller": "open", "say": "Shall I book it? Just let me know."}]
    run_scenario(OPENING_HOURS_QUESTION, build_utterance(3700, "Yes."), model=model, expect={"turns": 2})


def test_question_closes_after_a_long_following_sentence():
    model = [REPORT_BOOKING_RULE, {**CALL_BOOK_RULE, "say": "Tuesday? Sure, I am booking that now."}]
    utterances = [build_utterance(500, "Book me for Tuesday."), build_utterance(7000, "Okay, thanks.")]
    run_scenario(*utterances, tools={"book": {"takes": 8000}}, model=model, expect={"turns": 1})


def test_yes_after_a_pause_joins_the_answer():
    model = [{"if_caller": "open", "say": "Shall I book it?"}]
    assert run_scenario(
        OPENING_HOURS_QUESTION,
        build_utterance(5000, "Let me see."),
        build_utterance(6260, "Yes."),
        model=model,
    ).turns[1:] == ["Let me see. Yes."]


def test_write_waits_for_a_correction_whose_transcript_is_slow():
    run_scenario(
        build_utterance(500, "Book me for Tuesday."),
        build_utterance(2000, "No, wait.", interim="", final_after=900),
        tools={"book": {}},
        model=[{"if_caller": "wait", "say": "Waiting."}, CALL_BOOK_RULE],
        expect={"runs": {"book": 0}, "turns": 1},
    )


def test_llm_is_notified_that_it_answered_a_misrecognized_transcript():
    model = [{"if_instructed": "misheard", "say": "Sorry, not Sunday."}, {"say": "Yes, all day."}]
    misrecognized_utterance = build_utterance(
        500, "Open on Sunday?", interim="open on monday", final_after=3000
    )
    assert run_scenario(misrecognized_utterance, model=model).transcript == "Yes, all day. Sorry, not Sunday."


@pytest.mark.parametrize(
    ("first_text", "expected_delay_ms"), [("Good morning to you.", 2000), ("Good morning to you", 620)]
)
def test_missing_terminal_punctuation_lengthens_the_delay_if_the_stt_punctuates(
    first_text, expected_delay_ms
):
    result = run_scenario(
        build_utterance(500, first_text),
        build_utterance(8000, "Please send the letter", interim_after="never"),
    )
    assert [word.start for word in result.heard if word.word == "Go"][1] == 9200 + expected_delay_ms
