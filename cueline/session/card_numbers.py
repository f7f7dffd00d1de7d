"""Detects a payment card number in DTMF input, whether it comes as one entry or as several."""

import re
from collections import deque
from collections.abc import Iterator, Sequence

_SEQUENCE_TIMEOUT_MS = 15_000
_MIN_CARD_DIGITS = 13
_MAX_CARD_DIGITS = 19
_MAX_ISSUER_DIGITS = 8  # these identify the issuer, not the account
_MAX_PHONE_DIGITS = 11
_MAX_MENU_DIGITS = 3
_CARD_PREFIXES = tuple("23456")
_NON_DIGIT = re.compile(r"[^0-9]")


class CardNumberDetector:
    """Tracks a sequence: the entries since the last interval of `_SEQUENCE_TIMEOUT_MS` without a key."""

    def __init__(self) -> None:
        self._groups: deque[str] = deque(maxlen=_MAX_CARD_DIGITS)
        self._has_card = False
        self._deadline_ms = 0

    def record_key(self, timestamp_ms: int) -> None:
        """Extend the sequence to a key at `timestamp_ms`, or start a new one if it has timed out."""
        if timestamp_ms > self._deadline_ms:
            self.reset()
        self._deadline_ms = timestamp_ms + _SEQUENCE_TIMEOUT_MS

    def reset(self) -> None:
        """Start a new sequence."""
        self._groups.clear()
        self._has_card = False

    def classify_entry(self, keys: str) -> bool:
        """Add the complete entry `keys` to the sequence, and return whether it must be redacted."""
        digits = _NON_DIGIT.sub("", keys)
        if not digits:
            return False
        is_menu_choice = len(digits) == 1 and bool(self._groups) and len(self._groups[-1]) > 1
        self._groups.append(digits)
        if is_menu_choice:  # as in "press 1 to confirm that number"
            return False
        is_long = len(digits.lstrip("01")) >= _MIN_CARD_DIGITS  # "00" and "011" start phone numbers
        self._has_card |= is_long or any(map(_may_hold_account_digits, self._iter_candidates()))
        return self._has_card

    def can_disclose(self, keys: str) -> bool:
        """Return whether the incomplete entry `keys` is safe to publish, whichever keys follow."""
        digit_count = len(_NON_DIGIT.sub("", keys))
        return digit_count <= _MAX_MENU_DIGITS and not (
            digit_count and self._may_reach_account_digits(digit_count)
        )

    def expects_card_digits(self, timestamp_ms: int) -> bool:
        """Return whether a digit at `timestamp_ms` could continue a card number past its issuer digits."""
        return timestamp_ms <= self._deadline_ms and self._may_reach_account_digits(1)

    def _may_reach_account_digits(self, digit_count: int) -> bool:
        lengths = (sum(map(len, groups)) + digit_count for groups in self._iter_candidates())
        return self._has_card or any(length > _MAX_ISSUER_DIGITS for length in lengths)

    def _iter_candidates(self) -> Iterator[Sequence[str]]:
        """Yield each suffix of the sequence whose first entry could start a card number."""
        groups = list(self._groups)
        for index, group in enumerate(groups):
            if group.startswith(_CARD_PREFIXES):
                yield groups[index:]


def _may_hold_account_digits(groups: Sequence[str]) -> bool:
    """Return whether `groups` extend past a card's issuer digits, and are not a phone number or similar."""
    digit_count = sum(map(len, groups))
    *earlier_groups, last_group = groups
    is_only_number = len(last_group) > 1 and all(len(group) == 1 for group in earlier_groups)
    return digit_count > (_MAX_PHONE_DIGITS if is_only_number else _MAX_ISSUER_DIGITS)
