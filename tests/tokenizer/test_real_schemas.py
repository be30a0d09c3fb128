"""Schemas as people, OpenAPI and pydantic write them, through the bitmasks that a model gets."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import re
import sys
from typing import Annotated, Literal

import llguidance
import numpy as np
import pydantic
import pytest
from support import slow
from tokenizer_samples import sample
from tool_samples import styled

from benchmarks import schemas as benchmark
from jaxllama.errors import SettingError
from jaxllama.structured import backend
from jaxllama.structured.bitmask import bitmask_words
from jaxllama.structured.constraints import checked_constraint
from jaxllama.structured.json_formats import FORMATS
from jaxllama.structured.tool_grammar import tool_constraint

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def draft(number):
    return {"$schema": f"http://json-schema.org/draft-0{number}/schema#"}


def holding(**properties):
    return {"type": "object", "properties": properties}


def set_of(item, **more):
    return {"type": "array", "items": item, "uniqueItems": True, **more}


@pytest.fixture(scope="module")
def walker():
    return benchmark.Walker(styled("llama3"))


def outputs(walker, schema, count):
    constraint, rng = checked_constraint(json_schema=schema), random.Random(0)
    plain = schema if isinstance(schema, dict) else schema.model_json_schema()
    keys = list(benchmark.property_names(plain))
    found = list(filter(None, (walker.walk(constraint, keys, rng) for _ in range(count))))
    assert len(found) > count // 2
    return found


def allows(walker, constraint, tokens, size=None):
    matcher = walker.started(constraint)
    mask = np.empty(bitmask_words(size or styled("llama3").vocab_size), np.int32)
    for token in tokens:
        matcher.fill_bitmask(mask)
        if not mask[token // 32] >> token % 32 & 1:
            return False
        matcher.accept_token(token)
    return matcher.is_complete


def takes(walker, schema, value):
    tokens = styled("llama3").encode(json.dumps(value), bos=False)
    return allows(walker, checked_constraint(json_schema=schema), tokens)


# Each has a schema, values that it must allow, and values that it must not.
CASES = {
    "annotations": (
        {**TEXT, "x-a": {"not": {}}, "maxlength": 1, "format": "colour", "definitions": {"a": 1}},
        ["red"],
        [1],
    ),
    "idle keywords": (
        {"type": "array", "uniqueItems": False, "minProperties": 9, "pattern": "(", "if": False},
        [[{}, {}]],
        [{}],
    ),
    "properties named like keywords": (
        holding(title=INTEGER, required=TEXT, nullable={"const": {"title": 1}}, **{"$ref": TEXT}),
        [{"title": 1, "required": "", "nullable": {"title": 1}, "$ref": "#"}],
        [{"title": ""}, {"nullable": {}}, {"$ref": 1}],
    ),
    "ids, anchors and pointers": (
        {
            "$id": "https://example.org/a/root.json",
            "$defs": {
                "a/b ~": {"$anchor": "one", "const": 1},
                "inner": {"$id": "in.json", "$ref": "#/$defs/x", "$defs": {"x": {"const": 2}}},
                "x": {"const": 3},
            },
            "prefixItems": [
                {"$ref": ref}
                for ref in ("#one", "#/$defs/a~1b%20~0", "in.json", "root.json#/$defs/x")
            ],
        },
        [[1, 1, 2, 3]],
        [[2], [1, 2], [1, 1, 3], [1, 1, 2, 2]],
    ),
    "draft 3": (
        {
            **draft(3),
            "properties": {
                "a": {"type": ["null", {**INTEGER, "divisibleBy": 2}], "required": True}
            },
            "extends": {"properties": {"b": {"type": "any", "disallow": "string"}}},
            "dependencies": {"c": "b"},
        },
        [{"a": None}, {"a": 4, "b": 1, "c": 1}],
        [{}, {"a": 3}, {"a": 2, "b": ""}, {"a": 2, "c": 1}],
    ),
    "draft 4": (
        {
            **draft(4),
            "definitions": {"a": {"id": "#a", "minimum": 0, "exclusiveMinimum": True}},
            "items": [{"$ref": "#a"}, {"maximum": 1, "exclusiveMaximum": False}],
            "additionalItems": TEXT,
        },
        [[0.5, 1, "a"]],
        [[0], [1, 2], [1, 1, 1]],
    ),
    "what the draft ignores tells no options apart": (
        {
            **draft(7),
            "definitions": {"a": TEXT},
            "oneOf": [{"$ref": "#/definitions/a", "maxLength": 1}, {"minLength": 1}],
        },
        ["", 1],
        ["a", "ab"],
    ),
    "oneOf by the keys that are there": (
        holding(a=TEXT, b=TEXT) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": ""}, {"b": ""}],
        [{}, {"a": "", "b": ""}],
    ),
    "oneOf of closed objects": (
        {"oneOf": [holding(a=TEXT, **{k: TEXT}) | {"additionalProperties": False} for k in "bc"]},
        [{"a": "", "b": ""}, {"c": ""}],
        [{}, {"a": ""}],
    ),
    "oneOf of numbers": (
        {"oneOf": [INTEGER, {"type": "number", "minimum": 2}]},
        [1, 2.5],
        [2, 3.0],
    ),
    "not": (
        {"not": {"anyOf": [{"enum": ["a", 1, None]}, {**TEXT, "pattern": r"^\d+$"}]}},
        ["b", 2, 0.5, True, {}],
        ["a", 1, 1.0, None, "12", "٣", "1\n"],
    ),
    "if": (
        holding(kind={"enum": ["a", "b"]}, size=INTEGER)
        | {"if": holding(kind={"const": "a"}), "then": {"required": ["size"]}},
        [{"kind": "a", "size": 1}, {"kind": "b"}],
        [{"kind": "a"}, {}],
    ),
    "counts of properties": (
        holding(a=TEXT, b=TEXT, c=TEXT, d=TEXT) | {"minProperties": 2, "maxProperties": 3},
        [{"a": "", "d": ""}, {"b": "", "c": "", "d": ""}, {"c": "", "z": 1}],
        [{"a": ""}, dict.fromkeys("abcd", ""), dict.fromkeys("abcz", "")],
    ),
    "keys": (
        {
            "patternProperties": {r"^\w+$": INTEGER, "^a": {"minimum": 5}},
            "additionalProperties": TEXT,
            "propertyNames": {"maxLength": 2},
        },
        [{"b": 1, "ab": 5, "a-": None, "-": ""}],
        [{"ab": 1}, {"abc": 5}, {"-": 1}, {"é": ""}],
    ),
    "contains": ({"items": INTEGER, "contains": {"const": 7}}, [[7, 1]], [[], [1], [7, ""]]),
    "unevaluatedProperties": (
        {"allOf": [holding(a=TEXT)], **holding(b=TEXT), "unevaluatedProperties": False},
        [{"a": "", "b": ""}],
        [{"c": ""}],
    ),
    "what the draft ignores evaluates nothing": (
        {
            "$schema": "https://json-schema.org/draft/2019-09/schema",
            "prefixItems": [{"type": ["integer", "null"]}],
            "unevaluatedItems": {"type": "null"},
        },
        [[None]],
        [[1]],
    ),
    "sets": (
        holding(a=set_of(TEXT), b=set_of({"type": "number"}), c=set_of({"enum": [1, "1", True]})),
        [{"a": ["b", "bc", "a,", ""], "b": [1, 11, 1.5], "c": [True, 1, "1"]}],
        [{"a": ["b", "a", "b"]}, {"a": ["", ""]}, {"b": [1, 1.0]}, {"c": ["1", "1"]}],
    ),
    "sets in a list": (
        {
            "type": "array",
            "items": set_of({**INTEGER, "multipleOf": 2, "minimum": 0, "maximum": 5}),
        },
        [[[4, 0, 2], [], [4, 2]]],
        [[[0], [2, 2]]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_schema_allows_what_it_means_and_nothing_invalid(walker, name):
    schema, good, bad = CASES[name]
    is_valid = benchmark.validator_of(schema).is_valid
    for value in good:
        assert is_valid(value) and takes(walker, schema, value), value
    for value in bad:
        assert not is_valid(value) and not takes(walker, schema, value), value
    for text in outputs(walker, schema, 4):
        assert is_valid(json.loads(text)), text


@pytest.mark.parametrize(
    "schema", [{**TEXT, "enum": ["a"]}, {"$ref": "#/$defs/a"}, {"allOf": [{"$ref": "#/$defs/a"}]}]
)
def test_nullable_adds_null(walker, schema):
    schema = {"$defs": {"a": {"const": "a"}}, **holding(x=schema | {"nullable": True})}
    assert [takes(walker, schema, {"x": x}) for x in ("a", None, "b")] == [True, True, False]
    schema["properties"]["x"]["nullable"] = False
    assert not takes(walker, schema, {"x": None})


@pytest.mark.parametrize(
    ("item", "values"),
    [
        ({**TEXT, "pattern": '^[é"\n]?$'}, ["é", '"', "", "\n"]),
        ({**INTEGER, "multipleOf": 5000, "minimum": 0, "maximum": 10000}, [0, 10000, 5000]),
        ({"type": "number", "multipleOf": 0.1, "minimum": 0.1, "maximum": 0.3}, [0.3, 0.1, 0.2]),
        (
            {"anyOf": [{"enum": [1, True]}, {"type": "number", "minimum": 1, "maximum": 1}]},
            [1, True],
        ),
    ],
)
def test_a_set_ends_when_its_values_run_out(walker, item, values):
    matcher = walker.started(checked_constraint(json_schema=set_of(item)))
    assert all(map(matcher.try_token, json.dumps(values).encode()[:-1]))
    assert not matcher.try_token(ord(",")) and matcher.try_token(ord("]"))


def test_a_lexer_error_ends_only_the_request_that_causes_it(walker, monkeypatch):
    limits = llguidance.LLParserLimits(max_lexer_states=200)
    monkeypatch.setattr(backend, "_limits", lambda: limits)
    constraint = checked_constraint(regex="[ab]*a[ab]{19}c")
    culprit, neighbour = walker.started(constraint), walker.started(constraint)
    assert all(map(neighbour.try_token, b"a" * 10))
    with pytest.raises(SettingError, match="too many states"):
        for token in random.Random(0).choices(b"ab", k=999):
            culprit.check_start()
            culprit.accept_token(token)
    assert all(map(neighbour.try_token, b"b" * 10 + b"c")) and neighbour.is_complete
    assert allows(walker, constraint, b"a" * 20 + b"c")


def test_a_set_is_followed_through_escapes_drafts_and_calls(walker):
    tokenizer, constraint = styled("llama3"), checked_constraint(json_schema=set_of(TEXT))
    assert not allows(walker, constraint, list(rb'["a","\u0061"]'))
    matcher, masks = (
        walker.started(constraint),
        np.empty((20, bitmask_words(tokenizer.vocab_size)), np.int32),
    )
    assert matcher.fill_draft_bitmasks(masks, list(b'["a","b","a"]')) == len('["a","b","a')
    assert matcher.fill_draft_bitmasks(masks, list(b'["b","a","ab"]')) == len('["b","a","ab"]')
    # Each token is first a draft, which is taken back.
    matcher = walker.started(checked_constraint(json_schema=set_of(INTEGER)))
    for token in b"[1,1":
        assert matcher.fill_draft_bitmasks(masks, [token, *b","])
        matcher.accept_token(token)
    assert not matcher.try_token(ord("]"))
    assert all(map(matcher.try_token, b"1]"))

    function = {"name": "f", "parameters": holding(a=set_of(INTEGER))}
    constraint = tool_constraint(
        tokenizer, [{"type": "function", "function": function}], "required"
    )
    for items in ([1, 2], [1, 1]):
        call = json.dumps({"name": "f", "parameters": {"a": items}})
        assert allows(walker, constraint, list(call.encode())) == (items == [1, 2])


@pytest.mark.slow
def test_a_set_is_followed_through_tokens_that_span_its_commas(request):
    tokenizer = sample("llama3", request).tokenizer
    walker, constraint = benchmark.Walker(tokenizer), checked_constraint(json_schema=set_of(TEXT))
    for text in ('["a","",",","b"]', '["a", "b"]', '["a","b","a"]', '["a","",""]', '[",",","]'):
        tokens, items = tokenizer.encode(text, bos=False), json.loads(text)
        if not (is_allowed := allows(walker, constraint, tokens, tokenizer.vocab_size)):
            tokens = [token for c in text for token in tokenizer.encode(c, bos=False)]
            is_allowed = allows(walker, constraint, tokens, tokenizer.vocab_size)
        assert is_allowed == (len(set(items)) == len(items)), text


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Literal["black"] = "black"


class WhiteCat(Cat):
    colour: Literal["white"] = "white"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friend: "Pet | None" = None


AnyCat = Annotated[Cat | WhiteCat, pydantic.Field(discriminator="colour")]
Pet = Annotated[AnyCat | Dog, pydantic.Field(discriminator="kind")]
Dog.model_rebuild()
Level = enum.IntEnum("Level", "LOW HIGH")
# Every value fits both classes, and only the function tells them apart.
ByFunction = Annotated[
    Annotated[Dog, pydantic.Tag("a")] | Annotated[pydantic.create_model("B"), pydantic.Tag("b")],
    pydantic.Discriminator(lambda _: "b"),
]

TYPES = [
    (Pet, {"kind": "dog", "friend": {"kind": "cat", "colour": "white"}}),
    (pathlib.Path, "/a/b c"),
    (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    (pydantic.HttpUrl, "https://example.org:8080/a?b=c"),
    (pydantic.AnyUrl, "mailto:a@example.org"),
    (decimal.Decimal, "-1.50"),
    (pydantic.condecimal(max_digits=4, decimal_places=2, ge=0), 19.99),
    (datetime.timedelta, "P1DT2H"),
    (frozenset[Literal["a", "b"]], ["b", "a"]),
    (ByFunction, {"kind": "dog"}),
    (pydantic.NaiveDatetime, "2024-02-29T01:02:03"),
    (dict[Level, bool], {"2": True}),
    (dict[int, bool], {"-1": True}),
    (dict[pydantic.constr(pattern="^a", max_length=3), int], {"ab": 1}),
    slow(tuple[pydantic.UUID1, pydantic.UUID3, pydantic.UUID5], None),
    slow(pydantic.AnyHttpUrl, "http://localhost"),
    slow(pydantic.conset(int, min_length=3), [3, 1, 2]),
    slow(bytes, "abc"),
    slow(pydantic.Base64Bytes, "YQ=="),
    slow(datetime.datetime, "2024-02-29T01:02:03Z"),
    slow(fractions.Fraction, "1/3"),
    slow(pydantic.IPvAnyAddress, "::1"),
    slow(pydantic.IPvAnyInterface, "192.0.2.1/24"),
    slow(ipaddress.IPv4Network, "192.0.2.128/25"),
    slow(ipaddress.IPv6Network, "2001:db8::/32"),
    slow(re.Pattern, r"^(a|[b-]+)\d{1,3}$"),
]


@pytest.mark.parametrize(("annotation", "example"), TYPES)
def test_what_pydantic_describes_parses_in_pydantic(walker, annotation, example):
    model = pydantic.RootModel[annotation]
    assert example is None or takes(walker, model, example)
    for text in outputs(walker, model, 6):
        model.model_validate_json(text)


@pytest.mark.slow
def test_every_format_that_jsonschema_checks_is_enforced(walker):
    for name in benchmark.validator_of({}).format_checker.checkers:
        schema = {**TEXT, "format": name}
        assert name in FORMATS
        for text in outputs(walker, schema, 4):
            benchmark.validator_of(schema).validate(json.loads(text))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (set_of(holding(b=TEXT)), "uniqueItems"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"oneOf": [{**TEXT, "format": name} for name in ("date", "uuid")]}, "oneOf"),
        # Each would leave only some of its options, or an option only with a stray key.
        ({"oneOf": [{**TEXT, "format": "date"}, {"const": "now"}]}, "oneOf"),
        ({"oneOf": [TEXT, holding(b=TEXT), holding(c=TEXT)]}, "oneOf"),
        ({**INTEGER, "not": {"multipleOf": 2}}, "not"),
        ({"$dynamicRef": "#a"}, r"\$dynamicRef"),
        ({"$ref": "https://example.org/a.json"}, r"\$ref .*"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_place(schema, keyword):
    with pytest.raises(SettingError, match=f"{keyword} at #/properties/a "):
        checked_constraint(json_schema=holding(a=schema))
    assert checked_constraint(json_schema={"$defs": {"unused": schema}})


@pytest.mark.slow
def test_a_long_union_is_accepted(walker):
    options = [holding(tag={"const": i}) | {"required": ["tag"]} for i in range(500)]
    assert [takes(walker, {"oneOf": options}, {"tag": i}) for i in (499, 500)] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "schema",
    [
        {"dependencies": {f"a{i}": [f"b{i}"] for i in range(40)}},
        {"allOf": [{"contains": {"const": i}, "maxContains": 400} for i in range(1000)]},
        {"patternProperties": {f"^{i}$": {} for i in range(300)}},
    ],
)
def test_logic_that_multiplies_meets_the_limit(schema):
    with pytest.raises(SettingError, match="limit of 4,000,000"):
        checked_constraint(json_schema=schema)


def test_the_benchmark_counts_refusals_and_fails_on_an_invalid_output(
    tmp_path, monkeypatch, capsys
):
    for name, schema in {"a": holding(a=INTEGER), "b": set_of(holding(a=TEXT))}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(schema))
    monkeypatch.setattr(benchmark, "load_tokenizer", lambda _: styled("llama3"))
    monkeypatch.setattr(sys, "argv", ["schemas", str(tmp_path)])
    assert benchmark.main() == 0
    assert "Accepted 1 of 2: 50.0%\nRefusals: {'uniqueItems': 1}" in capsys.readouterr().out
    monkeypatch.setattr(benchmark.Walker, "walk", lambda *_: '{"a": ""}')
    assert benchmark.main() == 1
