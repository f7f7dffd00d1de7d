"""Which intervals a final covers, for STTs with no segment numbers. All times are in ms."""

import asyncio
import re

import pytest

from cueline import Agent, Transcript, tool
from cueline.simulator import run_virtual
from cueline.simulator.fakes import SILENT_FRAME, SPEECH_FRAME, build_tool_call
from tests.support.manual_session import open_session


class PayingLLM:
    """Pays the last amount that the caller has named, once."""

    async def generate(self, request):
        await asyncio.sleep(0.1)
        text = " ".join(message.content for message in request.messages if message.role == "user")
        amounts = re.findall(r"fifty|fifteen|15", text)
        has_paid = any(message.status == "done" for message in request.messages)
        yield (
            build_tool_call("pay", amount=50 if amounts[-1] == "fifty" else 15)
            if amounts and not has_paid
            else "Okay."
        )


def make_final(text, **fields):
    return Transcript(text, final=True, **fields)


def run_session(voice_intervals, timed_transcripts, stall=(0, 0), duration_ms=25_000):
    """Return each payment as (amount, time in ms), and the caller's messages."""
    payments = []

    async def run():
        @tool
        async def pay(amount: int) -> None:
            payments.append((amount, transport.now()))

        async with open_session(Agent(tools=[pay]), llm=PayingLLM()) as (session, transport):
            loop = asyncio.get_running_loop()
            for time_ms, transcript in timed_transcripts:
                loop.call_later(time_ms / 1000, transport.stt.send_transcript, transcript)
            buffered_frames = []
            for time_ms in range(0, duration_ms, 20):
                await asyncio.sleep(0.02)
                is_voiced = any(start <= time_ms < end for start, end in voice_intervals)
                buffered_frames.append(SPEECH_FRAME if is_voiced else SILENT_FRAME)
                while buffered_frames and not stall[0] <= time_ms < stall[1]:
                    transport.send_input(buffered_frames.pop(0))
        return [message.content for message in session.history if message.role == "user"]

    return payments, run_virtual(run())


PAY_FIFTY_TEXT = "Pay fifty dollars."
CORRECTION_TEXT = "No, fifteen."
REQUEST_TEXT = "Pay fifteen dollars to the gas company, please."
INTERVALS_WITH_PAUSE = [(500, 2500), (2760, 3160)]


@pytest.mark.parametrize(
    ("transcripts", "expected_delay_ms"),
    [
        ([(3500, make_final(REQUEST_TEXT, lag_ms=400))], 700),
        ([(600, Transcript("", segment=0, pending=True)), (3500, make_final(REQUEST_TEXT, segment=0))], 700),
        (
            [(600, Transcript("", segment=0, pending=True)), (23_160, make_final(REQUEST_TEXT, segment=0))],
            20_100,
        ),
        ([(800, Transcript("pay")), (3300, Transcript(REQUEST_TEXT)), (3500, make_final(REQUEST_TEXT))], 700),
        (
            [(1500, Transcript("pay")), (3400, Transcript(REQUEST_TEXT)), (3500, make_final(REQUEST_TEXT))],
            1400,
        ),
    ],
    ids=["lag", "pending", "pending and slow", "prompt interims", "slow interims"],
)
def test_one_final_covers_two_speech_intervals_immediately_only_on_evidence(transcripts, expected_delay_ms):
    payments, _ = run_session(INTERVALS_WITH_PAUSE, transcripts)
    assert payments == [(15, 3160 + expected_delay_ms)]


def test_timeout_does_not_start_a_write_if_the_second_speech_interval_may_lack_its_final():
    payments, _ = run_session(INTERVALS_WITH_PAUSE, [(3500, make_final(REQUEST_TEXT))])
    assert payments == []


def test_one_final_covers_two_speech_intervals_after_the_stt_has_been_seen_to_merge_them():
    repetition = [(start_ms + 14_000, end_ms + 14_000) for start_ms, end_ms in INTERVALS_WITH_PAUSE]
    transcripts = [(3500, make_final(REQUEST_TEXT)), (17_500, make_final(REQUEST_TEXT))]
    payments, _ = run_session(INTERVALS_WITH_PAUSE + repetition, transcripts)
    assert payments == [(15, 17_160 + 6000)]


def test_stt_that_keeps_reporting_a_pending_segment_is_awaited_without_limit():
    heartbeats = [(time_ms, Transcript("", segment=0, pending=True)) for time_ms in range(600, 90_000, 2000)]
    transcripts = [*heartbeats, (90_000, make_final(REQUEST_TEXT, segment=0))]
    payments, _ = run_session(INTERVALS_WITH_PAUSE, transcripts, duration_ms=95_000)
    assert payments == [(15, 90_100)]


CORRECTION_CASES = {
    "two late finals for one interval": (
        [(500, 1700), (1860, 2500)],
        [(2600, make_final(PAY_FIFTY_TEXT)), (3400, make_final(CORRECTION_TEXT))],
    ),
    "two late finals with lag": (
        [(500, 1700), (1860, 2500)],
        [(2600, make_final(PAY_FIFTY_TEXT, lag_ms=900)), (6400, make_final(CORRECTION_TEXT, lag_ms=3900))],
    ),
    "final just before the voice stops": (
        [(500, 2700)],
        [(2600, make_final(PAY_FIFTY_TEXT)), (3600, make_final(CORRECTION_TEXT))],
    ),
    "empty final for the silence before": (
        [(500, 1500), (2100, 2700)],
        [(2400, make_final(PAY_FIFTY_TEXT)), (2900, make_final("")), (3600, make_final(CORRECTION_TEXT))],
    ),
    "duplicate final during the correction": (
        [(500, 1500), (1900, 2900)],
        [
            (1700, make_final(PAY_FIFTY_TEXT)),
            (3000, make_final(PAY_FIFTY_TEXT)),
            (4200, make_final(CORRECTION_TEXT)),
        ],
    ),
    "final is reformatted and late": (
        [(500, 1600), (1960, 3000)],
        [
            (1700, Transcript("pay fifteen dollars")),
            (2050, make_final("Pay $15")),
            (3200, make_final("to the bank.")),
        ],
    ),
    "final for only the start of the interim": (
        [(500, 1900)],
        [
            (2000, Transcript(f"{PAY_FIFTY_TEXT} {CORRECTION_TEXT}")),
            (2100, make_final(PAY_FIFTY_TEXT)),
            (3500, make_final(CORRECTION_TEXT)),
        ],
    ),
    "retracted hesitation": (
        [(500, 800), (1500, 2600)],
        [(900, Transcript("uh")), (1200, make_final("")), (2900, make_final("Pay fifteen dollars."))],
    ),
}


@pytest.mark.parametrize("case", CORRECTION_CASES)
def test_write_uses_the_callers_last_amount(case):
    payments, _ = run_session(*CORRECTION_CASES[case])
    assert [amount for amount, _ in payments] == [15]


LOST_FINAL_CASES = {
    "lost correction between two transcribed intervals": (
        [(0, 900), (1200, 3000), (3400, 4600)],
        [
            (1050, make_final(PAY_FIFTY_TEXT)),
            (3900, Transcript("to")),
            (4700, Transcript("to the gas company")),
            (4750, make_final("To the gas company.")),
        ],
    ),
    "late final and lost correction": ([(500, 1500), (1900, 2600)], [(2700, make_final(PAY_FIFTY_TEXT))]),
    "lost correction and a backchannel after the refusal": (
        [(500, 1500), (1900, 2600), (9500, 9800)],
        [(1700, make_final(PAY_FIFTY_TEXT)), (9950, make_final("Okay."))],
    ),
    "retracted interim": ([(500, 1500)], [(1600, Transcript(PAY_FIFTY_TEXT)), (1700, make_final(""))]),
    "lost correction and a prompt": (
        [(500, 1500), (1900, 2600), (6000, 6400)],
        [(1700, make_final(PAY_FIFTY_TEXT)), (6600, make_final("Hello?", lag_ms=200))],
    ),
    "lost correction and a prompt with interims": (
        [(500, 1500), (1900, 2600), (7000, 8200)],
        [
            (1700, make_final(PAY_FIFTY_TEXT)),
            (8300, Transcript("are you there")),
            (8400, make_final("Are you there?")),
        ],
    ),
}


@pytest.mark.parametrize("case", LOST_FINAL_CASES)
def test_write_does_not_start_while_speech_has_no_final(case):
    assert run_session(*LOST_FINAL_CASES[case])[0] == []


def test_final_of_speech_that_the_vad_missed_does_not_release_a_write():
    transcripts = [(3000, make_final(PAY_FIFTY_TEXT)), (4900, make_final(CORRECTION_TEXT))]
    payments, _ = run_session([(1400, 1900)], transcripts)
    assert [amount for amount, _ in payments] == [15]


def test_final_that_was_credited_to_a_covered_speech_interval_does_not_refuse_later_writes():
    voice_intervals = [(500, 5500), (6000, 9500)]
    transcripts = [
        (5650, make_final("Well, hello there.")),
        (7000, make_final("")),
        (9650, make_final(PAY_FIFTY_TEXT)),
    ]
    payments, _ = run_session(voice_intervals, transcripts)
    assert [amount for amount, _ in payments] == [50]


def test_network_stall_in_mid_utterance_does_not_start_a_write():
    transcripts = [(2100, make_final(PAY_FIFTY_TEXT)), (3500, make_final(CORRECTION_TEXT))]
    payments, _ = run_session([(500, 3300)], transcripts, stall=(1500, 3000))
    assert [amount for amount, _ in payments] == [15]


def test_repeated_digit_group_from_a_slow_stt_is_kept():
    groups = ["nine eight seven six", "four two four two", "four two four two"]
    transcripts = [(2600 + 1340 * index, make_final(group)) for index, group in enumerate(groups)]
    _, user_texts = run_session([(500, 1700), (1840, 3040), (3180, 4380)], transcripts)
    assert " ".join(user_texts) == " ".join(groups)


def test_repeated_answer_in_a_burst_of_frames_is_kept():
    transcripts = [(1100, make_final("Yes.")), (4400, make_final("Yes."))]
    assert run_session([(500, 900), (3500, 3900)], transcripts, stall=(3400, 4100))[1] == ["Yes.", "Yes."]
