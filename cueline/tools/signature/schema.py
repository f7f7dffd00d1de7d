"""Builds the JSON Schema of a tool's parameters."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import inspect as msgspec_inspect

from cueline.tools.signature.annotations import FieldDescriptions, ToolParameter, unwrap_type

_STRING_FORMATS = {msgspec_inspect.DateTimeType: "date-time", msgspec_inspect.TimeType: "time"}
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "anyOf", "additionalProperties", "propertyNames")
_OMITTED_KEYWORDS = ("title", "discriminator")


def build_schema(
    parameters: dict[str, ToolParameter],
    field_descriptions: FieldDescriptions,
    *,
    allows_extra_arguments: bool,
) -> dict[str, Any]:
    """Return an object schema with one property per parameter. Only recursive types use `$ref`."""
    annotations = [parameter.annotation for parameter in parameters.values()]
    parameter_schemas, components = msgspec.json.schema_components(annotations)
    _add_field_descriptions(components, field_descriptions)
    inliner = _ReferenceInliner(components)
    properties = {
        name: _build_property(parameter, parameter_schema, inliner)
        for (name, parameter), parameter_schema in zip(parameters.items(), parameter_schemas, strict=True)
    }
    schema = {
        "type": "object",
        "properties": properties,
        "required": [name for name, parameter in parameters.items() if parameter.is_required],
        "additionalProperties": allows_extra_arguments,
    }
    if inliner.recursive_definitions:
        schema["$defs"] = inliner.recursive_definitions
    return schema


def _add_field_descriptions(components: dict[str, Any], field_descriptions: FieldDescriptions) -> None:
    for component in components.values():
        class_name, _, _ = component.get("title", "").partition("[")
        for field_name, field_schema in component.get("properties", {}).items():
            if description := field_descriptions.get((class_name, field_name)):
                field_schema["description"] = description


def _build_property(parameter: ToolParameter, schema: dict[str, Any], inliner: _ReferenceInliner) -> Any:
    property_schema = inliner.inline_references(schema)
    if parameter.description and "description" not in schema:
        property_schema["description"] = parameter.description
    # Without `format`, the model cannot tell a time from any other string.
    if string_format := _STRING_FORMATS.get(type(unwrap_type(parameter.type_info))):
        property_schema.setdefault("format", string_format)
    if not parameter.is_required and parameter.default is not None:
        with suppress(TypeError):  # A sentinel has no JSON form.
            property_schema["default"] = msgspec.json.decode(msgspec.json.encode(parameter.default))
    return property_schema


class _ReferenceInliner:
    def __init__(self, components: dict[str, Any]) -> None:
        self.recursive_definitions: dict[str, Any] = {}
        """The components that refer to themselves, and so keep their `$ref`."""
        self._components = components

    def inline_references(self, schema: Any, ancestor_names: tuple[str, ...] = ()) -> Any:
        """Return a copy of `schema` without titles, and with each non-recursive `$ref` expanded."""
        if isinstance(schema, list):
            return [self.inline_references(subschema, ancestor_names) for subschema in schema]
        if not isinstance(schema, dict):
            return schema
        result: dict[str, Any] = {}
        for keyword, value in schema.items():
            if keyword == "$ref":
                _, _, name = value.rpartition("/")
                if name in ancestor_names:
                    result[keyword] = value
                    self._add_recursive_definition(name)
                else:
                    result = self.inline_references(self._components[name], (*ancestor_names, name)) | result
            elif keyword == "properties":
                result[keyword] = {
                    name: self.inline_references(subschema, ancestor_names)
                    for name, subschema in value.items()
                }
            elif keyword in _SUBSCHEMA_KEYWORDS:
                result[keyword] = self.inline_references(value, ancestor_names)
            elif keyword not in _OMITTED_KEYWORDS:
                result[keyword] = value
        _add_enum_type(result)
        return result

    def _add_recursive_definition(self, name: str) -> None:
        if name not in self.recursive_definitions:
            self.recursive_definitions[name] = {}  # This placeholder terminates the recursion.
            self.recursive_definitions[name] = self.inline_references(self._components[name], (name,))


def _add_enum_type(schema: dict[str, Any]) -> None:
    """Some APIs reject an `enum` that has no `type`."""
    value_types = {type(value) for value in schema.get("enum", ())}
    if value_types == {str}:
        schema.setdefault("type", "string")
    elif value_types == {int}:
        schema.setdefault("type", "integer")
