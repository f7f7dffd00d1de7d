"""An end-to-end session with the real VAD, STT, LLM and TTS, using the smallest adequate models."""

import asyncio
import json
import subprocess
import sys
import wave

import numpy as np
import pytest

from cueline.actors.text import normalize_words
from cueline.messages.audio import BYTES_PER_SAMPLE, INPUT_SAMPLE_RATE
from cueline.providers.whisper import Whisper
from cueline.trace.replay import replay
from tests.support.clips import create_silence, synthesize_speech

pytestmark = [pytest.mark.models, pytest.mark.alone, pytest.mark.timeout(600)]

AGENT_SOURCE = """
from cueline import Agent

agent = Agent(instructions="Answer in one short sentence.")
"""
MODEL_ARGUMENTS = ["--stt", "openai/whisper-tiny", "--llm", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def test_spoken_question_gets_spoken_answer_and_trace_replays(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT_SOURCE)
    with wave.open(str(tmp_path / "in.wav"), "wb") as input_wav:
        input_wav.setnchannels(1)
        input_wav.setsampwidth(BYTES_PER_SAMPLE)
        input_wav.setframerate(INPUT_SAMPLE_RATE)
        input_wav.writeframes(
            create_silence(300) + asyncio.run(synthesize_speech("What is the capital of France?"))
        )

    command = [sys.executable, "-m", "cueline", "call", "in.wav", "--agent", "agent.py", "--out", "out.wav"]
    command += ["--journal", "calls.db", "--trace", "call.jsonl"]
    process = subprocess.run(
        [*command, "--json", *MODEL_ARGUMENTS], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout)
    assert report["violations"] == []
    assert [normalize_words(turn)[-3:] for turn in report["turns"]] == [("capital", "of", "france")]
    assert "paris" in normalize_words(report["history"][-1]["content"])
    assert "paris" in normalize_words(" ".join(played_word["word"] for played_word in report["heard"]))

    replay_result = replay(tmp_path / "call.jsonl")
    assert (replay_result.difference, replay_result.is_cut_short, replay_result.crashes) == (None, False, [])
    assert replay_result.decisions > 50

    with wave.open(str(tmp_path / "out.wav")) as output_wav:
        agent_pcm = np.frombuffer(output_wav.readframes(output_wav.getnframes()), np.int16)[1::2].tobytes()
    assert "paris" in normalize_words(asyncio.run(Whisper("openai/whisper-tiny")._transcribe(agent_pcm)))
