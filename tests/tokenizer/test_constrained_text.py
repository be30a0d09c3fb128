"""Whatever tokens a constraint's masks allow, the decoded text matches it."""

import itertools
import json
import re
import subprocess
import sys
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from tokenizer_samples import HI, SMALL, sample
from tool_samples import ADD, NOW, STYLES, TOOLS, reply_ids, styled, written

from jaxllama.errors import SettingError
from jaxllama.structured.bitmask import bitmask_words
from jaxllama.structured.constraints import checked_constraint
from jaxllama.structured.matcher import start_matcher
from jaxllama.structured.tool_grammar import tool_constraint
from jaxllama.tokenizer import ToolCall

PADDING = 70
SHORT = {"type": "string", "maxLength": 4}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dög"]
    age: int = pydantic.Field(ge=0, lt=30)
    friend: "Pet | None" = None


SCHEMAS = [
    Pet,
    {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3},
    {"enum": ['a"\\', "🦙", None, 1.5, {"k": [True]}]},
    {"type": "number", "exclusiveMinimum": -2.5, "maximum": 7},
    {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 2**63 - 1},
    {"type": "string", "pattern": r"^[a-c]{2}\d\n?$"},
    {"type": "string", "format": "date"},
    {"oneOf": [SHORT, {"type": "boolean"}], "title": "Either"},
    {"type": "array", "prefixItems": [{"const": 1}, {"type": "null"}], "items": False},
    {"type": "object", "patternProperties": {"^x[ab]$": SHORT}, "additionalProperties": False},
]
REGEXES = [r"\d{3}-\w{1,4}", r" (the|é|🦙)+\s?", r"[^a-z]{0,3}", r"(?s).{2}/", r"^a|b$", ""]
CHOICES = ["the", " the", "the end", "", "🦙\n", '"\\\x7f\x00', "</s>"]
GRAMMAR = """
start: sum " = " %json {"type": "boolean"}  // a comment with <this> and ~
sum: NUMBER
   | "(" sum ("+" | "<") sum ")"
NUMBER: /[0-9]/~1..2
"""


@pytest.fixture(scope="module", params=[*SMALL, "llama2", "llama3"])
def tokenizer(request):
    return sample(request.param, request).tokenizer


def ends_of(tokenizer):
    return (*tokenizer.eos_ids, tokenizer.vocab_size + 1)


def started(tokenizer, constraint, prompt, **changes):
    settings = {"n_tokens": tokenizer.vocab_size + PADDING, "end_ids": ends_of(tokenizer)}
    return start_matcher(constraint, tokenizer, prompt=prompt, **settings | changes)


def new_masks(tokenizer, count):
    return np.full((count, bitmask_words(tokenizer.vocab_size + PADDING)), -1, np.int32)


def allowed(tokenizer, matcher):
    [mask] = new_masks(tokenizer, 1)
    matcher.fill_bitmask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool))


def fits(tokenizer, constraint, text):
    matcher = started(tokenizer, constraint, tokenizer.encode("the"))
    for token in [*reply_ids(tokenizer, text), tokenizer.eos_ids[0]]:
        if token not in allowed(tokenizer, matcher):
            return False
        matcher.accept_token(token)
    return True


def prompts_of(tokenizer):
    """With no text yet, with some, and with half a character."""
    return [[tokenizer.eos_ids[0]], tokenizer.encode("the"), tokenizer.encode("a🦙")[:-1]]


def walks(tokenizer, constraint, count=6):
    """The prompt and the tokens of each random walk that ends, less its end token."""
    rng, ends, found = np.random.default_rng(0), ends_of(tokenizer), []
    for prompt in prompts_of(tokenizer) * (count // 3):
        matcher, tokens = started(tokenizer, constraint, prompt), []
        while len(tokens) < 300:
            options = allowed(tokenizer, matcher)
            assert all((end in options) == matcher.is_complete for end in ends)
            token = int(rng.choice(options))
            if matcher.is_complete and rng.random() < 0.3:
                token = ends[0]
            matcher.accept_token(token)
            if token in ends:
                found.append((prompt, tokens))
                break
            tokens.append(token)
    assert len(found) >= count // 2
    return found


def decoded(tokenizer, prompt, tokens):
    stream = tokenizer.stream(prompt)
    return "".join(map(stream.push, tokens)) + stream.flush()


def texts(tokenizer, **option):
    for prompt, tokens in walks(tokenizer, checked_constraint(**option)):
        assert not set(tokens) & set(tokenizer.special_ids.values())
        yield decoded(tokenizer, prompt, tokens)


def test_json_is_valid(tokenizer):
    for schema in SCHEMAS:
        for text in texts(tokenizer, json_schema=schema):
            plain = Pet.model_json_schema() if schema is Pet else schema
            jsonschema.Draft202012Validator(plain).validate(json.loads(text))
            assert not re.search(r"\s\s|\n", re.sub(r'"(\\.|[^"\\])*"', '""', text))


def test_text_matches(tokenizer):
    for regex in REGEXES:
        for text in texts(tokenizer, regex=regex):
            assert re.fullmatch(regex, text, re.ASCII)
    assert set(texts(tokenizer, choices=CHOICES)) <= set(CHOICES)
    for text in texts(tokenizer, grammar=GRAMMAR):
        while (shorter := re.sub(r"\(\d\d?[+<]\d\d?\)", "0", text)) != text:
            text = shorter
        assert re.fullmatch(r"\d\d? = (true|false)", text)


@pytest.mark.parametrize("kind", SMALL)
def test_a_mask_has_every_token_that_fits_and_no_other(kind, request):
    tokenizer, choices = sample(kind, request).tokenizer, ["the end", " in", "he"]
    for prompt in prompts_of(tokenizer)[:2]:
        fit = []
        for token in range(tokenizer.vocab_size):
            text = decoded(tokenizer, prompt, [token])
            is_text = decoded(tokenizer, prompt, [token, token]) != ""
            if is_text and any(choice.startswith(text) for choice in choices):
                fit.append(token)
        matcher = started(tokenizer, checked_constraint(choices=choices), prompt)
        assert allowed(tokenizer, matcher).tolist() == fit


@pytest.mark.parametrize("style", ["plain", "mistral", "llama3"])
def test_masks_for_draft_tokens_are_those_of_single_steps(style):
    tokenizer = styled(style)
    constraint, end = tool_constraint(tokenizer, TOOLS, "required"), tokenizer.eos_ids[0]
    for prompt, tokens in walks(tokenizer, constraint, 3):
        plain, drafting = (started(tokenizer, constraint, prompt) for _ in range(2))
        expected = new_masks(tokenizer, len(tokens) + 1)
        for mask, token in zip(expected, [*tokens, end], strict=True):
            plain.fill_bitmask(mask)
            plain.accept_token(token)
        for i, token in enumerate(tokens):
            right, masks = tokens[i : i + 3], new_masks(tokenizer, 6)
            wrong = end if i % 2 else tokenizer.bos_id
            assert drafting.fill_draft_bitmasks(masks, [*right, wrong, token]) == len(right)
            np.testing.assert_array_equal(masks[: len(right) + 1], expected[i : i + len(right) + 1])
            drafting.accept_token(token)
        assert drafting.is_complete


@pytest.mark.parametrize("style", STYLES)
def test_a_forced_reply_is_a_valid_call(style):
    tokenizer, named = styled(style), {"type": "function", "function": {"name": "add"}}
    assert tool_constraint(tokenizer, TOOLS, "auto") is None
    for choice in ("required", named):
        assert tokenizer.encode_chat(HI, tools=TOOLS, tool_choice=choice)
        for prompt, tokens in walks(tokenizer, tool_constraint(tokenizer, TOOLS, choice)):
            content, calls = tokenizer.parse_calls(tokens, TOOLS, choice, prompt)
            assert (content, bool(calls)) == ("", True)
            assert choice == "required" or [call.name for call in calls] == ["add"]
            for call in calls:
                schema = ADD["function"]["parameters"] if call.name == "add" else {"const": {}}
                jsonschema.Draft202012Validator(schema).validate(call.arguments)


@pytest.mark.parametrize("style", STYLES)
def test_a_strict_tool_need_not_be_called_but_only_by_its_schema(style):
    tokenizer, strict = styled(style), ADD | {"function": ADD["function"] | {"strict": True}}
    constraint = tool_constraint(tokenizer, [strict, NOW], "auto")
    assert fits(tokenizer, constraint, "No call: 1 < {2}.")
    for said in [""] if style == "plain" else ["", "Let me see.\n"]:
        assert fits(tokenizer, constraint, said + written(style, [ToolCall("add", {"a": 99})]))
        assert fits(tokenizer, constraint, said + written(style, [ToolCall("now", {"any": 1})]))
        assert not fits(tokenizer, constraint, said + written(style, [ToolCall("add", {"a": 100})]))


def test_no_way_on_is_an_error_and_never_an_end():
    tokenizer, comma = styled("llama3"), ord(",")
    matcher = started(tokenizer, checked_constraint(regex="a,b"), [], end_ids=[comma])
    with pytest.raises(SettingError, match="Token 98 does not fit"):
        matcher.accept_token(ord("b"))
    matcher.accept_token(ord("a"))
    with pytest.raises(SettingError, match="regex: The reply cannot go on"):
        allowed(tokenizer, matcher)
    with pytest.raises(SettingError, match="needs a token that ends"):
        started(tokenizer, checked_constraint(regex="a"), [], end_ids=[])


def test_rows_with_one_constraint_compile_it_once(monkeypatch):
    import llguidance

    tokenizer = styled("llama3")
    first = started(tokenizer, checked_constraint(json_schema=SHORT), [97])
    first.accept_token(ord('"'))
    monkeypatch.setattr(llguidance, "LLMatcher", None)
    monkeypatch.setattr(llguidance, "LLTokenizer", None)
    second = started(tokenizer, checked_constraint(json_schema=dict(SHORT)), [98], end_ids=[5])
    assert allowed(tokenizer, second).tolist() == [ord('"')]


def test_the_largest_constraints_work():
    tokenizer = styled("llama3")
    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(400)} | {"d400": {"const": 1}}
    rules = "".join(f"R{i}: R{i + 1}\n" for i in range(498))
    for option in (
        {"choices": [f"1{i:08}" for i in range(9999)]},
        {"grammar": f'start: R0\n{rules}R498: "1"'},
        {"json_schema": {"$defs": chain, "$ref": "#/$defs/d0"}},
    ):
        matcher = started(tokenizer, checked_constraint(**option), [97])
        assert allowed(tokenizer, matcher).tolist() == [ord("1")]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


ENDLESS = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("choices", [], "list of strings"),
        ("choices", "yes", "list of strings"),
        ("choices", ["a", 1], "Expected a string"),
        ("choices", ["a"] * 10**6, "limit of 100,000"),
        ("regex", "(a", "unclosed group"),
        ("regex", "a(?=b)", "look-ahead"),
        ("regex", "a\\", "backslash"),
        ("regex", r"a[^\x00-\x{10FFFF}]", "No text can match"),
        ("regex", "a?" * 2001, "limit of 4,000"),
        ("json_schema", {"pattern": "a?" * 2001}, "limit of 4,000"),
        ("json_schema", {"required": list(map(str, range(1001)))}, "limit of 1,000"),
        ("grammar", "start: " + '"a"? ' * 5000, "limit of 10,000"),
        ("json_schema", "{}", "Give a mapping"),
        ("json_schema", {"$ref": "other.json"}, "nothing is fetched"),
        ("json_schema", {"$ref": "#/$defs/a"}, "leads to no schema"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ("json_schema", ENDLESS, "without end"),
        ("json_schema", {"const": 2**53 + 1}, "rounded"),
        ("json_schema", {"minProperties": 2}, "minProperties"),
        ("json_schema", {"items": ["string"]}, "#/items/0 is"),
        ("json_schema", {"anyOf": SHORT}, "anyOf: .* Make it a list"),
        ("json_schema", {"properties": ["a"]}, "properties: .* Make it a mapping"),
        ("json_schema", nested(31), "limit of 30"),
        ("json_schema", {"enum": [0] * 10**6}, "limit of 100,000"),
        ("grammar", "start: missing", "missing"),
        ("grammar", 'start: "a" x\nx: ("b" x)+', "match x"),
        ("grammar", "start: <[1]>", "names a token"),
        ("grammar", 'start: a\na[stop="b"]: /.*/', "stop= in the rule a"),
        ("grammar", "start: A\nA: ~/a/", "negation"),
        ("grammar", '%llguidance {}\nstart: "a"', "%llguidance"),
        ("grammar", 'start: %json {"minProperties": 2}', "minProperties"),
        ("grammar", "start: " + "(" * 9999, "limit of 30"),
    ],
    ids=lambda value: f"{value:.20}" if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(option, value, cause):
    with pytest.raises(SettingError, match=f"^{option}: .*{cause}"):
        checked_constraint(**{option: value})


def test_one_constraint_at_most_and_a_tools_fault_has_its_name():
    assert checked_constraint() is None
    with pytest.raises(SettingError, match="choices and regex cannot be combined"):
        checked_constraint(choices=["a"], regex="a")
    tool = {"type": "function", "function": {"name": "f", "parameters": {"minProperties": 2}}}
    with pytest.raises(SettingError, match=r"parameters of f: minProperties at #"):
        tool_constraint(styled("plain"), [tool], "required")
    strict = ADD | {"function": ADD["function"] | {"strict": True}}
    assert tool_constraint(styled("plain"), [tool, strict], "auto")


def test_importing_the_modules_loads_no_library_for_them():
    program = (
        "import sys, jaxllama.structured.matcher, jaxllama.structured.tool_grammar;"
        "assert not {'llguidance', 'pydantic'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def accepted(schema, texts):
    """Those that the schema's grammar allows, byte by byte."""
    from llguidance import LLMatcher, LLTokenizer

    start = LLMatcher(LLTokenizer("byte"), checked_constraint(json_schema=schema).lark, log_level=0)
    states = {text: start.deep_copy() for text in texts}
    return {t for t, s in states.items() if s.consume_tokens(list(t.encode())) and s.is_accepting()}


@pytest.mark.slow
def test_a_range_allows_just_its_numbers():
    edges = [-2, -1.5, -1, -0.01, 0, 0.01, 0.5, 1, 1.5, 100]
    texts = {repr(round(edge + step, 3)) for edge in edges for step in (0, 0.001, -0.001)}
    keys = itertools.product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    for names, bounds in itertools.product(keys, itertools.combinations(edges, 2)):
        schema = {"type": "number", **dict(zip(names, bounds, strict=True))}
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        assert accepted(schema, texts) == {t for t in texts if is_valid(json.loads(t))}, schema


@pytest.mark.parametrize(
    "pattern", ['^[^"]*$', r'^[^"\\]{2}$', r"^[^\\]+$", "^[^-a]+$", "^[^]a]+$", r"^\[?.r$", "^.+$"]
)
def test_a_pattern_allows_just_its_strings(pattern):
    values = [start + "r" for start in ('"', "\\", "\t", "-", "]", "a", "b", "[b")]
    expected = {json.dumps(value) for value in values if re.search(pattern, value)}
    assert accepted({"type": "string", "pattern": pattern}, map(json.dumps, values)) == expected


def test_a_key_cannot_come_again_behind_an_escape():
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    texts = ['{"a":1,"b":"x"}', '{"a":1,"a":"x"}', r'{"a":1,"\u0061":"x"}']
    assert accepted(schema, texts) == {texts[0]}
    assert accepted({"const": "\x01"}, [r'"\u0001"'])
