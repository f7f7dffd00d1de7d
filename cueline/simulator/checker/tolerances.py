"""Every exemption from a guarantee. docs/guarantees.md has the same table, and a test compares the two."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tolerance:
    """One exemption from a guarantee, limited by a time bound."""

    name: str
    bound_ms: int
    description: str
    """The documented description of what is accepted. "The bound" in it refers to `bound_ms`."""


TIE = Tolerance("tie", 1, "Two events that are within the bound of each other may count in either order.")
REAL_TIME_TIE = Tolerance("real_time_tie", 100, "In a call on real time, this bound replaces that of `tie`.")
VAD_LATENCY = Tolerance(
    "vad_latency", 40, "Speech or a write may start within the bound after the caller has begun to speak."
)
INPUT_STALL = Tolerance(
    "input_stall",
    2000,
    "If the transport holds up the caller's audio, speech that overlaps the stall, or starts within the bound"
    " after it, is not timed.",
)
ECHO = Tolerance(
    "echo",
    2000,
    "The caller's words may be discarded as echo if they are a run of words from a sentence of the agent's"
    " that played during their speech, or within the bound before it.",
)
UNNUMBERED_TRANSCRIPT = Tolerance(
    "unnumbered_transcript",
    6000,
    "If the STT gives no segment numbers, a transcript may replace that of another utterance which has no"
    " final and was last transcribed within the bound.",
)
UNNUMBERED_FINAL = Tolerance(
    "unnumbered_final",
    6000,
    "If the STT gives no segment numbers, a transcript that comes within the bound after its audio or an"
    " outage, but after other audio or another final, may be stored as a new utterance.",
)
AMBIGUOUS_COPY = Tolerance(
    "ambiguous_copy",
    30_000,
    "A final that the STT sends twice may count as new speech if finals were irregular within the bound"
    " before it: one was missing or over a second late, two utterances were under 200 ms apart, or the STT"
    " or the input had an outage.",
)
AMBIGUOUS_REPETITION = Tolerance(
    "ambiguous_repetition",
    6000,
    "While finals are irregular in that way, a phrase that the caller says again may be reported as a"
    " duplicate if the same words were finalized within the bound before it.",
)
MERGED_UTTERANCES = Tolerance(
    "merged_utterances",
    200,
    "An utterance that starts within the bound after another, and has no interim yet, may count as covered by"
    " that one's final.",
)
UNTRANSCRIBED_SPEECH = Tolerance(
    "untranscribed_speech",
    6000,
    "Speech for which the STT has given nothing may count as covered by a later final, if that final's"
    " utterance starts no later than the bound after it.",
)
TRAILING_KEYS = Tolerance(
    "trailing_keys",
    3000,
    "An end key that follows a key of a tool's entry within the bound may be dropped with that entry.",
)
IDLE_GAP = Tolerance(
    "idle_gap", 2500, "A report, the rest of a reply or a hang-up that is due may start within the bound."
)
PROVIDER_BACKOFF = Tolerance(
    "provider_backoff",
    16_000,
    "After the LLM or the TTS has really failed, a report or a hang-up may wait up to the bound for a retry.",
)
TTS_FAILURE = Tolerance(
    "tts_failure",
    10_000,
    "Within the bound after the TTS has failed on an utterance, the rest of that utterance may be lost or"
    " replaced by the `trouble` line.",
)
ERROR_DELAY = Tolerance(
    "error_delay",
    30_000,
    "If the TTS fails on the built-in phrases too, silence may exceed its limit by the bound before the"
    " application gets the error event.",
)
OUTPUT_LAG = Tolerance(
    "output_lag",
    5000,
    "If the transport plays late, the history may lack, and resumed playback may skip, up to"
    " the bound of audio.",
)
OUTPUT_STALL = Tolerance(
    "output_stall",
    60_000,
    "If the transport stops playing for up to the bound, a sentence that it has received counts as heard.",
)
GOODBYE_LAG = Tolerance(
    "goodbye_lag",
    2000,
    "A hang-up waits at most the bound for a transport that plays late, so its goodbye may go unheard.",
)
UNINTERRUPTIBLE_LAG = Tolerance(
    "uninterruptible_lag",
    5000,
    "A transport that plays late is not cleared while it holds uninterruptible speech, so up to the bound of"
    " older audio may outlast an interruption.",
)
CRASH_SENTENCE = Tolerance(
    "crash_sentence",
    100,
    "A sentence that is playing at a crash, or ended within the bound before it, may be repeated or be"
    " missing from the history.",
)
CRASH_IN_COMMIT = Tolerance(
    "crash_in_commit",
    1,
    "If a crash comes within the bound of a commit, its tool calls that did not start may be missing from the"
    " events and the history, like those of a dropped draft.",
)
REPEATED_CRASH = Tolerance(
    "repeated_crash", 1, "Words that crash the actors twice within the bound are dropped."
)
FATAL_CRASH = Tolerance(
    "fatal_crash",
    3000,
    "Words that come within the bound before the crash that closes a call may be in no turn and no event.",
)
CLOSE_CLEANUP = Tolerance(
    "close_cleanup", 1500, "`Closed` may follow the last running write, or its timeout, by the bound."
)

TOLERANCES = tuple(value for value in globals().copy().values() if isinstance(value, Tolerance))


class ToleranceUsage:
    """Applies tolerances in one session, and counts each use under the tolerance's name."""

    def __init__(self, tie: Tolerance) -> None:
        self.counts = Counter[str]()
        self.tie_ms = tie.bound_ms
        self._tie = tie

    def allow(self, tolerance: Tolerance, duration_ms: float) -> bool:
        """Return whether `duration_ms` is within the bound of `tolerance`, and count a use if it is."""
        if duration_ms > tolerance.bound_ms:
            return False
        self.counts[tolerance.name] += 1
        return True

    def is_before(self, first_ms: float, second_ms: float) -> bool:
        """Return whether `first_ms` precedes `second_ms` by more than the tie."""
        return first_ms < second_ms and not self.allow(self._tie, second_ms - first_ms)

    def is_inside(self, start_ms: float, time_ms: float, end_ms: float) -> bool:
        """Return whether `time_ms` is inside the interval by more than the tie."""
        return start_ms < time_ms < end_ms and self.is_before(0, min(time_ms - start_ms, end_ms - time_ms))

    def may_be_inside(self, start_ms: float, time_ms: float, end_ms: float) -> bool:
        """Return whether `time_ms` is inside the interval, or within the tie of it."""
        return not (self.is_before(time_ms, start_ms) or self.is_before(end_ms, time_ms))
