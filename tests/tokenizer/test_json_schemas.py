"""A schema allows just its values, however JSON escapes them. jsonschema is the judge."""

import collections
import datetime
import ipaddress
import itertools
import json
import random
import re

import jsonschema
import numpy as np
import pytest
from support import slow
from tool_samples import styled

from jaxllama.errors import SettingError
from jaxllama.structured.backend import compiled_for_bytes
from jaxllama.structured.bitmask import bitmask_words
from jaxllama.structured.constraints import checked_constraint, matches
from jaxllama.structured.matcher import start_matcher
from jaxllama.structured.tool_grammar import tool_constraint

TEXTS = ["", "a", "b", "ab", "Zürich", "a/b", '"\\', "\n\x01\x7f", "🦙", "a🦙", "\uffff", "É7"]
NUMBERS = [0, 1, -1, 2, 7, 10, 99, 100, 0.5, -0.5, 1.25, 1e-5, 2.5e-7, -1e-30, 123.456, 1e22]
PATTERNS = ["^a", "b$", "ü", r"^[^a]*$", r"^.{2}$", r"(^a|🦙)\/?", r"^[a-z]+$|^$", r"(?i)^[à-ÿ]\d"]
KEYS = ["a", "b", "ü/🦙"]


def start_of(**option):
    return compiled_for_bytes(checked_constraint(**option).lark)


def takes(start, text):
    state = start.deep_copy()
    return state.consume_tokens(list(text.encode())) and state.is_accepting()


def escaped(value, rng):
    """As JSON, with each character plain or escaped at random."""

    def character(c):
        units = c.encode("utf-16-be").hex()
        long = "".join(rf"\u{rng.choice([u, u.upper()])}" for u in re.findall("....", units))
        return rng.choice([long, json.dumps(c, ensure_ascii=False)[1:-1].replace("/", r"\/")])

    def string(match):
        return f'"{"".join(map(character, json.loads(match[0])))}"'

    return re.sub(r'"(\\.|[^"\\])*"', string, json.dumps(value))


def random_value(rng, depth=2):
    kind = rng.randrange(6 if depth else 4)
    if kind == 4:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 5:
        return {k: random_value(rng, depth - 1) for k in [*KEYS, "z"] if rng.random() < 0.5}
    return rng.choice([TEXTS, TEXTS, NUMBERS[:-1], [None, True, False]][kind])


def random_schema(rng, depth=2, with_logic=False):
    """Only one `with_logic` has keywords under which a grammar may leave out valid values."""

    def part():
        return random_schema(rng, depth - 1, with_logic) if depth else rng.random() < 0.8

    def parts():
        return [part() for _ in range(rng.randrange(1, 4))]

    def count():
        return rng.randrange(4)

    def number():
        return rng.choice(NUMBERS[:-1])

    makers = {
        "string": {"pattern": lambda: rng.choice(PATTERNS), "minLength": count, "maxLength": count},
        "number": dict.fromkeys(("minimum", "maximum", "exclusiveMinimum"), number),
        "integer": {"exclusiveMaximum": number, "minimum": number, "multipleOf": lambda: 2},
        "array": {"prefixItems": parts, "items": part, "minItems": count, "maxItems": count},
        "object": {
            "properties": lambda: {key: part() for key in KEYS},
            "required": lambda: KEYS[: count()],
            "additionalProperties": part,
            "patternProperties": lambda: {"^[bz]": part()},
            "minProperties": lambda: 1,
        },
        "boolean": {"enum": lambda: [random_value(rng, 1) for _ in range(9)]},
    }
    if with_logic:
        makers["array"] |= {"contains": part, "maxContains": count, "unevaluatedItems": part}
        makers["object"] |= {
            **dict.fromkeys(("minProperties", "maxProperties"), count),
            **dict.fromkeys(("propertyNames", "unevaluatedProperties"), part),
            "patternProperties": lambda: {"^[bz]": part(), rng.choice(PATTERNS[:-1]): part()},
            "dependentRequired": lambda: {"b": ["a", "z"]},
            "dependentSchemas": lambda: {"a": part()},
        }
    kind = rng.choice([*makers, *["object"] * with_logic])
    schema = {key: make() for key, make in makers[kind].items() if rng.random() < 0.5}
    schema |= {"type": kind} if rng.random() < 0.5 else {}
    if "patternProperties" in schema:
        schema.setdefault("additionalProperties", True)
    if depth and rng.random() < 0.4:
        schema[rng.choice(["anyOf", "allOf"])] = parts()
    if depth and with_logic and rng.random() < 0.6:
        condition = {"if": part(), "then": part(), "else": part()}
        schema |= rng.choice([{"oneOf": parts()}, {"not": part()}, condition])
    if "items" in schema and rng.random() < 0.3:
        schema["items"] = {"$ref": "#"}
    return schema


def random_text(start, rng):
    """One that the grammar takes, or None if it grew too long. It never meets a dead end."""
    state, text = start.deep_copy(), b""
    while len(text) < 150:
        if state.is_accepting() and (state.is_stopped() or rng.random() < 0.3):
            return text.decode()
        mask = np.unpackbits(np.frombuffer(state.compute_bitmask(), np.uint8), bitorder="little")
        assert not state.is_error(), text
        if not (options := np.flatnonzero(mask[:255]).tolist()):
            return text.decode()
        closing = [byte for byte in options if byte in b'"]},\\']
        text += bytes([rng.choice(closing if closing and rng.random() < 0.4 else options)])
        assert state.consume_token(text[-1])
    return None


def orders(value):
    """With each object's keys in every order."""
    if isinstance(value, list):
        return [list(items) for items in itertools.product(*map(orders, value))]
    if not isinstance(value, dict):
        return [value]
    pairs = itertools.product(*([(k, x) for x in orders(v)] for k, v in value.items()))
    return [dict(order) for own in pairs for order in itertools.permutations(own)]


@pytest.mark.parametrize("count", [50, slow(200)])
def test_random_schemas_allow_just_their_values_however_escaped(count):
    rng, seen = random.Random(count), {True: 0, False: 0, "walks": 0}
    for _ in range(count):
        schema, values = random_schema(rng), [random_value(rng) for _ in range(30)]
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        try:
            start = start_of(json_schema=schema)
        except SettingError as e:
            assert "Unsatisfiable" in str(e) and not any(map(is_valid, values)), schema
            continue
        for value in values:
            seen[valid := is_valid(value)] += 1
            texts = (escaped(own, rng) for own in (orders(value) if valid else [value]))
            assert any(takes(start, text) for text in texts) == valid, (schema, value)
        for text in filter(None, (random_text(start, rng) for _ in range(4))):
            seen["walks"] += 1
            assert is_valid(json.loads(text)), (schema, text)
    assert min(seen.values()) > count


@pytest.mark.parametrize("count", [30, slow(150)])
def test_random_logic_allows_no_invalid_value_and_most_valid_ones(count):
    rng, seen = random.Random(count), collections.Counter()
    for _ in range(count):
        schema, values = random_schema(rng, with_logic=True), [random_value(rng) for _ in range(20)]
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        try:
            start = start_of(json_schema=schema)
        except SettingError as e:
            assert re.search("Unsatisfiable|(oneOf|not|minProperties) at #", str(e)), schema
            continue
        for value in values:
            is_taken = any(takes(start, json.dumps(own)) for own in orders(value)[:24])
            seen[is_valid(value), is_taken] += 1
            assert is_valid(value) or not is_taken, (schema, value)
        for text in filter(None, (random_text(start, rng) for _ in range(3))):
            assert is_valid(json.loads(text)), (schema, text)
    assert seen[True, True] > max(count, 10 * seen[True, False]) and seen[False, False] > count


ESCAPED = r'"Z\u00fcrich \u00DC\/\ud83e\uDD99"'
CITY = json.loads(ESCAPED)
STRINGS = [
    {"type": "string"},
    {"type": "string", "minLength": 10, "maxLength": 10},
    {"type": "string", "pattern": r"^\p{L}+ \p{Lu}/[\x{1F900}-\x{1F9FF}]$"},
    {"enum": ["Zurich", CITY]},
    {"const": CITY},
]


@pytest.mark.parametrize("schema", STRINGS)
def test_escapes_are_allowed_in_a_schema_a_grammar_and_a_call(schema):
    holder = {"type": "object", "properties": {CITY: schema}, "required": [CITY]}
    text = f"{{{ESCAPED}: {ESCAPED}}}"
    for each in (holder, {"type": "object"}):
        assert takes(start_of(json_schema=each), text)
    assert takes(start_of(grammar=f'start: "%json " %json {json.dumps(holder)}'), "%json " + text)
    tool = {"type": "function", "function": {"name": "f", "parameters": holder}}
    tokenizer = styled("llama3")
    constraint, ends = tool_constraint(tokenizer, [tool], "required"), tokenizer.eos_ids
    size = tokenizer.vocab_size
    matcher = start_matcher(constraint, tokenizer, n_tokens=size, end_ids=ends, prompt=[97])
    for token in tokenizer.encode(f'{{"name": "f", "parameters": {text}}}', bos=False):
        matcher.fill_bitmask(mask := np.zeros(bitmask_words(size), np.int32))
        assert mask[token // 32] >> token % 32 & 1
        matcher.accept_token(token)
    assert matcher.is_complete


def test_half_a_character_and_an_unknown_escape_are_not_allowed():
    start = start_of(json_schema={"type": "string"})
    for inside in (r"\ud83e", r"\udd99", r"\ud83e\u0041", r"\x41", r"\'", r"\u00f", "\n"):
        assert not takes(start, f'"{inside}"')


@pytest.mark.parametrize("count", [25, slow(150)])
def test_a_range_allows_its_numbers_with_or_without_an_exponent(count):
    rng = random.Random(count)

    def number():
        return rng.choice([-1, 1]) * rng.randrange(10 ** rng.randrange(5)) / 10 ** rng.randrange(7)

    for _ in range(count):
        bounds = sorted([number(), number() + 1e-9])
        names = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = {
            "type": "number",
            **dict(rng.sample([*zip(names, bounds, strict=True)], rng.randint(1, 2))),
        }
        start, is_valid = (
            start_of(json_schema=schema),
            jsonschema.Draft202012Validator(schema).is_valid,
        )
        near = [float(f"{bound * factor:.9e}") for bound in bounds for factor in (1, 0.999, 1.001)]
        for value in filter(None, [*near, *(number() for _ in range(10)), 1e-200, -1e200]):
            for text in (repr(value), f"{value:.12e}", f"{value:.12E}".replace("+0", "")):
                assert takes(start, text) == is_valid(json.loads(text)), (schema, text)
    unbounded = start_of(json_schema={"type": "number"})
    assert all(takes(unbounded, text) for text in ("25e-2", "-0.0", "0e0", "1e300", "1E+2"))
    assert not any(takes(unbounded, text) for text in ("1e999", "01", "1.", "9" * 400 + ".0"))


@pytest.mark.parametrize(
    ("name", "parse", "good", "bad"),
    [
        ("date", datetime.date.fromisoformat, "2000-02-29", "1900-02-29"),
        ("time", datetime.time.fromisoformat, "23:59:01.5+01:00", "24:00:00Z"),
        (
            "date-time",
            datetime.datetime.fromisoformat,
            "2024-02-29T00:00:00Z",
            "2023-02-29T00:00:00Z",
        ),
        ("ipv4", ipaddress.IPv4Address, "192.0.2.255", "192.0.2.256"),
        ("ipv6", ipaddress.IPv6Address, "2001:db8::192.0.2.1", "1::2::3"),
        ("uuid", None, "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ("duration", None, "P1Y2MT3M4S", "P1S"),
        ("email", None, "a.b+c@example.org", "a..b@example.org"),
        ("hostname", None, "a-b.example", "a-.example"),
        ("uri", None, "https://a@example.org:80/b/%20?c=/d#e", "https://example.org/a b"),
    ],
)
def test_a_format_allows_its_strings(name, parse, good, bad):
    rng, start = random.Random(0), start_of(json_schema={"type": "string", "format": name})
    assert takes(start, escaped(good, rng)) and not takes(start, escaped(bad, rng))
    for text in filter(None, (random_text(start, rng) for _ in range(20 if parse else 0))):
        parse(json.loads(text).upper())


def test_a_thousand_optional_properties_are_enforced():
    named = {f"field_{i}": {"type": "integer", "maximum": i} for i in range(1000)}
    tokenizer, schema = styled("llama3"), {"type": "object", "properties": named}
    constraint, size = checked_constraint(json_schema=schema), tokenizer.vocab_size

    def fits(value):
        ends = tokenizer.eos_ids
        matcher = start_matcher(constraint, tokenizer, n_tokens=size, end_ids=ends, prompt=[97])
        for token in tokenizer.encode(json.dumps(value), bos=False):
            matcher.fill_bitmask(mask := np.zeros(bitmask_words(size), np.int32))
            if not mask[token // 32] >> token % 32 & 1:
                return False
            matcher.accept_token(token)
        return matcher.is_complete

    assert fits({"field_0": 0, "field_500": 500, "field_999": 7, "other": None})
    assert not fits({"field_0": 0, "field_500": 501})


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!a+$)\w",
        r"^a(?=.b)",
        r"(^c)?a[.[b-]|{",
        r"(?x) ^a \ b # c",
        r"^(?i:a)b{1,}?$",
        r"(?s)^a.b",
        r"^(?P<n>a|^)[\w|]{0}b",
        r"\A\x61\s*\S",
    ],
)
def test_a_pattern_means_what_it_does_to_python(pattern):
    rng, start = random.Random(0), start_of(json_schema={"type": "string", "pattern": pattern})
    for text in ("a b", "ab", "Ab", "AB", "abb", "a\nb", "b", "cab", "a"):
        assert takes(start, escaped(text, rng)) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        *(({"pattern": p}, "The pattern") for p in ("(a", "a)", "[a", "a^b", r"\b", "(?<=a)", "*")),
        *(({"pattern": p}, "The pattern") for p in ("a{2,1}", r"\p{Nope}", "a\\", "(?m)^a")),
        ({"minLength": "3"}, "minLength: 3 at # will not do"),
        ({"type": "text"}, "type: text"),
        ({"multipleOf": 0.123456789123}, "#/multipleOf: .*too many digits"),
        ({"type": "string", "format": "uuid", "maxLength": 35}, "Unsatisfiable"),
    ],
)
def test_a_faulty_schema_is_refused_with_its_cause(schema, cause):
    with pytest.raises(SettingError, match=f"^json_schema: .*{cause}"):
        checked_constraint(json_schema=schema)


@pytest.mark.slow
def test_many_objects_with_optional_properties_fit_in_one_grammar():
    objects = {f"o{i}": {"properties": {f"{c}{i}": {} for c in "abcde"}} for i in range(400)}
    constraint = checked_constraint(json_schema={"properties": objects})
    assert matches(constraint, '{"o399": {"a399": 1, "e399": 2}}')
