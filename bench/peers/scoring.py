"""Converts recorded playout into samples. A latency is infinite if the expected audio never played."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from bench.peers.harness.providers import LABELS, MISRECOGNITION_ANSWER, count_billed_characters
from bench.peers.harness.script import TimedUtterance, normalize_text
from bench.peers.harness.session import HarnessSession
from bench.peers.harness.transport import PlayoutInterval

Samples = dict[str, list[float]]

_MIN_SILENCE_SECONDS = 0.2  # A shorter gap does not count as the agent having stopped.


def compute_quantile(samples: Sequence[float], fraction: float) -> float:
    """Return the nearest-rank quantile of `samples`, for a `fraction` between 0 and 1."""
    return sorted(samples)[math.ceil(fraction * len(samples)) - 1]


def _find_playout(session: HarnessSession, start_seconds: float, end_seconds: float) -> list[PlayoutInterval]:
    """Return the non-silent intervals that overlap the given time range."""
    return [
        interval
        for interval in session.speaker.intervals
        if interval.label and interval.end_seconds > start_seconds and interval.start_seconds < end_seconds
    ]


def _find_playout_after(session: HarnessSession, timed_utterance: TimedUtterance) -> list[PlayoutInterval]:
    """Return the intervals that started between the end of `timed_utterance` and the next utterance."""
    later_starts_seconds = (
        other_utterance.start_seconds
        for other_utterance in session.script.timeline
        if other_utterance.start_seconds > timed_utterance.start_seconds
    )
    end_seconds = next(later_starts_seconds, session.script.duration_seconds)
    intervals = _find_playout(session, timed_utterance.end_seconds, end_seconds)
    return [interval for interval in intervals if interval.start_seconds >= timed_utterance.end_seconds]


def _get_normalized_text(interval: PlayoutInterval) -> str:
    return normalize_text(LABELS.texts[interval.label])


def _find_reply_playout(
    session: HarnessSession, timed_utterance: TimedUtterance, reply: str
) -> list[PlayoutInterval]:
    """Return the intervals after `timed_utterance`, from the first one that plays the start of `reply`."""
    intervals = _find_playout_after(session, timed_utterance)
    for index, interval in enumerate(intervals):
        if f"{normalize_text(reply)} ".startswith(f"{_get_normalized_text(interval)} "):
            return intervals[index:]
    return []


def _measure_latency_ms(timed_utterance: TimedUtterance, intervals: Sequence[PlayoutInterval]) -> float:
    return 1000 * (intervals[0].start_seconds - timed_utterance.end_seconds) if intervals else math.inf


def measure_answer_latency_ms(session: HarnessSession, timed_utterance: TimedUtterance) -> float:
    """Return the time from the end of the utterance to its correct answer, ignoring any other reply."""
    return _measure_latency_ms(
        timed_utterance, _find_reply_playout(session, timed_utterance, timed_utterance.utterance.answer)
    )


def measure_answer_gap_ms(session: HarnessSession, timed_utterance: TimedUtterance) -> float:
    """Return the total silence inside the answer, including a stall that lasts until the session's end."""
    answer = timed_utterance.utterance.answer
    intervals = _find_reply_playout(session, timed_utterance, answer)
    gap_seconds = sum(later.start_seconds - earlier.end_seconds for earlier, later in pairwise(intervals))
    if intervals and not normalize_text(answer).endswith(_get_normalized_text(intervals[-1])):
        gap_seconds += max(0, session.script.duration_seconds - intervals[-1].end_seconds)
    return 1000 * gap_seconds


def _measure_barge_in_latency_ms(session: HarnessSession, barge_in: TimedUtterance) -> float:
    session_end_seconds = session.script.duration_seconds
    intervals = _find_playout(session, barge_in.start_seconds, session_end_seconds)
    if not intervals or intervals[0].start_seconds > barge_in.start_seconds + _MIN_SILENCE_SECONDS:
        return math.inf  # The agent was not speaking when the barge-in started.
    intervals_before_silence = (
        earlier
        for earlier, later in pairwise(intervals)
        if later.start_seconds - earlier.end_seconds >= _MIN_SILENCE_SECONDS
    )
    stop_seconds = next(intervals_before_silence, intervals[-1]).end_seconds
    if stop_seconds >= session_end_seconds:
        return math.inf
    return 1000 * (stop_seconds - barge_in.start_seconds)


def iterate_turns(sessions: Sequence[HarnessSession]) -> Iterator[tuple[HarnessSession, TimedUtterance]]:
    """Yield each utterance of `sessions` together with its session."""
    return ((session, timed_utterance) for session in sessions for timed_utterance in session.script.timeline)


def measure_first_audio_latencies_ms(sessions: Sequence[HarnessSession]) -> list[float]:
    """Return, for each utterance, the time from its end to the agent's next audio of any kind."""
    return [
        _measure_latency_ms(timed_utterance, _find_playout_after(session, timed_utterance))
        for session, timed_utterance in iterate_turns(sessions)
    ]


def score_conversations(sessions: Sequence[HarnessSession]) -> Samples:
    """Return latencies per turn, and provider usage per turn for each session.

    Provider output counts as wasted if it exceeds one generation of each correct answer.
    """
    samples: Samples = {"requests": [], "wasted_tokens": [], "wasted_characters": []}
    for session in sessions:
        turn_count = len(session.script.timeline)
        answers = " ".join(timed_utterance.utterance.answer for timed_utterance in session.script.timeline)
        wasted_token_count = max(0, session.llm.token_count - len(answers.split()))
        wasted_character_count = max(0, session.tts.character_count - count_billed_characters(answers))
        samples["requests"].append(session.llm.request_count / turn_count)
        samples["wasted_tokens"].append(wasted_token_count / turn_count)
        samples["wasted_characters"].append(wasted_character_count / turn_count)
    turns = list(iterate_turns(sessions))
    return samples | {
        "answer_ms": [
            measure_answer_latency_ms(session, timed_utterance) for session, timed_utterance in turns
        ],
        "gap_ms": [measure_answer_gap_ms(session, timed_utterance) for session, timed_utterance in turns],
        "first_sound_ms": measure_first_audio_latencies_ms(sessions),
        "misheard_reply": [
            bool(_find_reply_playout(session, timed_utterance, MISRECOGNITION_ANSWER))
            for session, timed_utterance in turns
        ],
    }


def score_tool_calls(sessions: Sequence[HarnessSession]) -> Samples:
    """Return each session's last answer latency, its request count, and whether a tool was cancelled."""
    return {
        "answer_ms": [
            measure_answer_latency_ms(session, session.script.timeline[-1]) for session in sessions
        ],
        "requests": [session.llm.request_count for session in sessions],
        "cancelled": [session.cancelled_tool_count > 0 for session in sessions],
    }


def score_barge_ins(sessions: Sequence[HarnessSession]) -> Samples:
    """Return the time from the start of each session's last utterance until the agent is silent."""
    return {
        "silence_ms": [
            _measure_barge_in_latency_ms(session, session.script.timeline[-1]) for session in sessions
        ]
    }


def score_false_endpoints(sessions: Sequence[HarnessSession]) -> Samples:
    """Return whether the agent played any audio between the start of the pause and the end of the turn."""
    samples: Samples = {"unfinished": [], "finished": []}
    for session in sessions:
        first_part, second_part = session.script.timeline
        category = "finished" if first_part.utterance.is_complete else "unfinished"
        samples[category].append(
            bool(_find_playout(session, first_part.end_seconds, second_part.end_seconds))
        )
    return samples
