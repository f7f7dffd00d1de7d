"""Validates a model's arguments against the JSON Schema of an MCP tool."""

import copy
import itertools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import referencing
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, validators
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from cueline.tools.definition import AGAIN_PARAMETER
from cueline.tools.signature import InvalidArgumentsError

CONTEXT_PARAMETER = "cueline context"
"""The keyword argument that passes the `ToolContext` to an MCP tool's function."""

_FORMAT_CHECKER = FormatChecker(("date", "email", "uuid"))  # Other formats depend on optional packages.
_EXTRA_PROPERTY_KEYWORDS = {"patternProperties", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "$ref"}
_MAX_ERROR_COUNT = 5
_MAX_ERROR_CHARS = 300


class InvalidSchemaError(Exception):
    """A tool's input schema is malformed, or has a reference that does not resolve within it."""


class SchemaSignature:
    """A `ToolSignature` for a JSON Schema. Raises `InvalidSchemaError` if `schema` cannot be used.

    A property named `again` collides with Cueline's own flag, so the model sees it under an alias.
    """

    context_parameter: str | None = CONTEXT_PARAMETER

    def __init__(self, description: str, schema: dict[str, Any]) -> None:
        self.description = description.strip()
        self._validator = _create_validator(schema)
        self._required_names = schema.get("required", [])
        self._allows_extra_arguments = _allows_extra_properties(schema)
        properties: dict[str, Any] = schema.get("properties", {})
        self._aliases = _create_aliases(properties)
        self._original_names = {alias: name for name, alias in self._aliases.items()}
        self.schema: dict[str, Any] = {
            **{key: value for key, value in schema.items() if key != "$schema"},
            "type": "object",
            "properties": {self._get_model_name(name): subschema for name, subschema in properties.items()},
            "required": [self._get_model_name(name) for name in self._required_names],
        }

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the coerced `arguments`, or raise `InvalidArgumentsError`.

        Defaults are filled in, so that omitting one does not hide a duplicate tool call.
        """
        properties = self.schema["properties"]
        coerced_arguments = {name: value for name, value in arguments.items() if name not in properties}
        # A server silently drops a misspelled argument, which would hide a duplicate tool call.
        error_messages = [
            f"Unknown argument `{name}`. The arguments are: {', '.join(properties) or 'none'}."
            for name in coerced_arguments
            if not self._allows_extra_arguments or name == CONTEXT_PARAMETER
        ]
        for name, schema in properties.items():
            value = self._coerce_argument(name, schema, arguments.get(name, msgspec.UNSET))
            if value is not msgspec.UNSET:
                coerced_arguments[name] = value
        if not error_messages:
            error_messages = self._collect_error_messages(coerced_arguments)
        if error_messages:
            raise InvalidArgumentsError("\n".join(error_messages))
        return coerced_arguments

    def restore_argument_names(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return `arguments` with each alias replaced by the server's name for that property."""
        return {self._get_server_name(name): value for name, value in arguments.items()}

    def _get_model_name(self, server_name: str) -> str:
        return self._aliases.get(server_name, server_name)

    def _get_server_name(self, model_name: str) -> str:
        return self._original_names.get(model_name, model_name)

    def _coerce_argument(self, name: str, schema: Any, value: Any) -> Any:
        """Return the value to send, or `UNSET` to omit the argument."""
        is_valid = self._validator.evolve(schema=schema).is_valid
        is_optional = self._get_server_name(name) not in self._required_names
        if value is msgspec.UNSET or (value is None and is_optional and not is_valid(None)):
            has_default = isinstance(schema, dict) and "default" in schema and is_valid(schema["default"])
            return copy.deepcopy(schema["default"]) if is_optional and has_default else msgspec.UNSET
        candidates = [value]
        if type(value) is int:
            candidates.append(str(value))
        elif isinstance(value, str):
            with suppress(msgspec.DecodeError, RecursionError):
                candidates.append(msgspec.json.decode(value))
        return next(filter(is_valid, candidates), value)

    def _collect_error_messages(self, arguments: dict[str, Any]) -> list[str]:
        errors = self._validator.iter_errors(self.restore_argument_names(arguments))
        error_messages = []
        for top_level_error in itertools.islice(errors, _MAX_ERROR_COUNT):
            error = best_match([top_level_error])
            message = error.message[:_MAX_ERROR_CHARS]
            path = [str(component) for component in error.absolute_path]
            if path:
                path[0] = self._get_model_name(path[0])
                error_messages.append(f"Argument `{'.'.join(path)}`: {message}.")
            else:
                message = message.replace(repr(AGAIN_PARAMETER), repr(self._get_model_name(AGAIN_PARAMETER)))
                error_messages.append(f"{message}.")
        return error_messages


def _create_validator(schema: dict[str, Any]) -> Validator:
    validator_class = validators.validator_for(schema, default=Draft202012Validator)
    try:
        validator_class.check_schema(schema)
    except SchemaError as error:
        raise InvalidSchemaError(f"its input schema is not valid: {error.message}") from None
    root_resource = referencing.Resource.from_contents(schema, default_specification=DRAFT202012)
    registry = referencing.Registry[Any]()  # Unlike the default registry, an empty one fetches no URL.
    _check_references(root_resource, registry.resolver_with_root(root_resource))
    return validator_class(schema, registry=registry, format_checker=_FORMAT_CHECKER)


def _check_references(resource: referencing.Resource[Any], resolver: Any) -> None:
    for keyword in ("$ref", "$dynamicRef"):
        reference = resource.contents.get(keyword) if isinstance(resource.contents, dict) else None
        if reference:
            try:
                resolver.lookup(reference)
            except Unresolvable:
                raise InvalidSchemaError(f"its input schema refers to {reference}, outside itself") from None
    for subresource in resource.subresources():
        _check_references(subresource, resolver.in_subresource(subresource))


def _allows_extra_properties(schema: dict[str, Any]) -> bool:
    """Unlike JSON Schema, this treats a schema that lists `properties` as closed by default."""
    if schema.keys() & _EXTRA_PROPERTY_KEYWORDS:
        return True
    if "additionalProperties" in schema:
        return schema["additionalProperties"] is not False
    return "properties" not in schema


def _create_aliases(properties: Mapping[str, Any]) -> dict[str, str]:
    if AGAIN_PARAMETER not in properties:
        return {}
    alias = AGAIN_PARAMETER
    while alias in properties:
        alias += "_"
    return {AGAIN_PARAMETER: alias}
