"""Groups DTMF keys into entries and redacts the private ones.

This needs the digits, and a private digit must never be in a message, so it runs outside the actors.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cueline.messages.journal import PrivateInputRequested
from cueline.messages.session import InterruptRequested, StateChanged
from cueline.messages.turns import MAX_DTMF_DIGITS, DtmfInputUpdated, KeyPressed
from cueline.runtime.dispatcher import Dispatcher
from cueline.session.agent_registry import AgentRegistry
from cueline.session.card_numbers import CardNumberDetector

_REDACTED_KEY = "•"
_MIN_EXTRA_KEY_WAIT_MS = 1000
"""An entry that has the expected length stays open at least this long, in case it has more keys."""
_EXTRA_KEY_WAIT_FACTOR = 2
"""For a slow typist, that wait is this multiple of the entry's longest interval between keys."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DtmfCapture:
    """Routes the next entry to a tool's `result` future, so that it becomes no turn."""

    result: asyncio.Future[str]
    max_digits: int
    """The expected length. `result` may be shorter or longer, and is never truncated to it."""
    is_private: bool
    on_first_key: Callable[[], None]


class DtmfCollector:
    """`is_private_default` is true if an earlier session with this call id asked for private digits."""

    def __init__(self, dispatcher: Dispatcher, registry: AgentRegistry, *, is_private_default: bool) -> None:
        self._dispatcher = dispatcher
        self._registry = registry
        self._is_private_default = is_private_default
        self.last_entry = ""
        self.is_capture_ending = False
        """A captured entry has reached its expected length, and its tool has not resumed yet."""
        self._keys = ""
        self._entry_count = 0
        self._is_entry_private = False
        self._card_detector = CardNumberDetector()
        self._buffered_keys: list[str] = []
        """Keys whose `KeyPressed` is deferred until the entry is known not to be a card number."""
        self._entry_timer: asyncio.TimerHandle | None = None
        self._capture: DtmfCapture | None = None
        self._last_key_ms = 0
        self._max_key_interval_ms = 0
        self._is_end_key_expected = False
        """The last key completed a captured entry by its length, so an end key may still follow it."""
        self._deferred_updates: list[DtmfInputUpdated] = []
        self._is_agent_speaking = False
        self._is_closed = False
        dispatcher.add_listener(StateChanged, self._handle_state_changed)

    @property
    def is_private(self) -> bool:
        """True if a key that is pressed now is private, whether or not it is part of a card number."""
        if self._capture:
            return self._capture.is_private
        return self._is_private_default or self._registry.settings.private_keys

    @property
    def may_redact_next_key(self) -> bool:
        """A key's tone precedes its event, so recorded audio must be blanked while this is true."""
        if self._keys or self.is_private:
            return True
        return self._card_detector.expects_card_digits(self._dispatcher.clock.now())

    def handle_key(self, key: str) -> None:
        """Add `key` to the current entry, and end that if it is complete."""
        settings = self._registry.settings
        now_ms = self._dispatcher.clock.now()
        interval_ms = now_ms - self._last_key_ms
        self._last_key_ms = now_ms
        is_end_key = key in settings.keypad_end_keys
        is_first_key = not self._keys
        was_end_key_expected = self._is_end_key_expected and interval_ms < settings.keypad_wait_ms
        self._is_end_key_expected = False
        if is_end_key and is_first_key and was_end_key_expected:
            return
        capture = self._capture
        self._max_key_interval_ms = 0 if is_first_key else max(self._max_key_interval_ms, interval_ms)
        self._is_entry_private = self.is_private or (self._is_entry_private and not is_first_key)
        if is_first_key or not is_end_key:
            self._keys += key
        self._card_detector.record_key(now_ms)
        self._buffered_keys.append(key)
        if self._is_entry_private or self._card_detector.can_disclose(self._keys):
            self._flush_keys(redact=self._is_entry_private)
        if capture and is_first_key:
            capture.on_first_key()
            if self._is_agent_speaking and settings.keys_interrupt:
                self._dispatcher.send(InterruptRequested())
        if self._is_closed:  # the messages above may have closed the session
            return
        has_expected_length = capture is not None and len(self._keys) == capture.max_digits
        self._is_end_key_expected = has_expected_length and not is_end_key
        if is_end_key or len(self._keys) >= MAX_DTMF_DIGITS:
            self._end_entry()
            return
        timeout_ms = settings.keypad_wait_ms
        if has_expected_length:
            self.is_capture_ending = True
            extra_key_wait_ms = _EXTRA_KEY_WAIT_FACTOR * self._max_key_interval_ms
            timeout_ms = min(timeout_ms, max(_MIN_EXTRA_KEY_WAIT_MS, extra_key_wait_ms))
        self._cancel_timer()
        self._entry_timer = self._dispatcher.clock.call_at(now_ms + timeout_ms, self._end_entry)
        self._publish_entry(is_complete=False)

    def enable_private_default(self) -> None:
        """Make every later entry private, unless a tool captures it as public."""
        if not self._is_private_default:
            self._is_private_default = True
            self._dispatcher.send(PrivateInputRequested())

    @contextmanager
    def capture_entry(self, capture: DtmfCapture) -> Iterator[None]:
        """Route the next entry to `capture`. On exit, discard the keys of an incomplete one."""
        if self._keys:  # these were meant for something else, or were typed ahead of the prompt
            self._is_entry_private |= capture.is_private and bool(self._buffered_keys)
            self._end_entry()
        self._capture = capture
        try:
            yield
        finally:
            self.is_capture_ending = False
            if self._capture is capture:
                self._cancel_timer()
                self._keys = ""
                self._capture = None
                self._flush_keys(redact=True)

    def close(self) -> None:
        """Stop the entry timer, and publish the deferred keys as redacted."""
        self._is_closed = True
        self._cancel_timer()
        self._flush_keys(redact=True)

    def _cancel_timer(self) -> None:
        if self._entry_timer:
            self._entry_timer.cancel()

    def _end_entry(self) -> None:
        self._cancel_timer()
        self.last_entry = self._keys
        if self._is_entry_private:
            self._card_detector.reset()
        else:
            self._is_entry_private = self._card_detector.classify_entry(self._keys)
        self._flush_keys(redact=self._is_entry_private)
        self._publish_entry(is_complete=True)
        capture = self._capture
        self._capture = None
        self._keys = ""
        self._entry_count += 1
        if capture and not capture.result.done():
            capture.result.set_result(self.last_entry.rstrip(self._registry.settings.keypad_end_keys))

    def _flush_keys(self, *, redact: bool) -> None:
        end_keys = self._registry.settings.keypad_end_keys
        while self._buffered_keys:
            key = self._buffered_keys.pop(0)
            self._dispatcher.send(KeyPressed(_REDACTED_KEY if redact and key not in end_keys else key))

    def _publish_entry(self, *, is_complete: bool) -> None:
        if self._capture is None:
            is_redacted = self._is_entry_private or bool(self._buffered_keys)
            visible_text = f"{len(self._keys)} keys, withheld" if is_redacted else self._keys
            self._deferred_updates.append(
                DtmfInputUpdated(self._entry_count, f"(keypad: {visible_text})", is_complete)
            )
            self._flush_updates()

    def _handle_state_changed(self, changed: StateChanged) -> None:
        self._is_agent_speaking = changed.state == "speaking"
        if self._deferred_updates:
            self._flush_updates()

    def _flush_updates(self) -> None:
        if self._registry.settings.keys_interrupt or not self._is_agent_speaking:
            updates = self._deferred_updates
            self._deferred_updates = []
            for update in updates:
                self._dispatcher.send(update)
