"""Conversion of the OpenAPI schema to tables for the API reference page."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

Schema = dict[str, Any]


@dataclass(frozen=True)
class ApiField:
    name: str
    type: str
    required: bool
    note: str


@dataclass(frozen=True)
class ApiOperation:
    method: str
    path: str
    description: str
    parameters: list[ApiField]
    body: list[ApiField]
    reply: list[ApiField]


def _format_type(schema: Schema) -> str:
    if "$ref" in schema:
        return str(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return " or ".join(map(_format_type, schema["anyOf"]))
    if "enum" in schema:
        return " or ".join(map(json.dumps, schema["enum"]))
    if schema.get("type") == "array":
        return f"[{_format_type(schema.get('items', {}))}]"
    return str(schema.get("format") or schema.get("type", "any"))


def _build_field(name: str, schema: Schema, required: bool) -> ApiField:
    default = f"Default: {json.dumps(schema['default'])}." if schema.get("default") is not None else ""
    return ApiField(
        name, _format_type(schema), required, f"{schema.get('description', '')} {default}".strip()
    )


class ApiReference:
    def __init__(self, openapi: Schema) -> None:
        self._models: dict[str, Schema] = openapi["components"]["schemas"]
        self.groups: dict[str, list[ApiOperation]] = defaultdict(list)
        for path, methods in openapi["paths"].items():
            for method, spec in methods.items():
                self.groups[spec.get("tags", ["other"])[0]].append(self._build_operation(method, path, spec))
        self.types = {name: self._list_schema_fields(model) for name, model in sorted(self._models.items())}

    def _build_operation(self, method: str, path: str, spec: Schema) -> ApiOperation:
        success_response: Schema = next(
            (response for code, response in spec["responses"].items() if code.startswith("2")), {}
        )
        return ApiOperation(
            method.upper(),
            path,
            spec.get("description") or spec["summary"].capitalize() + ".",
            [
                _build_field(parameter["name"], parameter["schema"], parameter.get("required", False))
                for parameter in spec.get("parameters", [])
            ],
            self._list_body_fields(spec.get("requestBody", {})),
            self._list_body_fields(success_response),
        )

    def _list_body_fields(self, message: Schema) -> list[ApiField]:
        return self._list_schema_fields(
            message.get("content", {}).get("application/json", {}).get("schema", {})
        )

    def _list_schema_fields(self, schema: Schema) -> list[ApiField]:
        schema = schema.get("anyOf", [schema])[0]
        model = self._models[_format_type(schema)] if "$ref" in schema else schema
        required = model.get("required", ())
        return [
            _build_field(name, property_schema, name in required)
            for name, property_schema in model.get("properties", {}).items()
        ]
