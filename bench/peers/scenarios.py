"""Generates the scripts of each trial from a phrase set and a seed."""

import math
import random
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched, cycle, islice
from pathlib import Path
from typing import Any

from bench.peers.harness.providers import PREMATURE_ANSWER
from bench.peers.harness.script import (
    LOOKUP_TOOL,
    MINIMAL_LATENCIES,
    SECONDS_PER_CHARACTER,
    WRITE_TOOL,
    Latencies,
    Script,
    TimedUtterance,
    Utterance,
    count_frames,
    normalize_text,
)

PHRASE_SETS = {"tuning": ("tuning",), "held-out": ("held-out",), "all": ("tuning", "held-out")}
LOAD_RAMP_SECONDS = 7.5  # About one turn, including its answer.

_PHRASE_DIRECTORY = Path(__file__).with_name("phrases")
_TURN_COUNT = 30
_TURNS_PER_SESSION = 3
_TURNS_PER_MISRECOGNITION = 5
_WORD_SECONDS = 0.3
_LATENCY_SPREAD = 0.3
_LATENCY_FACTOR_COUNT = 4  # The STT, the first token, the later tokens and the TTS vary independently.
_WORD_DURATION_SPREAD = 0.15
_SLOW_FINAL_SECONDS = 0.8
_REPLY_MARGIN_SECONDS = 1.5  # In addition to the latency of the final and the duration of the answer.

_LOOKUP_SESSION_COUNT = 20
_LOOKUP_PAUSE_SECONDS = 0.6
_LOOKUP_TAIL_SECONDS = 3
_WRITE_PAUSE_SECONDS = 2
_WRITE_TAIL_SECONDS = 7
_BARGE_IN_SESSION_COUNT = 10
_BARGE_IN_ANSWER_COUNT = 3
_BARGE_IN_PAUSE_RANGE_SECONDS = (4.6, 5)
_BARGE_IN_TAIL_SECONDS = 0.5
_MID_TURN_PAUSES_SECONDS = (0.3, 0.5, 0.7, 1.0, 1.5)
_SESSIONS_PER_PAUSE = 4

_INITIAL_SILENCE_SECONDS = 0.6
_STAGGER_STEP_SECONDS = 0.3
_STAGGER_STEP_COUNT = 10
# Eight frames equal five of the peers' 32 ms VAD windows. A turn that starts at a multiple of eight frames
# always has the same alignment to those windows, so its latency under load is comparable to its baseline.
_ALIGNMENT_FRAMES = 8

_WARM_UP_UTTERANCE = Utterance("Hello there.", count_frames(0.4), "Good day.", MINIMAL_LATENCIES)
WARM_UP_SCRIPT = Script(
    (TimedUtterance(count_frames(0.4), _WARM_UP_UTTERANCE),), duration_seconds=1.6, uses_openers=True
)
TEXT_UTTERANCE = Utterance(
    "Tell me more.", frame_count=1, answer="We are open every day. " * 3, latencies=MINIMAL_LATENCIES
)
TEXT_ONLY_SCRIPT = Script((TimedUtterance(count_frames(3600), TEXT_UTTERANCE),), duration_seconds=0)
"""Its utterance starts after an hour, so it reaches the runtime only through `SessionControls.send_text`."""


class ScriptGenerator:
    """Builds scripts deterministically. Trials reuse the questions in `turns`, so metrics are comparable."""

    def __init__(self, phrase_set: str, seed: int) -> None:
        self._seed_prefix = f"{phrase_set} {seed}"
        paths = [_PHRASE_DIRECTORY / f"{name}.toml" for name in PHRASE_SETS[phrase_set]]
        self._phrase_tables = [tomllib.loads(path.read_text()) for path in paths]
        self.turns = self._build_utterances("questions", self._sample_phrases("questions", _TURN_COUNT))

    def build_reply_scripts(self) -> list[Script]:
        """Return sessions of three questions each."""
        return _build_conversations(self.turns)

    def build_slow_stt_scripts(self) -> list[Script]:
        """Return the reply scripts with late final transcripts."""
        turns = [
            replace(turn, latencies=replace(turn.latencies, final_seconds=_SLOW_FINAL_SECONDS))
            for turn in self.turns
        ]
        return _build_conversations(turns)

    def build_opener_scripts(self) -> list[Script]:
        """Return the reply scripts with openers enabled."""
        return [replace(script, uses_openers=True) for script in self.build_reply_scripts()]

    def build_lookup_scripts(self) -> list[Script]:
        """Return sessions with a request that needs a read-only tool and is extended after a pause."""
        rows = self._sample_phrases("lookups", _LOOKUP_SESSION_COUNT)
        continuations = self._build_utterances("lookups", [row[1:] for row in rows])
        scripts = []
        for index, (row, continuation) in enumerate(zip(rows, continuations, strict=True)):
            request = replace(_build_utterance(row[0]), latencies=continuation.latencies, tool=LOOKUP_TOOL)
            timed_request = TimedUtterance(_get_start_frame(index), request)
            timed_continuation = timed_request.schedule_next(
                replace(continuation, tool=LOOKUP_TOOL), pause_seconds=_LOOKUP_PAUSE_SECONDS
            )
            scripts.append(
                _build_script(timed_request, timed_continuation, tail_seconds=_LOOKUP_TAIL_SECONDS)
            )
        return scripts

    def build_during_write_scripts(self) -> list[Script]:
        """Return sessions with a question while a slow tool with side effects is running."""
        request_texts = self._sample_phrases("writes", _TURN_COUNT)
        scripts = []
        for index, (text, turn) in enumerate(zip(request_texts, self.turns, strict=True)):
            request = TimedUtterance(
                _get_start_frame(index), replace(_build_utterance(text), tool=WRITE_TOOL)
            )
            question = TimedUtterance(_align_to_frame(request.end_seconds + _WRITE_PAUSE_SECONDS), turn)
            scripts.append(_build_script(request, question, tail_seconds=_WRITE_TAIL_SECONDS))
        return scripts

    def build_barge_in_scripts(self) -> list[Script]:
        """Return sessions with a barge-in 3 s or more into an answer, as LiveKit ignores earlier ones."""
        rng = self._create_rng("barge-in times")
        scripts = []
        for index, text in enumerate(self._sample_phrases("barge_ins", _BARGE_IN_SESSION_COUNT)):
            long_answer = " ".join(turn.answer for turn in self.turns[index : index + _BARGE_IN_ANSWER_COUNT])
            question = TimedUtterance(_get_start_frame(index), replace(self.turns[index], answer=long_answer))
            pause_seconds = rng.uniform(*_BARGE_IN_PAUSE_RANGE_SECONDS)
            barge_in = question.schedule_next(_build_utterance(text), pause_seconds=pause_seconds)
            scripts.append(_build_script(question, barge_in, tail_seconds=_BARGE_IN_TAIL_SECONDS))
        return scripts

    def build_pause_scripts(self) -> list[Script]:
        """Return sessions with a mid-turn pause, after text that reads as incomplete or as complete."""
        pauses_seconds = [seconds for seconds in _MID_TURN_PAUSES_SECONDS for _ in range(_SESSIONS_PER_PAUSE)]
        scripts: list[Script] = []
        for category in ("unfinished", "finished"):
            rows = self._sample_phrases(category, len(pauses_seconds))
            all_latencies = self._sample_latencies(category, len(pauses_seconds))
            for row, pause_seconds, latencies in zip(rows, pauses_seconds, all_latencies, strict=True):
                text_before_pause, text_after_pause = row
                utterance = replace(
                    _build_utterance(text_before_pause),
                    latencies=latencies,
                    is_complete=category == "finished",
                )
                first_part = TimedUtterance(_get_start_frame(len(scripts)), utterance)
                second_part = first_part.schedule_next(
                    _build_utterance(text_after_pause), pause_seconds=pause_seconds
                )
                scripts.append(_build_script(first_part, second_part, tail_seconds=0))
        return scripts

    def build_load_scripts(self, session_count: int, duration_seconds: float) -> list[Script]:
        """Return continuous conversations whose first turns are spread evenly over `LOAD_RAMP_SECONDS`."""
        scripts = []
        for index in range(session_count):
            turns = islice(cycle(self.turns), index % _TURN_COUNT, None)
            start_frame = _align_to_frame(
                _INITIAL_SILENCE_SECONDS + LOAD_RAMP_SECONDS * index / session_count
            )
            scripts.append(_build_conversation(turns, start_frame, max_seconds=duration_seconds))
        return scripts

    def _create_rng(self, stream_name: str) -> random.Random:
        return random.Random(f"{self._seed_prefix} {stream_name}")

    def _sample_phrases(self, category: str, count: int) -> list[Any]:
        rows = [row for phrase_table in self._phrase_tables for row in phrase_table[category]]
        self._create_rng(category).shuffle(rows)
        return list(islice(cycle(rows), count))

    def _sample_factors(self, stream_name: str, count: int, spread: float) -> list[float]:
        """Return shuffled factors, evenly spaced around 1, so that their mean is the same for every seed."""
        factors = [1 + spread * (2 * index / (count - 1) - 1) for index in range(count)]
        self._create_rng(stream_name).shuffle(factors)
        return factors

    def _sample_latencies(self, stream_name: str, count: int) -> list[Latencies]:
        defaults = Latencies()
        factor_lists = [
            self._sample_factors(f"{stream_name} {index}", count, _LATENCY_SPREAD)
            for index in range(_LATENCY_FACTOR_COUNT)
        ]
        return [
            Latencies(
                interim_seconds=defaults.interim_seconds * stt_factor,
                final_seconds=defaults.final_seconds * stt_factor,
                first_token_seconds=defaults.first_token_seconds * first_token_factor,
                next_token_seconds=defaults.next_token_seconds * next_token_factor,
                first_audio_seconds=defaults.first_audio_seconds * tts_factor,
            )
            for stt_factor, first_token_factor, next_token_factor, tts_factor in zip(
                *factor_lists, strict=True
            )
        ]

    def _build_utterances(self, stream_name: str, rows: Sequence[Sequence[str]]) -> list[Utterance]:
        """Build one utterance per row of text, misrecognized last word and answer."""
        row_count = len(rows)
        all_latencies = self._sample_latencies(stream_name, row_count)
        duration_factors = self._sample_factors(f"{stream_name} pace", row_count, _WORD_DURATION_SPREAD)
        rng = self._create_rng(f"{stream_name} misheard")
        misrecognized_indices = rng.sample(range(row_count), row_count // _TURNS_PER_MISRECOGNITION)
        utterances = []
        for index, (text, misrecognized_word, answer) in enumerate(rows):
            utterance = _build_utterance(text, duration_factors[index])
            utterance = replace(utterance, answer=answer, latencies=all_latencies[index])
            if index in misrecognized_indices:
                utterance = replace(
                    utterance, misrecognized_text=_replace_last_word(text, misrecognized_word)
                )
            utterances.append(utterance)
        return utterances


def _replace_last_word(text: str, word: str) -> str:
    prefix, _, _ = normalize_text(text).rpartition(" ")
    return normalize_text(f"{prefix} {word}")


def _build_utterance(text: str, duration_factor: float = 1) -> Utterance:
    frame_count = count_frames(len(text.split()) * _WORD_SECONDS * duration_factor)
    return Utterance(text, frame_count, PREMATURE_ANSWER)


def _build_script(*timeline: TimedUtterance, tail_seconds: float) -> Script:
    return Script(timeline, duration_seconds=timeline[-1].end_seconds + tail_seconds)


def _align_to_frame(seconds: float) -> int:
    return math.ceil(count_frames(seconds) / _ALIGNMENT_FRAMES) * _ALIGNMENT_FRAMES


def _get_start_frame(session_index: int) -> int:
    stagger_seconds = _STAGGER_STEP_SECONDS * (session_index % _STAGGER_STEP_COUNT)
    return _align_to_frame(_INITIAL_SILENCE_SECONDS + stagger_seconds)


def _build_conversations(turns: Sequence[Utterance]) -> list[Script]:
    return [
        _build_conversation(session_turns, _get_start_frame(session_index))
        for session_index, session_turns in enumerate(batched(turns, _TURNS_PER_SESSION, strict=False))
    ]


def _build_conversation(
    turns: Iterable[Utterance], start_frame: int, max_seconds: float = math.inf
) -> Script:
    """Schedule `turns` with time for each answer, until they run out or `max_seconds` is reached."""
    timeline = []
    end_seconds = 0.0
    for turn in turns:
        if end_seconds >= max_seconds:
            break
        timed_utterance = TimedUtterance(start_frame, turn)
        timeline.append(timed_utterance)
        answer_seconds = len(turn.answer) * SECONDS_PER_CHARACTER
        end_seconds = (
            timed_utterance.end_seconds
            + turn.latencies.final_seconds
            + _REPLY_MARGIN_SECONDS
            + answer_seconds
        )
        start_frame = _align_to_frame(end_seconds)
    return Script(tuple(timeline), duration_seconds=min(end_seconds, max_seconds))
