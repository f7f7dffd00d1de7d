"""Resent finals, transports that stop sending frames, silent STTs, and the events for discarded input."""

import asyncio

import pytest

from cueline import Transcript
from cueline.events import ErrorOccurred, InputDiscarded
from cueline.simulator import run_virtual
from cueline.simulator.fakes import FRAME_MS, SILENT_FRAME, SPEECH_FRAME, FakeSTT
from tests.support.manual_session import collect_events, open_session, use_virtual_time
from tests.support.scenarios import (
    OPENING_HOURS_REPLY,
    build_noise,
    build_utterance,
    filter_events,
    get_word_start_ms,
    run_scenario,
)

OPENING_HOURS_QUESTION = build_utterance(500, "When are you open?")
OPENING_HOURS_RULES = [{"if_caller": "open", "say": OPENING_HOURS_REPLY}]


def get_user_texts(messages):
    return [message.content for message in messages if message.role == "user"]


@pytest.mark.parametrize(("segments", "new_segment"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("resend_delay_ms", [0, 60, 1500, 8000])
def test_duplicate_final_counts_once(resend_delay_ms, segments, new_segment):
    resent_utterance = {
        **OPENING_HOURS_QUESTION,
        "resend": {"after": resend_delay_ms, "new_segment": new_segment},
    }
    result = run_scenario(
        resent_utterance,
        model=OPENING_HOURS_RULES,
        segments=segments,
        expect={"heard_once": [OPENING_HOURS_REPLY]},
    )
    assert get_user_texts(result.history) == ["When are you open?"]
    assert filter_events(result, InputDiscarded) == [InputDiscarded("When are you open?", "duplicate")]


def test_closing_final_that_restates_the_turn_counts_once():
    last_utterance = build_utterance(1560, "is six two nine.", resend={"utterances": 2})
    result = run_scenario(build_utterance(500, "My parcel code"), last_utterance, segments=False)
    assert get_user_texts(result.history) == ["My parcel code is six two nine."]


@pytest.mark.parametrize(
    ("first_text", "second_text", "second_duration_ms", "expected"),
    [
        ("My parcel code", "My parcel code is six.", 600, "My parcel code is six."),
        ("One large pizza,", "one large pizza with ham.", 1500, "One large pizza, one large pizza with ham."),
        ("five five", "five five one two", 800, "five five five five one two"),
        ("No, no,", "No, no,", 600, "No, no, No, no,"),
    ],
    ids=["cumulative", "spoken in full", "dictated digits", "spoken twice"],
)
def test_final_with_new_audio_loses_only_a_cumulative_prefix(
    first_text, second_text, second_duration_ms, expected
):
    result = run_scenario(
        build_utterance(500, first_text, lasts=900),
        build_utterance(1700, second_text, lasts=second_duration_ms),
        segments=False,
    )
    assert get_user_texts(result.history) == [expected]


class EndpointingSTT(FakeSTT):
    """Emits a final after 700 ms of silent frames, and counts the bytes that it receives."""

    def __init__(self):
        super().__init__()
        self.silent_frame_count = None
        self.pushed_bytes = 0

    def push(self, frame, voiced):
        self.pushed_bytes += len(frame)
        if voiced:
            self.silent_frame_count = 0
        elif self.silent_frame_count is not None:
            self.silent_frame_count += 1
            if self.silent_frame_count * FRAME_MS == 700:
                self.send_transcript(Transcript("When are you open?", final=True))


@pytest.mark.parametrize("trailing_frame_count", [0, 5])
def test_transport_that_stops_sending_frames_counts_as_silent(trailing_frame_count):
    async def run_session():
        async with open_session(stt=EndpointingSTT()) as (_, transport):
            for frame in [SPEECH_FRAME] * 50 + [SILENT_FRAME] * trailing_frame_count:
                await asyncio.sleep(0.02)
                transport.send_input(frame)
            await asyncio.sleep(10)
        return transport.played_words[0].start

    assert run_virtual(run_session()) < 1000 + 1500


@use_virtual_time
async def test_transport_with_long_chunks_gets_no_inserted_silence():
    stt = EndpointingSTT()
    async with open_session(stt=stt) as (_, transport):
        for _ in range(6):
            await asyncio.sleep(0.5)
            transport.send_input(SPEECH_FRAME * 25)
        await asyncio.sleep(0.01)
        assert stt.pushed_bytes == 6 * 25 * len(SPEECH_FRAME)


class SilentSTT(FakeSTT):
    """Yields no transcript, and counts its connections."""

    def __init__(self):
        super().__init__()
        self.open_count = 0

    def open(self):
        self.open_count += 1
        return super().open()


@use_virtual_time
async def test_silent_stt_is_reconnected_and_then_replaced_without_losing_the_speech():
    primary_stt = SilentSTT()
    async with open_session(stt=[primary_stt, EndpointingSTT()]) as (session, transport):
        errors = collect_events(session, ErrorOccurred)
        await transport.send_speech(1500)
        await asyncio.sleep(7)
        assert primary_stt.open_count == 2
        assert errors == []
        await asyncio.sleep(10)
    assert [(error.source, "SilentSTT" in error.message) for error in errors] == [("stt", True)]
    assert get_user_texts(session.history) == ["When are you open?"]


@use_virtual_time
async def test_repeated_user_speech_does_not_postpone_the_fallback():
    async with open_session(stt=[SilentSTT(), EndpointingSTT()]) as (session, transport):
        for _ in range(4):
            await transport.send_speech(1200)
            await asyncio.sleep(3)
        assert get_user_texts(session.history)


@pytest.mark.parametrize(("noise_duration_ms", "expected_open_count"), [(400, 1), (1500, 3)])
def test_noise_that_the_stt_ignores_causes_no_error_phrase_and_bounded_reconnects(
    noise_duration_ms, expected_open_count
):
    async def run_session():
        stt = SilentSTT()
        async with open_session(stt=stt) as (_, transport):
            await transport.send_speech(noise_duration_ms)
            await asyncio.sleep(120)
        return stt.open_count, "trouble" in transport.played_text

    assert run_virtual(run_session()) == (expected_open_count, False)


@use_virtual_time
async def test_isolated_noise_bursts_do_not_replace_a_healthy_stt():
    stt = SilentSTT()
    async with open_session(stt=stt) as (_, transport):
        for _ in range(5):
            await transport.send_speech(400)
            await asyncio.sleep(10)
    assert stt.open_count == 1


@pytest.mark.parametrize(
    ("utterance", "expected"),
    [
        (build_utterance(4000, "Mm-hm."), InputDiscarded("Mm-hm.", "backchannel")),
        (build_utterance(3200, "at nine on weekdays"), InputDiscarded("at nine on weekdays", "echo")),
        (build_noise(4000), InputDiscarded("", "noise")),
        ({**build_noise(4000), "final_after": "never"}, InputDiscarded("", "noise")),
    ],
)
def test_input_that_starts_no_turn_produces_an_event(utterance, expected):
    assert filter_events(
        run_scenario(OPENING_HOURS_QUESTION, utterance, model=OPENING_HOURS_RULES), InputDiscarded
    ) == [expected]


@pytest.mark.parametrize("first_hello_ms", [2900, 4300])
def test_hello_during_agent_silence_does_not_restart_the_filler_timer(first_hello_ms):
    hello_utterances = [build_utterance(first_hello_ms + 2900 * index, "Hello?") for index in range(3)]
    result = run_scenario(
        OPENING_HOURS_QUESTION, *hello_utterances, fault=[{"in": "llm", "kind": "slow", "delay": 2600}]
    )
    assert get_word_start_ms(result, "One") == 2000 + 3000
