"""Derives a tool's description, JSON Schema and argument validation from its function."""

import functools
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Mapping
from typing import Any

import docstring_parser
import msgspec

from cueline.tools.signature.annotations import (
    FieldDescriptions,
    ToolParameter,
    add_error_context,
    is_context_annotation,
    parse_parameter,
    resolve_annotation,
)
from cueline.tools.signature.conversion import convert_argument
from cueline.tools.signature.schema import build_schema

_SECTION_TITLE = "(?:Args|Arguments|Parameters|Params|Keyword Args|Other Parameters|Returns?|Yields|Raises)"
_INDENTED_LINES = r"(?:\n+[ \t].*)*"
_DOCSTRING_SECTION = re.compile(
    rf"^{_SECTION_TITLE}:.*{_INDENTED_LINES}"  # Google
    rf"|^{_SECTION_TITLE}\n-+(?:\n(?!.+\n-+$).*)*"  # NumPy
    rf"|^:(?:param|arg|key|type|return|rtype|raise)[^:\n]*:.*{_INDENTED_LINES}",  # reST
    re.MULTILINE,
)


class InvalidArgumentsError(ValueError):
    """The arguments of a tool call are invalid. The model reads the message, so it says what to correct."""


class Signature:
    """The description and schema of `function` for the model, and the validator for its arguments.

    Args:
        function: The tool's function, which may be a method, a partial, a wrapper or a callable object.
        context_type: The type that marks the context parameter, which the model does not see.

    Raises:
        TypeError: A model could not call `function` as it is declared.
    """

    def __init__(self, function: Callable[..., object], context_type: type) -> None:
        inner_function, bound_keywords, docstring = _unwrap_function(function)
        self.description = re.sub(r"\n{3,}", "\n\n", _DOCSTRING_SECTION.sub("", docstring)).strip()
        self.context_parameter: str | None = None
        self._parameters: dict[str, ToolParameter] = {}
        self._allows_extra_arguments = False

        tool_label = f"Tool {getattr(inner_function, '__qualname__', inner_function)}"
        if inspect.isgeneratorfunction(inner_function) or inspect.isasyncgenfunction(inner_function):
            raise TypeError(f"{tool_label} is a generator; return its result instead of yielding it")
        descriptions = {
            entry.arg_name: entry.description for entry in docstring_parser.parse(docstring).params
        }
        field_descriptions: FieldDescriptions = {}
        for name, parameter in get_parameters(function).items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self._allows_extra_arguments = True
            elif name not in bound_keywords:
                with add_error_context(f"{tool_label}, parameter `{name}`"):
                    annotation = resolve_annotation(parameter, inner_function)
                    if is_context_annotation(annotation, context_type):
                        self._set_context_parameter(name)
                    else:
                        self._parameters[name] = parse_parameter(
                            annotation,
                            default=parameter.default,
                            docstring_description=descriptions.get(name),
                            field_descriptions=field_descriptions,
                        )
        # Even through **kwargs, the model must not override `self`, the context or a partial's arguments.
        self._reserved_names = bound_keywords | {
            name
            for name, parameter in get_parameters(inner_function).items()
            if parameter.kind is not parameter.VAR_KEYWORD
        }
        self.schema: dict[str, Any] = build_schema(
            self._parameters, field_descriptions, allows_extra_arguments=self._allows_extra_arguments
        )

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Convert decoded JSON to typed keyword arguments with defaults, or raise `InvalidArgumentsError`."""
        if not isinstance(arguments, dict):
            raise InvalidArgumentsError("The arguments must be a JSON object.")
        keyword_arguments = {name: value for name, value in arguments.items() if name not in self._parameters}
        error_messages = [
            f"Unknown argument `{name}`. The arguments are: {', '.join(self._parameters) or 'none'}."
            for name in keyword_arguments
            if not self._allows_extra_arguments or name in self._reserved_names
        ]
        for name, parameter in self._parameters.items():
            try:
                keyword_arguments[name] = convert_argument(arguments.get(name, msgspec.UNSET), parameter)
            except (msgspec.ValidationError, OverflowError) as error:
                message = str(error).replace("`$", f"`{name}")
                schema_json = msgspec.json.encode(self.schema["properties"][name]).decode()
                error_messages.append(f"Argument `{name}`: {message}. Its schema is {schema_json}.")
        if error_messages:
            raise InvalidArgumentsError("\n".join(error_messages))
        return keyword_arguments

    def _set_context_parameter(self, name: str) -> None:
        if self.context_parameter:
            raise TypeError(f"`{self.context_parameter}` already takes the context; remove one")
        self.context_parameter = name


def get_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of `function`, whose annotations may name types that do not exist at runtime."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters


def _unwrap_function(function: Any) -> tuple[Any, set[str], str]:
    """Return the innermost function, the keywords that partials have bound, and the outermost docstring."""
    bound_keywords: set[str] = set()
    docstring = None
    while True:
        if function.__doc__ != functools.partial.__doc__:
            docstring = docstring or inspect.getdoc(function)
        call_method = inspect.getattr_static(type(function), "__call__", None)
        if isinstance(function, functools.partial):
            bound_keywords |= function.keywords.keys()
            function = function.func
        elif inspect.ismethod(function):
            function = function.__func__
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif inspect.isfunction(call_method):
            function = call_method
        else:
            return function, bound_keywords, docstring or ""
