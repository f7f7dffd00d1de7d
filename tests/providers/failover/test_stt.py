"""`ReconnectingSTT`: resent audio, segment numbers and the attempt limit."""

import asyncio

import pytest

from cueline import Settings, Transcript
from cueline.providers.failover.attempts import ProviderError
from cueline.providers.failover.stt import ReconnectingSTT
from cueline.simulator import run_virtual
from tests.providers.failover.support import REJECTED_FRAME, STALL, ScriptedProvider


def read_transcripts(providers, frames_by_time_s, transcript_count):
    async def run_stream():
        stream = ReconnectingSTT(providers, Settings()).open()
        for time_s, (frame, is_voiced) in frames_by_time_s.items():
            asyncio.get_running_loop().call_later(time_s, stream.push, frame, is_voiced)
        transcripts = stream.transcripts()
        return [await anext(transcripts) for _ in range(transcript_count)]

    return run_virtual(run_stream())


def test_new_stream_receives_unfinalized_audio_and_continues_segment_numbers():
    primary_stt = ScriptedProvider(
        [Transcript("One.", final=True, segment=0), Transcript("tw", segment=1), OSError()]
    )
    fallback_stt = ScriptedProvider(
        [Transcript("Two.", final=True, segment=0), Transcript("Three.", final=True, segment=1)]
    )
    frames = {0.2: (b"one", True), 0.4: (b"gap", False), 1.5: (b"two", True)}
    transcripts = read_transcripts([primary_stt, fallback_stt], frames, transcript_count=4)
    assert [transcript.segment for transcript in transcripts] == [0, 1, 1, 2]
    assert fallback_stt.frames_by_stream == [[b"two"]]


def test_speech_that_started_before_previous_final_is_resent_completely():
    second_utterance = [b"b"] * 10 + [b""] * 2 + [b"b"] * 10
    all_frames = [b"a"] * 10 + [b""] * 15 + second_utterance
    frames = {0.01 * index: (frame, bool(frame)) for index, frame in enumerate(all_frames)}
    primary_stt = ScriptedProvider([Transcript("A.", final=True), OSError()])
    fallback_stt = ScriptedProvider([Transcript("B.", final=True)])
    read_transcripts([primary_stt, fallback_stt], frames, transcript_count=2)
    assert fallback_stt.frames_by_stream == [[b""] * 10 + second_utterance]


def test_stream_is_reopened_after_push_error():
    transcript = Transcript("Hi.", final=True)
    stt = ScriptedProvider([STALL], [transcript])
    assert read_transcripts([stt], {0.5: (REJECTED_FRAME, True)}, transcript_count=1) == [transcript]
    assert stt.frames_by_stream == [[], [REJECTED_FRAME]]


def test_repeated_failures_raise_provider_error():
    with pytest.raises(ProviderError, match="the stream ended"):
        read_transcripts([ScriptedProvider([], [], [])], {}, transcript_count=1)
