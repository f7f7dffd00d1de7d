"""The benchmark's scripts, providers and trials. These tests do not measure Cueline's speed."""

import asyncio
import math
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from bench.peers import trials
from bench.peers.drivers import load_driver
from bench.peers.harness.providers import (
    MISRECOGNITION_ANSWER,
    OPENERS,
    PREMATURE_ANSWER,
    TOOL_PENDING_ANSWER,
    TOOL_RESULT,
    HarnessLLM,
)
from bench.peers.harness.script import LOOKUP_TOOL, Latencies, Script, TimedUtterance, normalize_text
from bench.peers.harness.session import HarnessSession, run_scripts
from bench.peers.harness.transport import FrameClock, PlayoutInterval, Speaker
from bench.peers.metrics import METRICS
from bench.peers.scenarios import PHRASE_SETS, WARM_UP_SCRIPT, ScriptGenerator
from cueline.simulator import run_virtual
from tests.bench.utterances import QUESTION, TIMED_QUESTION
from tests.support.manual_session import use_virtual_time

GENERATOR = ScriptGenerator("tuning", seed=0)


@use_virtual_time
async def test_stt_yields_interims_then_misrecognized_interim_then_final():
    session = HarnessSession(Script((TIMED_QUESTION,), duration_seconds=3))
    session.start_loop_time = 0
    FrameClock([session.microphone], session.start_loop_time)

    async def forward_audio():
        async for frame in session.microphone:
            session.stt.push_frame(frame)

    audio_task = asyncio.create_task(forward_audio())
    transcripts = session.stt.read_transcripts()
    timed_texts = [((await anext(transcripts)).text, round(session.get_time_seconds(), 3)) for _ in range(6)]
    audio_task.cancel()
    assert timed_texts == [
        ("are", 1.5),
        ("are you", 1.7),
        ("are you", 1.9),
        ("are you open", 2.1),
        ("are you open to day", 2.3),
        ("Are you open today?", 2.35),
    ]


def test_null_driver_latency_equals_sum_of_provider_latencies():
    samples = run_virtual(trials.run_latency_trial(load_driver("null"), GENERATOR, "reply", concurrency=10))
    for turn, measured_ms in zip(GENERATOR.turns, samples["answer_ms"], strict=True):
        latencies = turn.latencies
        later_token_count = len(turn.answer.split()) - 1
        llm_seconds = latencies.first_token_seconds + latencies.next_token_seconds * later_token_count
        expected_seconds = latencies.final_seconds + llm_seconds + latencies.first_audio_seconds
        assert measured_ms == pytest.approx(1000 * expected_seconds, abs=0.01)
    assert set(samples["requests"]) == {1}
    assert not any(samples["wasted_tokens"] + samples["wasted_characters"] + samples["gap_ms"])


@pytest.mark.parametrize("trial_name", trials.LATENCY_TRIALS)
def test_cueline_completes_latency_trial_with_same_samples_at_any_concurrency(trial_name):
    trial = trials.LATENCY_TRIALS[trial_name]
    stride = 10 if trial_name == "pauses" else 4
    scripts = trial.build_scripts(GENERATOR)[::stride]

    async def collect_samples(concurrency):
        driver = load_driver("cueline")
        await run_scripts(driver, [WARM_UP_SCRIPT], concurrency=1)
        return trial.score_sessions(await run_scripts(driver, scripts, concurrency))

    concurrent_samples = run_virtual(collect_samples(concurrency=10))
    sequential_samples = run_virtual(collect_samples(concurrency=1))
    required_keys = {metric.sample_key for metric in METRICS.values() if metric.trial_name == trial_name}
    assert required_keys <= concurrent_samples.keys()
    for sample_key, values in concurrent_samples.items():
        assert values
        assert all(map(math.isfinite, values))
        assert values == pytest.approx(sequential_samples[sample_key], abs=2)


@use_virtual_time
async def test_interrupt_and_load_trials_produce_samples():
    driver = load_driver("cueline")
    interrupt_samples = await trials.run_interrupt_trial(driver)
    async with AsyncExitStack() as stack:
        load_result = await trials.run_load_trial(driver, GENERATOR, stack, session_count=8, window_seconds=6)
    assert interrupt_samples["us"]
    assert load_result.turns
    assert all(math.isfinite(latency_ms) for _, latency_ms, _ in load_result.turns)


def test_seed_and_phrase_set_determine_scripts():
    assert ScriptGenerator("tuning", seed=0).build_lookup_scripts() == GENERATOR.build_lookup_scripts()
    assert ScriptGenerator("tuning", seed=1).turns != GENERATOR.turns
    held_out_texts = {turn.text for turn in ScriptGenerator("held-out", seed=0).turns}
    assert held_out_texts.isdisjoint(turn.text for turn in GENERATOR.turns)


@pytest.mark.parametrize("phrase_set", PHRASE_SETS)
def test_one_turn_in_five_is_misrecognized_and_mean_latency_is_default(phrase_set):
    turns = ScriptGenerator(phrase_set, seed=3).turns
    misrecognized_turns = [
        turn for turn in turns if turn.misrecognized_text not in ("", normalize_text(turn.text))
    ]
    assert 5 * len(misrecognized_turns) == len(turns)
    total_seconds = sum(turn.latencies.first_token_seconds for turn in turns)
    assert total_seconds == pytest.approx(len(turns) * Latencies().first_token_seconds)
    assert all(turn.latencies.interim_seconds < turn.latencies.final_seconds for turn in turns)


def test_first_word_distinguishes_correct_answers_from_other_replies():
    def get_first_words(texts):
        return {normalize_text(text).split()[0] for text in texts}

    generator = ScriptGenerator("all", seed=0)
    answers = [turn.answer for turn in generator.turns]
    answers += [script.timeline[-1].utterance.answer for script in generator.build_lookup_scripts()]
    other_replies = (PREMATURE_ANSWER, MISRECOGNITION_ANSWER, TOOL_PENDING_ANSWER, *OPENERS)
    assert get_first_words(answers).isdisjoint(get_first_words(other_replies))


@pytest.mark.parametrize(
    ("user_text", "tool_outputs", "expected_response"),
    [
        ("are you", [], PREMATURE_ANSWER),
        ("Are you open today?", [], LOOKUP_TOOL),
        ("Are you open today?", ["In progress"], TOOL_PENDING_ANSWER),
        ("Are you open today?", ["In progress", "CANCELLED"], LOOKUP_TOOL),
        ("Hello. are you open today", [TOOL_RESULT], QUESTION.answer),
        ("are you open to day", [TOOL_RESULT], MISRECOGNITION_ANSWER),
    ],
)
def test_llm_response_depends_only_on_request(user_text, tool_outputs, expected_response):
    llm = HarnessLLM([TimedUtterance(0, replace(QUESTION, tool=LOOKUP_TOOL))], Latencies)
    assert llm.get_response(user_text, tool_outputs, allows_tool_calls=True) == expected_response


def test_speaker_clear_truncates_playout_at_current_time():
    now_seconds = 1.0
    speaker = Speaker(lambda: now_seconds)
    for label in (1, 1, 2):
        speaker.enqueue(label, duration_seconds=0.5)
    now_seconds = 1.75
    assert speaker.clear() == [(1, 0.25), (2, 0.5)]
    now_seconds = 3.0
    speaker.enqueue(label=1, duration_seconds=0.25)
    assert speaker.intervals == [PlayoutInterval(1, 1, 1.75), PlayoutInterval(1, 3, 3.25)]
