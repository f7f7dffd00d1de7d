"""Validation of a transfer's destination."""

import re

from cueline.tools.definition import ToolError

_E164_NUMBER = re.compile(r"\+[1-9][0-9]{1,14}")
_NUMBER_SEPARATOR = re.compile(r"[ ().-]")
_SIP_URI = re.compile(r"sips?:[A-Za-z0-9_.!~*'()&=+$,;?/%:@\[\]-]{1,250}")


def normalize_transfer_target(target: str) -> str:
    """Return a SIP URI unchanged, or a phone number in E.164 form, which starts with `+`.

    Raises:
        ToolError: `target` is neither.
    """
    if _SIP_URI.fullmatch(target):
        return target
    number = _NUMBER_SEPARATOR.sub("", target.removeprefix("tel:"))
    if _E164_NUMBER.fullmatch(number):
        return number
    raise ToolError("the destination must be a number with its country code, like +14155550100, or a SIP URI")
