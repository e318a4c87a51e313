from decimal import Decimal
from enum import StrEnum
from typing import Literal

import pytest
from pydantic import BaseModel

from atoll.gateway.parse import argument_value

STRING = {"type": "string"}


class Version(StrEnum):
    NEW = "3.10"


class Install(BaseModel):
    version: Version
    fallback: Version | None
    jobs: Literal["auto"] | int
    price: Decimal


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("version", "3.10", "3.10"),
        ("version", "3.20", "3.20"),
        ("fallback", "3.10", "3.10"),
        ("fallback", "None", None),
        ("jobs", "4", 4),
        ("price", "1.10", "1.10"),
        ("other", "1.10", 1.1),
    ],
)
def test_a_pydantic_model_gets_its_types(key, text, value):
    assert repr(argument_value(text, key, Install.model_json_schema())) == repr(value)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"enum": ["3.10", 4]}, "3.10"),
        ({"enum": ["auto", 3.1]}, 3.1),
        ({"const": "3.10"}, "3.10"),
        ({"allOf": [{"description": "x"}, {"$ref": "#/definitions/a~1b"}]}, "3.10"),
        ({"allOf": [{"type": ["string", "number"]}, {"type": "number"}]}, 3.1),
        ({"oneOf": [{"type": "array"}, {"anyOf": [STRING]}]}, "3.10"),
        ({"anyOf": [{"type": "string", "pattern": "^[a-z]+$"}, {"type": "number"}]}, 3.1),
        ({"type": ["string", "number"], "not": STRING}, 3.1),
        ({"if": {"type": "number"}, "then": False}, "3.10"),
        ({"maxLength": 9}, "3.10"),
        ({"$ref": "#text"}, "3.10"),
        ({"$ref": "urn:text"}, "3.10"),
        ({"$ref": "#/definitions/list/anyOf/0"}, "3.10"),
        ({"$ref": "#/properties/key"}, 3.1),
        ({"$ref": "#/missing"}, 3.1),
        ({"type": "string", "pattern": "(", "minLength": "x", "anyOf": 3}, "3.10"),
        ({"type": {"a": 1}, "enum": 3, "not": [], "pattern": 7, "maxLength": -1}, 3.1),
    ],
    ids=str,
)
def test_every_keyword_of_an_argument_is_followed(schema, value):
    definitions = {"a/b": STRING | {"$anchor": "text"}, "list": {"anyOf": [STRING | {"$id": "urn:text"}]}}
    assert argument_value("3.10", "key", {"properties": {"key": schema}, "definitions": definitions}) == value


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/all", "$defs": {"all": {"properties": {"key": STRING}}}},
        {"allOf": [{"properties": {"other": {}}}, {"properties": {"key": STRING}}]},
        {"oneOf": [{"properties": {"other": {}}, "additionalProperties": False}, {"properties": {"key": STRING}}]},
        {"additionalProperties": STRING},
        {"patternProperties": {"^k": STRING}, "additionalProperties": {"type": "number"}},
        {"if": {"required": ["other"]}, "then": {"properties": {"key": STRING}}},
    ],
    ids=str,
)
def test_an_argument_may_be_declared_anywhere(parameters):
    assert argument_value("3.10", "key", parameters) == "3.10"
