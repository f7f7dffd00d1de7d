"""Simulations in which the test configures the `Session` before it starts, to record spans or traces."""

import asyncio
from unittest.mock import patch

import msgspec

from cueline import Session
from cueline.runtime.clock import Clock
from cueline.simulator import Scenario, simulate
from tests.support.scenarios import build_utterance


def build_utterance_without_interims(start_ms, text, **other_keys):
    """Return a `[[caller]]` table without interims, so that no draft starts on a partial transcript."""
    return build_utterance(start_ms, text, interim_after="never", **other_keys)


HELLO_UTTERANCE = build_utterance_without_interims(500, "Hello there.")  # Its last word ends at 1100 ms.
BOOK_UTTERANCE = build_utterance_without_interims(500, "Book Tuesday.")
GREETING_RULE = {"say": "Hi there."}  # The LLM takes 320 ms.
BOOKED_RULE = {"if_outcome": "book", "say": "All booked."}  # The LLM takes 320 ms.
CRASH_ON_FIRST_AUDIO = {"actor": "SpeechQueue", "message": "AudioSynthesized"}


def run_scripted_session(*utterances, agent=None, set_up=None, options=None, **scenario_keys):
    """Build a scenario, 12 s long by default, and run it through `simulate_session` with `options`."""
    scenario = msgspec.convert({"caller": utterances, "hang_up_at": 12_000, **scenario_keys}, Scenario)
    return simulate_session(scenario, agent, set_up, **(options or {}))


def simulate_session(scenario, agent=None, set_up=None, **options):
    """Simulate `scenario`, and return its events.

    `options` override the arguments of `Session`. `set_up` receives the session and a clock before the start.
    """
    original_init = Session.__init__

    def init_and_set_up(session, *args, **kwargs):
        original_init(session, *args, **kwargs | options)
        if set_up:
            set_up(session, Clock(asyncio.get_running_loop()))

    with (
        patch.object(Session, "__init__", init_and_set_up),
        patch("cueline.trace.recorder.run_in_thread", _run_inline),
    ):
        return simulate(scenario, agent).events


async def _run_inline(function):
    """Avoid a thread, during which virtual time follows real time and could shift a trace by 1 ms."""
    return function()
