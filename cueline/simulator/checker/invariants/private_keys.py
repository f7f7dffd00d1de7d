"""Private keys: private DTMF digits and card numbers are in no history, request, event or journal entry.

docs/secrets.md defines which digits are private.
"""

import math
import re
from collections.abc import Iterator

from cueline.messages.turns import KeyPressed
from cueline.simulator.checker.analysis.call_analysis import CallAnalysis
from cueline.simulator.checker.analysis.disclosure import get_journal_bytes, get_public_text
from cueline.simulator.checker.analysis.text import find_first_missing
from cueline.simulator.checker.documented_limits import MIN_CARD_DIGITS

# Excludes JSON numbers, such as the timestamps in the journal.
_LONG_NUMBER_PATTERN = re.compile(r"(?<![:,\[])\b\d{4,}\b")


def check_private_keys(analysis: CallAnalysis) -> Iterator[str]:
    """Yield each violation of the `private keys` guarantee."""
    record = analysis.record
    if not record.key_presses:
        return
    private_digits, public_digits = _partition_digits(analysis)
    card_numbers = [
        digits for digits in _list_dtmf_inputs(analysis) if len(digits.lstrip("01")) >= MIN_CARD_DIGITS
    ]
    if not (private_digits or card_numbers):
        return
    event_digits = "".join(event.key for _, event in analysis.index_events(KeyPressed) if event.key.isdigit())
    if (index := find_first_missing(event_digits, public_digits)) is not None:
        yield f"a KeyPressed event contains the private key {event_digits[index]!r}"
    public_text = get_public_text(record, sensitive_tool_names=set())
    texts_by_destination = _get_output_texts(analysis)
    for destination, text in texts_by_destination.items():
        for number in dict.fromkeys(_LONG_NUMBER_PATTERN.findall(text)):
            if number in private_digits and number not in public_digits and number not in public_text:
                yield f"{destination} contains the private keys {number}"
    for destination, text in texts_by_destination.items():
        for number in card_numbers:
            if number in text and number not in public_text:
                yield f"{destination} contains the card number {number}"
    pressed_digits = "".join(key for _, key in record.key_presses if key.isdigit())
    for number in card_numbers:  # shorter inputs, which are public, may concatenate to the same digits
        public_count = pressed_digits.count(number) - sum(digits.count(number) for digits in card_numbers)
        if event_digits.count(number) > max(0, public_count):
            yield f"the sequence of KeyPressed events contains the card number {number}"


def _partition_digits(analysis: CallAnalysis) -> tuple[str, str]:
    """Return the private digits and the public digits that were pressed, each in order."""
    record = analysis.record
    first_private_ms = min(
        (wait.start_ms for wait in record.input_waits if wait.is_private), default=math.inf
    )
    private_digits = ""
    public_digits = ""
    for time_ms, key in record.key_presses:
        if not key.isdigit():
            continue
        is_private_by_default = analysis.settings.private_keys or analysis.usage.is_before(
            first_private_ms, time_ms
        )
        prompts = analysis.user.dtmf.prompts.iter_overlapping(time_ms, time_ms)
        if is_private_by_default and all(prompt.is_private for prompt in prompts):
            private_digits += key
        else:
            public_digits += key
    return private_digits, public_digits


def _list_dtmf_inputs(analysis: CallAnalysis) -> list[str]:
    """Return the digits of each DTMF input, which ends at an end key or a timeout."""
    settings = analysis.settings
    inputs = [""]
    previous_ms = 0
    for time_ms, key in analysis.record.key_presses:
        if key in settings.keypad_end_keys or time_ms - previous_ms >= settings.keypad_wait_ms:
            inputs.append("")
        if key.isdigit():
            inputs[-1] += key
        previous_ms = time_ms
    return inputs


def _get_output_texts(analysis: CallAnalysis) -> dict[str, str]:
    record = analysis.record
    request_texts = (
        message.content
        for generation in analysis.tool_calls.generations
        for message in generation.messages[generation.first_changed_index :]
    )
    return {
        "the history": "\n".join(message.content for message in record.history),
        "a request": "\n".join(request_texts),
        "an event": "\n".join(getattr(event, "text", "") for _, event in record.events),
        "the journal": get_journal_bytes(record).decode(errors="replace"),
    }
