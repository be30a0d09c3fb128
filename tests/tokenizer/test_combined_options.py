"""Tools together with constraints, stop strings and reasoning, in each format of calls.

A script takes the model's place: its tokens go through the masks and parsers of a real request.
"""

import dataclasses
import functools
import json
import types

import jsonschema
import numpy as np
import pytest
from chat_formats import FAMILIES, tokenizer_of
from support import TINY, quick_only, slow
from test_conversations import STRICT, WIPE, WIPE_D
from tokenizer_samples import HI, sample
from tool_samples import NOW, STYLES, reply_ids, styled, written

from jaxllama.checkpoint import read_config
from jaxllama.engine.request import RequestQueue, Row
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.output_processor import OutputProcessor
from jaxllama.sampling.defaults import Defaults
from jaxllama.sampling.options import Options
from jaxllama.structured.bitmask import bitmask_words
from jaxllama.tokenizer import ToolCall
from jaxllama.tokenizer.vocabulary import MID_TEXT

AGE = {"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]}
WRONG = [ToolCall("wipe", {"passes": 50})]
THINKING = {"reasoning_effort": "max"}


class Script:
    def __init__(self, tokenizer, write, reply=""):
        config = dataclasses.replace(
            read_config(TINY), vocab_size=tokenizer.vocab_size, n_tokens=None, eos_ids=()
        )
        self.inputs = InputProcessor(config, tokenizer, 8192)
        self.tokenizer, self.write, self._reply = tokenizer, write, reply

    def after_reasoning(self, answer):
        return self._reply.format("Hm", answer) if self._reply else answer

    def start(self, **options):
        options = Options().updated({"max_gen_len": 400} | THINKING | options)
        request = self.inputs.request({"messages": HI}, options, 0, 0)
        return OutputProcessor(Row(request, RequestQueue(None, b"", 0)), self.inputs, 0, 0)

    def masks(self, processor, draft=()):
        masks = np.full((len(draft) + 1, bitmask_words(self.tokenizer.vocab_size)), -1, np.int32)
        if matcher := processor.samples.matcher:
            matcher.fill_bitmasks(masks, draft)
        return np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little").view(bool)

    def run(self, choose, **options):
        """`choose` takes a mask and gives a token. None if that token is masked."""
        processor, chunks = self.start(**options), []
        output = types.SimpleNamespace(logprobs=[0], arrived_at=1, captured={})
        output.activations = lambda _: {}
        while not (chunks and chunks[-1].completion):
            [mask] = self.masks(processor)
            if not mask[token := choose(mask)]:
                return None
            output.tokens = [token]
            is_last = processor.extend(output, range(1))
            chunks.append(processor.chunk(len(chunks) + 1, is_last))
        done = chunks[-1].completion
        assert "".join(chunk.text for chunk in chunks) == done.text
        begun = [piece.name for chunk in chunks for piece in chunk.tool_calls if piece.name]
        assert begun == [call.name for call in done.tool_calls] or done.finish_reason == "length"
        return done

    def says(self, answer, **options):
        """The text and the calls, or None if the masks do not allow this reply."""
        left = [*reply_ids(self.tokenizer, self.after_reasoning(answer)), self.tokenizer.eos_ids[0]]
        spelling = spelling_of(self.tokenizer)

        def shortest(mask):
            if mask[left[0]]:
                return left.pop(0)
            allowed = np.flatnonzero(mask[: len(spelling)])
            fitting = (t for t in allowed if left[: len(spelling[t])] == spelling[t])
            token = int(min(fitting, key=lambda t: len(spelling[t]), default=left[0]))
            del left[: len(spelling[token])]
            return token

        done = self.run(shortest, **options)
        return done and (done.text, done.tool_calls)


@functools.cache
def spelling_of(tokenizer):
    """Each token as `reply_ids` would write it."""
    each = [tokenizer.vocabulary.token_bytes(t, MID_TEXT) for t in range(tokenizer.vocab_size)]
    ids = {data: token for token, data in enumerate(each)}
    return [[ids[bytes([b])] for b in data] if data else [t] for t, data in enumerate(each)]


MODELS = [*FAMILIES, "llama4", "olmo3", "hermes_special", "plain"]


@pytest.fixture(
    params=quick_only(MODELS, "3.1-8B-I", "Qwen3-0.6B", "granite", "Ministral", "plain")
)
def script(request):
    if (name := request.param) in STYLES:
        return Script(styled(name), lambda calls: written(name, calls))
    tokenizer = tokenizer_of(name, request.getfixturevalue("licensed_data"))
    # The format that its prompt asks for, which is plain JSON if the template has no tools.
    return Script(tokenizer, tokenizer.chat_format.reply_formats[0].write, FAMILIES[name].reply)


def test_a_reply_is_calls_or_a_matching_answer(script):
    calls, answer = script.write(WIPE_D), '{"age": 3}'
    for tool in (WIPE, STRICT):
        both = {"tools": [tool, NOW], "json_schema": AGE, "stop": ["3", "D"]}
        assert script.says(calls, **both) == ("", WIPE_D)
        assert script.says(answer, **both) == (answer, [])
        for neither in ("No.", '{"age": "x"}', f"Well.{calls}", calls.replace("wipe", "other")):
            assert script.says(neither, **both) is None
        assert script.says(script.write(WRONG), **both) == (("", WRONG) if tool is WIPE else None)
    assert script.says(answer, **both, tool_choice="required") is None
    assert script.says(calls, **both, tool_choice="required") == ("", WIPE_D)
    assert script.says(answer, **both, tool_choice="none") == (answer, [])
    assert script.says(calls, **both, tool_choice="none") is None


def test_an_answer_that_looks_like_a_call_is_still_the_answer(script):
    anything = {"tools": [STRICT, NOW], "json_schema": {}}
    assert script.says(script.write(WIPE_D), **anything) == ("", WIPE_D)
    for key in ("arguments", "parameters"):
        for value in (
            {"name": "Bob", key: {}},
            [{"name": "wipe", key: {"disk": 5}}],
            {"name": "now", key: {}, "sure": True},
            {"quote": "<function=now>{}</function> <function_calls>now()</function_calls>"},
        ):
            assert script.says(json.dumps(value), **anything) == (json.dumps(value), [])


@pytest.mark.parametrize("name", ["3.1-8B-I", "granite", "Qwen3-Coder"])
def test_whatever_the_masks_allow_is_valid_and_drafts_get_the_same_masks(name, licensed_data):
    script, rng = Script(tokenizer_of(name, licensed_data), None), np.random.default_rng(0)
    empty = {"type": "object", "additionalProperties": False}
    schema = empty | {"properties": {"name": {"enum": ["now", "no"]}, "parameters": empty}}
    now = {"type": "function", "function": {"name": "now", "strict": True}}
    options = {"tools": [now], "json_schema": schema, "max_reasoning_len": 9}
    kinds = set()
    for _ in range(12):
        masks = []

        def choose(mask, masks=masks):
            masks.append(mask)
            return int(rng.choice(np.flatnonzero(mask)))

        done = script.run(choose, **options)
        kinds.add(bool(done.tool_calls))
        if done.tool_calls:
            assert (done.text, done.tool_calls[0]) == ("", ToolCall("now", {}))
        else:
            jsonschema.validate(json.loads(done.text), schema)
        assert done.reasoning_tokens <= 9 + 3 + len("</think>")
        np.testing.assert_array_equal(
            script.masks(script.start(**options), done.tokens[:-1]), masks
        )
    assert kinds == {True, False}


@pytest.mark.parametrize("name", ["3.2-3B", "Qwen3-Coder", "granite"])
def test_arguments_fit_their_schema_in_each_notation(name, licensed_data):
    script = Script(tokenizer_of(name, licensed_data), None)

    def is_allowed(parameters, **arguments):
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
        calls = [ToolCall("f", arguments)]
        said = script.says(FAMILIES[name].write_calls(calls), tools=[tool], tool_choice="required")
        assert said in (None, ("", calls))
        return bool(said)

    properties = {
        "n": {"type": "integer", "required": True},
        "path": {"type": "string", "format": "path", "required": False, "x-a": 1},
        "note": {"type": "string", "nullable": True},
        "ids": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
    }
    schema = {"properties": properties, "additionalProperties": False, "required": True}
    assert is_allowed(schema, n=1, path="/a", note="b", ids=[2, 1])
    assert is_allowed(schema, n=1, note=None)
    assert not is_allowed(schema, path="/a")
    assert not is_allowed(schema, n=1, ids=[1, 1])


def test_a_call_may_have_the_keys_that_a_condition_lists():
    then = {"properties": {"b": {"type": "integer"}}, "required": ["b"]}
    schema = {"properties": {"a": {"type": "integer"}}, "if": {"required": ["a"]}, "then": then}
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    script = Script(styled("llama3"), None)
    for keys, is_allowed in {"ab": True, "a": False, "abc": False}.items():
        call = json.dumps({"name": "f", "parameters": dict.fromkeys(keys, 1)})
        assert bool(script.says(call, tools=[tool], tool_choice="required")) == is_allowed


def test_granites_closing_tag_after_calls_is_no_part_of_a_regex(licensed_data):
    tokenizer = tokenizer_of("granite", licensed_data)
    script = Script(tokenizer, None, FAMILIES["granite"].reply)
    calls = FAMILIES["granite"].write_calls(WIPE_D)
    assert script.says(calls, tools=[WIPE], regex="[0-9]+") == ("", WIPE_D)


@pytest.mark.parametrize("tool", [WIPE, STRICT])
def test_stop_strings_end_only_the_free_text(script, tool):
    made = [ToolCall("wipe", {"disk": "a END b"})]
    calls = script.write(made)
    assert script.says("a END b", tools=[tool], stop="END")[0].strip() == "a"
    assert script.says(calls, tools=[tool], stop=["END", "disk"]) == ("", made)
    # From generation_config.json. Some strict grammars allow no text after a call.
    script.inputs = dataclasses.replace(script.inputs, defaults=Defaults(options={"stop": "END"}))
    assert script.says("a END b", tools=[tool])[0].strip() == "a"
    if tool is WIPE:
        assert script.says(f"{calls}\nEND. It is done.", tools=[tool]) == ("", made)


def test_without_parallel_calls_a_reply_has_one(script):
    one, two = script.write(WIPE_D), script.write([*WIPE_D, ToolCall("wipe", {"disk": "C"})])
    assert script.says(two, tools=[WIPE], parallel_tool_calls=False) == ("", WIPE_D)
    assert len(script.says(two, tools=[STRICT])[1]) == 2
    for options in (
        {"tools": [STRICT]},
        {"tools": [WIPE], "tool_choice": "required"},
        {"tools": [WIPE], "json_schema": AGE},
    ):
        assert script.says(one, parallel_tool_calls=False, **options) == ("", WIPE_D)
        assert script.says(two, parallel_tool_calls=False, **options) is None


@pytest.mark.parametrize("kind", ["llama2", slow("llama3"), slow("smol")])
def test_a_calls_fixed_text_has_the_tokenizers_own_tokens(kind, request):
    tokenizer = sample(kind, request).tokenizer
    script, call = Script(tokenizer, None), ToolCall("search_catalogue", {})
    tools = [{"type": "function", "function": {"name": call.name}}]
    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    lengths = np.array(list(map(len, spelling_of(tokenizer))))
    lengths[list(tokenizer.special_ids.values())] = 0

    def shortest(mask):
        return int(np.argmin(np.where(mask, lengths, 999)))

    def pieces(ids):
        return "|".join(map(tokenizer.stream(tokenizer.encode("0")).push, ids))

    done = script.run(shortest, **forced)
    name = pieces(tokenizer.encode(f'0"{call.name}', bos=False)).partition('"|')[2]
    assert done.tool_calls == [call]
    assert f"|{name}|" in pieces(done.tokens)
    masks = script.masks(script.start(**forced), done.tokens[:-1])
    assert list(map(shortest, masks)) == done.tokens
    # A user's own constraint allows every spelling, and so does a call beside `logit_bias`.
    for options in ({"choices": [call.name]}, forced | {"logit_bias": {5: -np.inf}}):
        assert "|".join(call.name) in pieces(script.run(shortest, **options).tokens)
