"""The utterances of a benchmark session, their times, and the providers' responses to them."""

import functools
import re
from dataclasses import dataclass

FRAME_SECONDS = 0.02
SECONDS_PER_CHARACTER = 0.06


@functools.lru_cache(maxsize=4096)
def normalize_text(text: str) -> str:
    """Return `text` in the form of an interim transcript: in lower case, without punctuation."""
    return " ".join(re.findall(r"[\w']+", text.lower()))


def count_frames(seconds: float) -> int:
    """Return the nearest whole number of audio frames in `seconds`."""
    return round(seconds / FRAME_SECONDS)


@dataclass(frozen=True)
class Latencies:
    """The latencies of the STT, the LLM and the TTS for one utterance."""

    interim_seconds: float = 0.1
    final_seconds: float = 0.15
    first_token_seconds: float = 0.3
    next_token_seconds: float = 0.02
    first_audio_seconds: float = 0.15
    synthesis_speed: float = 4
    """Seconds of audio that are synthesized per second."""


MINIMAL_LATENCIES = Latencies(
    first_token_seconds=0.002, next_token_seconds=0.001, first_audio_seconds=0.002, synthesis_speed=40
)


@dataclass(frozen=True)
class ScriptedTool:
    """A tool that returns a fixed result after `duration_seconds`."""

    name: str
    duration_seconds: float


LOOKUP_TOOL = ScriptedTool("look_up", duration_seconds=0.6)
WRITE_TOOL = ScriptedTool("book", duration_seconds=10)


@dataclass(frozen=True)
class Utterance:
    """One utterance of the user, and the LLM's correct answer to it."""

    text: str
    frame_count: int
    answer: str
    latencies: Latencies = Latencies()
    misrecognized_text: str = ""
    """The last interim transcript, if it differs from `text`."""
    tool: ScriptedTool | None = None
    """A tool whose result the LLM requires before it answers."""
    is_complete: bool = True
    """Whether `text` reads as a complete turn."""


@dataclass(frozen=True)
class TimedUtterance:
    """An utterance with its position in the user's audio."""

    start_frame: int
    utterance: Utterance

    @property
    def end_frame(self) -> int:
        """The index of the first frame after the speech."""
        return self.start_frame + self.utterance.frame_count

    @property
    def start_seconds(self) -> float:
        """The script time at which the speech starts."""
        return self.start_frame * FRAME_SECONDS

    @property
    def end_seconds(self) -> float:
        """The script time at which the speech ends."""
        return self.end_frame * FRAME_SECONDS

    def schedule_next(self, utterance: Utterance, *, pause_seconds: float) -> TimedUtterance:
        """Return `utterance`, timed to start `pause_seconds` after this one ends."""
        return TimedUtterance(self.end_frame + count_frames(pause_seconds), utterance)


@dataclass(frozen=True)
class Script:
    """The user's side of one session. It does not react to the agent, so all runtimes get the same audio."""

    timeline: tuple[TimedUtterance, ...]
    duration_seconds: float
    uses_openers: bool = False
