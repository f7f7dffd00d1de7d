"""Builders for scenario tables, and accessors for a simulation's result."""

import msgspec

from cueline.simulator import Scenario, simulate

BOOK_TOOL_CALL = {"tool": "book", "args": {"day": "Tuesday"}}
REPORT_BOOKING_RULE = {"if_outcome": "book", "say": "You are booked, code zebra."}
CALL_BOOK_RULE = {"if_caller": "book", "call": [BOOK_TOOL_CALL]}
OPENING_HOURS_REPLY = (
    "We open at nine on weekdays and close at six. On Saturdays we open at ten. Sundays are closed."
)


def build_utterance(start_ms, text, **other_keys):
    """Return a `[[caller]]` table."""
    return {"at": start_ms, "says": text, **other_keys}


def build_noise(start_ms, lasts=300):
    """Return a `[[caller]]` table for `lasts` ms of audio whose transcript is empty."""
    return build_utterance(start_ms, "", lasts=lasts)


def run_scenario(*utterances, agent=None, userdata=None, **scenario_keys):
    """Simulate a scenario and return its result. Raise unless the guarantees and the expectations hold."""
    scenario = msgspec.convert({"caller": utterances, "call_id": "simulated", **scenario_keys}, Scenario)
    return simulate(scenario, agent, userdata=userdata).check()


def filter_events(result, event_type):
    """Return the events of `event_type` in `result`."""
    return [event for event in result.events if isinstance(event, event_type)]


def get_tool_outputs(messages):
    """Return the content of each tool message in `messages`."""
    return [message.content for message in messages if message.role == "tool"]


def get_word_start_ms(result, prefix):
    """Return the start time of the first played word that starts with `prefix`."""
    return next(word.start for word in result.heard if word.word.startswith(prefix))
