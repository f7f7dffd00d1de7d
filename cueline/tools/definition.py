"""`Tool`, and the exceptions and return types that a tool function uses."""

import dataclasses
from collections.abc import Callable
from types import MethodType
from typing import Any, Literal, Protocol, Self

import msgspec

from cueline.actors.text import has_words
from cueline.messages.chat import ToolSpec
from cueline.messages.tools import ToolInfo
from cueline.tools.signature import InvalidArgumentsError, get_parameters

AGAIN_PARAMETER = "again"
_AGAIN_SCHEMA = {"type": "boolean", "description": "Only if the caller wants this done a second time."}


class ToolError(Exception):
    """Raise this from a tool that has had no effect. The model reads the message and may try again."""


class NoAnswerError(Exception):
    """A sub-dialogue or a DTMF request ended without a value: the caller declined, hung up or timed out.

    It is not a `ToolError`, since only the tool knows whether it has had an effect by then.
    """


class Verbatim(msgspec.Struct, frozen=True):
    """Return this from a tool to have `words` spoken in place of the model's reply. Empty means no reply."""

    words: str
    result: object = None
    """The tool result that the history holds. The default is `words`."""

    def __post_init__(self) -> None:
        if not isinstance(self.words, str):
            raise TypeError(f"Verbatim takes the words as a str, not {self.words!r}")


class ToolSignature(Protocol):
    """The parameters of a tool. `context_parameter` names the one that takes the `ToolContext`."""

    description: str
    schema: dict[str, Any]
    context_parameter: str | None

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return keyword arguments that msgspec can encode, or raise `InvalidArgumentsError`."""


@dataclasses.dataclass(frozen=True, eq=False)
class Tool:
    """A function that the model can call. Create one with `@tool`; `ToolOptions` describes the fields."""

    name: str
    description: str
    function: Callable[..., Any]
    signature: ToolSignature
    kind: Literal["write", "repeatable", "read"] = "write"
    timeout_ms: int = 30_000
    filler: str | None = None
    after_speech: bool = False
    cancellable: bool = False
    sensitive: bool = False
    confirm: str | Callable[..., str] | None = None
    needs_instance: bool = False
    """True for a method that is not bound yet."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        if instance is None or not self.needs_instance:
            return self
        confirm = self.confirm
        if callable(confirm) and "self" in get_parameters(confirm):
            confirm = MethodType(confirm, instance)
        function = MethodType(self.function, instance)
        return dataclasses.replace(self, function=function, confirm=confirm, needs_instance=False)

    @property
    def info(self) -> ToolInfo:
        """The options that the actors need."""
        return msgspec.convert(self, ToolInfo, from_attributes=True)

    @property
    def spec(self) -> ToolSpec:
        """The declaration that the model reads. A write gets the extra parameter `again`."""
        schema = self.signature.schema
        if self.kind == "write":
            schema = {**schema, "properties": {**schema["properties"], AGAIN_PARAMETER: _AGAIN_SCHEMA}}
        return ToolSpec(self.name, self.description, schema)

    def parse_arguments(self, arguments: str) -> tuple[dict[str, Any], bool]:
        """Return the validated JSON `arguments` and the `again` flag. Raises `InvalidArgumentsError`."""
        try:
            fields = msgspec.json.decode(arguments.strip() or "{}", type=dict[str, Any] | None) or {}
            accepts_again_flag = (
                self.kind == "write" or AGAIN_PARAMETER not in self.signature.schema["properties"]
            )
            has_again_flag = accepts_again_flag and fields.pop(AGAIN_PARAMETER, False) in (True, "true")
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise InvalidArgumentsError(f"The arguments must be one JSON object: {error}") from None
        return self.signature.validate(fields), has_again_flag

    def render_confirmation_prompt(self, arguments: dict[str, Any], session: object = None) -> str | None:
        """Return the confirmation prompt for `arguments`, or None if the tool requires no confirmation.

        A `confirm` function gets the arguments that it names, and `session` if it names that.
        """
        if self.confirm is None:
            return None
        if isinstance(self.confirm, str):
            text = self.confirm.format(**arguments)
        else:
            parameters = get_parameters(self.confirm)
            accepts_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            keywords = {name: value for name, value in arguments.items() if accepts_all or name in parameters}
            if "session" in parameters:
                keywords.setdefault("session", session)
            text = self.confirm(**keywords)
        if not (isinstance(text, str) and has_words(text)):
            raise TypeError(f"`confirm` must return a str with at least one word, not {text!r}")
        return text

    def get_deduplication_key(self, arguments: dict[str, Any]) -> str:
        """Return a key that is equal for equal `arguments`. Idempotency keys derive from it."""
        builtins = msgspec.to_builtins(arguments, str_keys=True, order="sorted")
        return self.name + msgspec.json.encode(_convert_whole_floats(builtins), order="sorted").decode()


def _convert_whole_floats(value: object) -> object:
    if isinstance(value, dict):
        return {key: _convert_whole_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_whole_floats(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
