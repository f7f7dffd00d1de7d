"""The utterance that the benchmark's tests share."""

from bench.peers.harness.script import TimedUtterance, Utterance

QUESTION = Utterance(
    "Are you open today?",
    frame_count=60,
    answer="Yes, until five. Come by.",
    misrecognized_text="are you open to day",
)
TIMED_QUESTION = TimedUtterance(start_frame=50, utterance=QUESTION)  # From 1 s to 2.2 s.
