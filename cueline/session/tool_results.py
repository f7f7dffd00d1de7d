"""Converts a tool's return value to the fields of `ToolEnded`. The ToolExecutor applies any effect."""

from typing import NamedTuple

from cueline.actors.tools import result_text
from cueline.messages.end_call import EndCallEffect
from cueline.messages.tools import HandoffEffect
from cueline.runtime.serialization import replace_lone_surrogates
from cueline.session.result_encoding import ResultEncodingError, encode_result
from cueline.tools.definition import Verbatim


class EncodedResult(NamedTuple):
    """A tool's return value in a form that a message can hold."""

    output: str = ""
    verbatim_text: str | None = None
    encoding_error: str | None = None
    """Why the tool's result is missing from `output`."""
    effect: EndCallEffect | HandoffEffect | None = None


def encode_value(value: object) -> EncodedResult:
    """Encode a return value that has no effect, or the `result` of one that has."""
    verbatim_text = None
    if isinstance(value, Verbatim):
        verbatim_text = replace_lone_surrogates(value.words)
        value = (verbatim_text or None) if value.result is None else value.result
    try:
        return EncodedResult(encode_result(value), verbatim_text)
    except ResultEncodingError as error:
        return EncodedResult(result_text.RESULT_NOT_SERIALIZABLE, verbatim_text, str(error))


def encode_with_effect(value: object, effect: EndCallEffect | HandoffEffect) -> EncodedResult:
    """Encode the `result` of a `Handoff`, `HangUp` or `Transfer`. None gives an empty output."""
    encoded = EncodedResult() if value is None else encode_value(value)
    return encoded._replace(effect=effect)


def encode_failed_handoff(value: object) -> EncodedResult:
    """Encode the `result` of a `Handoff` whose agent could not be registered."""
    encoded = encode_value(value)
    return encoded._replace(output=f"{encoded.output}\n{result_text.HANDOFF_FAILED}", verbatim_text=None)
