"""Measures false endpoints and endpointing delay on recorded speech, with the real VAD and STT, in real time.

Each wav file in the directory is one turn. An .rttm file with the same stem splits it by speaker.
"""

import asyncio
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from cueline import Agent, Session, Settings, TurnModel, events
from cueline.adapters.file import FileTransport, read_audio
from cueline.messages.audio import get_byte_offset
from cueline.providers.smart_turn import SmartTurn
from cueline.providers.whisper import Whisper
from cueline.simulator.fakes import FakeTTS, UnresponsiveLLM

_MIN_SEGMENT_MS = 1000  # Most shorter segments are backchannels that overlap the other speaker.
_TRAILING_SILENCE_MS = 3000
_DISABLED_TIMEOUT_MS = 10**6
_FIXED_DELAY_MS = 500
_RTTM_START_COLUMN = 3
_RTTM_DURATION_COLUMN = 4
_RTTM_SPEAKER_COLUMN = 7


class _SpeakerSegment(NamedTuple):
    speaker: str
    start_ms: float
    duration_ms: float


@dataclass
class _EndpointingResult:
    false_endpoint_count: int
    delay_ms: int


def read_turns(directory: Path) -> Iterator[bytes]:
    """Yield the PCM audio of each turn in `directory`."""
    for wav_path in sorted(directory.glob("*.wav")):
        pcm = read_audio(wav_path)
        rttm_path = wav_path.with_suffix(".rttm")
        if not rttm_path.exists():
            yield pcm
            continue
        segments = [segment for segment in _read_rttm(rttm_path) if segment.duration_ms >= _MIN_SEGMENT_MS]
        for _, group in groupby(segments, key=lambda segment: segment.speaker):
            turn_segments = list(group)
            start_ms = turn_segments[0].start_ms
            end_ms = turn_segments[-1].start_ms + turn_segments[-1].duration_ms
            yield pcm[get_byte_offset(start_ms) : get_byte_offset(end_ms)]


def _read_rttm(path: Path) -> Iterator[_SpeakerSegment]:
    for line in path.read_text().splitlines():
        columns = line.split()
        if columns:
            yield _SpeakerSegment(
                speaker=columns[_RTTM_SPEAKER_COLUMN],
                start_ms=float(columns[_RTTM_START_COLUMN]) * 1000,
                duration_ms=float(columns[_RTTM_DURATION_COLUMN]) * 1000,
            )


async def _measure_turn(
    pcm: bytes, settings: Settings, turn_model: TurnModel | None
) -> _EndpointingResult | None:
    """Play one turn into a session. Return None if the session detects no turn."""
    transport = FileTransport(pcm)
    endpointing_delays_ms: list[int] = []
    async with Session(
        Agent(settings=settings),
        transport,
        stt=Whisper(),
        llm=UnresponsiveLLM(),  # With no reply, every pause is classified under the same conditions.
        tts=FakeTTS(character_duration_ms=1),
        turn_model=turn_model,
    ) as session:
        close_delay_ms = transport.caller_audio_end_ms + _TRAILING_SILENCE_MS
        asyncio.get_running_loop().call_later(close_delay_ms / 1000, session.close)
        has_turn_ended = False
        async for event in session.events():
            if isinstance(event, events.CallerWords):
                if event.stage == "ended" and not has_turn_ended:
                    endpointing_delays_ms.append(transport.now() - event.last_word_at)
                has_turn_ended = event.stage == "ended"
    if not endpointing_delays_ms:
        return None
    return _EndpointingResult(
        false_endpoint_count=len(endpointing_delays_ms) - 1, delay_ms=endpointing_delays_ms[-1]
    )


def _build_policies(smart_turn_model: str | None) -> dict[str, tuple[Settings, TurnModel | None]]:
    adaptive_settings = Settings(filler_ms=_DISABLED_TIMEOUT_MS, first_token_ms=_DISABLED_TIMEOUT_MS)
    fixed_settings = replace(
        adaptive_settings,
        finished_wait_ms=_FIXED_DELAY_MS,
        neutral_wait_ms=_FIXED_DELAY_MS,
        trailing_wait_ms=_FIXED_DELAY_MS,
    )
    policies: dict[str, tuple[Settings, TurnModel | None]] = {
        f"fixed {_FIXED_DELAY_MS} ms": (fixed_settings, None),
        "adaptive (default)": (adaptive_settings, None),
    }
    if smart_turn_model:
        policies["adaptive, Smart Turn"] = (adaptive_settings, SmartTurn(smart_turn_model))
    return policies


def run_benchmark(directory: Path, smart_turn_model: str | None) -> int:
    """Print one row per endpointing policy, and return the exit status."""
    policies = _build_policies(smart_turn_model)
    turns = list(read_turns(directory))
    if not turns:
        raise SystemExit(f"{directory}: no wav files")
    print(f"{len(turns)} turns\n\n{'policy':<22}{'cut-ins':>8}{'mean wait':>11}{'median':>9}{'no words':>10}")
    for name, (settings, turn_model) in policies.items():
        all_results = [asyncio.run(_measure_turn(pcm, settings, turn_model)) for pcm in turns]
        results = [result for result in all_results if result is not None]
        false_endpoint_count = sum(result.false_endpoint_count for result in results)
        mean_ms = statistics.mean(result.delay_ms for result in results)
        median_ms = statistics.median(result.delay_ms for result in results)
        undetected_count = len(turns) - len(results)
        delay_columns = f"{mean_ms:>8.0f} ms{median_ms:>6.0f} ms"
        print(f"{name:<22}{false_endpoint_count:>8}{delay_columns}{undetected_count:>10}", flush=True)
    return 0
