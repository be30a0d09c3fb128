"""Calls whose arguments arrive in pieces, in every format."""

import dataclasses
import itertools
import json
import random
from types import SimpleNamespace

import pytest
from tokenizer_samples import HI
from tool_samples import TOOLS, reply_ids, styled

from jaxllama import ToolCall, ToolCallDelta
from jaxllama.chat import tool_formats
from jaxllama.chat.cursor import Cursor
from jaxllama.chat.messages import checked_tools
from jaxllama.chat.reasoning import detect_reasoning_markers
from jaxllama.chat.tool_formats import (
    GRANITE,
    HERMES,
    LLAMA3,
    OLMO3,
    PLAIN,
    QWEN3_CODER,
    ToolFormat,
)
from jaxllama.chat.tool_parser import ToolParser
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.output_processor import OutputProcessor
from jaxllama.sampling.options import Options
from jaxllama.tokenizer.detokenizer import ReplyParser

FAMILIES = {
    name: value
    for name, value in vars(tool_formats).items()
    if isinstance(value, tuple) and isinstance(value[0], ToolFormat)
} | {"PLAIN": (PLAIN,)}
FORMATS = [
    pytest.param(family, each, id=f"{name}-{i}")
    for name, family in FAMILIES.items()
    for i, each in enumerate(family)
]
PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}, "l": {"type": "array"}}
TOOLSET = checked_tools(
    [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
)
BITS = [*"\"'\\{}[](),;: \naé🦙", '"""', "</param", "<think>", "</think>"]
CALL = '{"name": "f", "arguments": {"n": 1}}'
TAGGED = f"<tool_call>{CALL}</tool_call>"
ONE = ToolCall("f", {"n": 1})


def parser_of(family, parallel=True):
    return ToolParser(family, TOOLSET, {}, detect_reasoning_markers("<think>"), parallel)


def joined(deltas):
    """Each call's name and text. Fails if the pieces of two calls are mixed."""
    calls = []
    for index, group in itertools.groupby(deltas, lambda delta: delta.index):
        first, *later = own = list(group)
        assert (index, bool(first.name), any(d.name for d in later)) == (len(calls), True, False)
        calls.append((first.name, "".join(delta.arguments for delta in own)))
    return calls


def runnable(deltas):
    """The calls that a client would run, which takes "" for no arguments."""
    calls = []
    for name, text in joined(deltas):
        try:
            calls.append(ToolCall(name, json.loads(text or "{}")))
        except ValueError:
            continue
    return calls


def read(family, pieces, parallel=True):
    parser = parser_of(family, parallel)
    text = "".join(map(parser.push, pieces)) + parser.finish()
    assert runnable(parser.stream.deltas) == parser.stream.calls, pieces
    return text, parser.stream.calls


def some_calls(rng):
    def words():
        return "".join(rng.choices(BITS[:-2], k=rng.randrange(4))).strip("\n")

    def call():
        values = {"s": words(), "n": rng.randint(-9, 99), "l": [words(), {words(): None}, 1.5]}
        keys = rng.sample(list(values), rng.randrange(4))
        return ToolCall(
            rng.choice("fffg") if "s" not in keys else "f", {k: values[k] for k in keys}
        )

    return [call() for _ in range(rng.randint(1, 2))]


def written(tool_format, calls, rng):
    if tool_format.is_bare and rng.random() < 0.5:
        tool_format = dataclasses.replace(tool_format, opening="", closing="")
    return tool_format.write(calls)


@pytest.mark.parametrize(("family", "tool_format"), FORMATS)
def test_pieces_join_to_the_calls_wherever_a_reply_is_cut_or_ends(family, tool_format):
    rng = random.Random(str(tool_format))
    calls = some_calls(rng)
    reply = written(tool_format, calls, rng)
    for cut in range(len(reply)):
        assert read(family, [reply[:cut], reply[cut:]]) == ("", calls)
        text, found = read(family, [reply[:cut]])
        assert found == calls[: len(found)]
        assert found or text == reply[:cut]
    assert read(family, reply, parallel=False) == ("", calls[:1])


@pytest.mark.parametrize(("family", "tool_format"), FORMATS)
def test_a_damaged_reply_streams_no_call_that_it_lacks_when_whole(family, tool_format):
    rng = random.Random(str(tool_format))
    for _ in range(25):
        reply = "".join(written(tool_format, some_calls(rng), rng) for _ in range(2))
        for at in rng.sample(range(len(reply)), rng.randrange(3)):
            reply = reply[:at] + rng.choice(["", *BITS]) + reply[at + rng.randrange(2) :]
        assert read(family, reply) == read(family, [reply])


@pytest.mark.parametrize(("family", "tool_format"), FORMATS)
def test_arguments_are_sent_as_they_come(family, tool_format):
    reply = tool_format.write([ToolCall("f", {"n": 12, "s": "a b"})])
    for tags in (True, False) if tool_format.is_bare else (True,):
        parser = parser_of(family)
        parser.push(reply[0 if tags else len(tool_format.opening) : reply.index("a b") + 2])
        sent = '{"n": 12' if tool_format.arguments == "python" else '{"n": 12, "s": "a '
        assert joined(parser.stream.deltas) == [("f", sent)]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "f", "age": 3}',
        '{"name": "Adam", "parameters": {"lr": 1}, "age": 3}',
        '{"answer": {"name": "f", "arguments": {}}}',
        f"Write {CALL}",
        "[sqrt(x=2), 3]",
    ],
)
def test_an_answer_begins_no_call_and_is_passed_on_before_it_ends(text):
    parser = parser_of(LLAMA3)
    assert ("".join(map(parser.push, text)), parser.finish()) == (text, "")
    assert parser.stream.deltas == []


@pytest.mark.parametrize(
    ("family", "reply", "sent"),
    [
        (HERMES, f"<tool_call>{CALL}", ['{"n": 1']),
        (HERMES, TAGGED * 2, ['{"n": 1}'] * 2),
        (HERMES, f"<tool_call>{CALL[:-2]}?</tool_call>{TAGGED}", ['{"n": 1', '{"n": 1}']),
        (HERMES, f"So <think>{TAGGED}", []),
        (GRANITE, f"[{CALL}, {CALL}", ['{"n": 1']),
        (GRANITE, f"[{CALL}, {CALL}]", ['{"n": 1}'] * 2),
        ((PLAIN,), CALL, ['{"n": 1}']),
        ((PLAIN,), CALL[:-1] + ', "arguments": {"n": 2}}', ['{"n": 1', '{"n": 2}']),
        # This proves a call only when it is read again, without its outer tag.
        (
            QWEN3_CODER,
            "<tool_call><function=f><parameter=n>1</parameter></function>?",
            ['{"n": 1}'],
        ),
    ],
)
def test_a_call_is_closed_as_soon_as_it_is_certain(family, reply, sent):
    parser = parser_of(family)
    for character in reply:
        parser.push(character)
    assert [text for _, text in joined(parser.stream.deltas)] == sent


@pytest.mark.parametrize("tool_format", [HERMES[0], LLAMA3[1], QWEN3_CODER[0], PLAIN])
def test_a_token_costs_no_more_late_in_a_long_call(tool_format, monkeypatch):
    call = ToolCall("f", {"s": 'print("a line of a file")\n' * 800})
    reply, parser, sizes, text = (
        tool_format.write([call]),
        parser_of((tool_format,)),
        [],
        Cursor.text,
    )
    monkeypatch.setattr(Cursor, "text", lambda *args: sizes.append(len(s := text(*args))) or s)
    for at in range(0, len(reply), 4):
        sizes.clear()
        parser.push(reply[at : at + 4])
        assert sum(sizes) < 100 or not 100 < at < len(reply) - 100
    assert (parser.finish(), parser.stream.calls) == ("", [call])


@pytest.mark.parametrize(
    ("family", "stop", "reply", "text", "calls"),
    [
        (HERMES, '"n"', f'So {TAGGED} or "n" then', "So or", [ONE]),
        (HERMES, "</tool_call>", TAGGED * 2, "", [ONE]),
        (HERMES, "\n", f"So\n{TAGGED}", "So", []),
        (GRANITE, ", ", f"<|tool_call|>[{CALL}, {CALL}], then", "", [ONE, ONE]),
        ((PLAIN,), "1", f"{CALL}\nResult: 1", "Result:", [ONE]),
        ((PLAIN,), "\nResult", f"{CALL}\nResult: 1", "", [ONE]),
        ((PLAIN,), "1", '{"answer": 1}', '{"answer": ', []),
        (HERMES, "call> ", f"{TAGGED} or", "", [ONE]),
        (OLMO3, "(", "<function_calls>f(n=1)\nf(n=1)</function_calls>(", "", [ONE, ONE]),
        ((PLAIN,), "\n", json.dumps(json.loads(CALL), indent=2) + "\nSo", "", [ONE]),
        ((PLAIN,), "\n", '{\n"name": "f", "age": 3}', "{", []),
        ((PLAIN,), "\n", '{\n"name": "g", "arguments": {}}', "{", []),
    ],
)
@pytest.mark.parametrize("size", [1, 5, 999])
def test_a_stop_string_counts_only_outside_calls(family, stop, reply, text, calls, size):
    parser, content = ReplyParser({}, None, parser_of(family), ("never", stop)), ""
    for at in range(0, len(reply), size):
        content += "" if parser.stopped else parser.push(7, reply[at : at + size])
    assert (content + parser.end_calls(), parser.calls, parser.stop_reason) == (text, calls, stop)


@pytest.mark.parametrize("verdict", [True, False, None])
def test_nothing_is_passed_on_until_a_constraint_says_whether_it_is_a_call(verdict):
    verdicts = iter([None, verdict])
    parser = ReplyParser({}, None, parser_of((PLAIN,)), may_call=lambda: next(verdicts))
    assert (parser.push(7, CALL[:-3]), parser.call_deltas) == ("", [])
    text = parser.push(7, CALL[-3:], last=True) + parser.end_calls()
    assert (text, parser.calls) == ((CALL, []) if verdict is False else ("", [ONE]))


def chunks_of(reply, **options):
    """Of a row that samples the reply a byte at a time, and is read every fourth."""
    tokenizer = styled("hermes")
    inputs = InputProcessor(PRESETS["qwen3-8b"], tokenizer, 4096)
    ids = reply_ids(tokenizer, reply)
    options = Options().updated({"tools": TOOLS, "max_gen_len": len(ids), **options})
    request = inputs.request({"messages": HI}, options, 0, 0)
    row = SimpleNamespace(request=request, cached_tokens=0, draft=SimpleNamespace(proposed=0))
    output = SimpleNamespace(tokens=ids, logprobs=[0.0] * len(ids), captured=None, arrived_at=1.0)
    processor, chunks, is_last = OutputProcessor(row, inputs, 0.0, 0.0), [], False
    while not is_last:
        done = len(processor.samples.tokens)
        is_last = processor.extend(output, range(done, done + 4))
        chunks.append(processor.chunk(len(processor.samples.tokens), is_last))
    return chunks


def test_chunks_carry_the_pieces_and_the_completion_its_stop_string():
    reply = "So " + TAGGED.replace('"f"', '"add"') * 2 + " END or"
    chunks = chunks_of(reply, stop=["END", "n"])
    deltas, done = [delta for c in chunks for delta in c.tool_calls], chunks[-1].completion
    assert runnable(deltas) == done.tool_calls == [ToolCall("add", {"n": 1})] * 2
    assert deltas[:2] == [ToolCallDelta(0, "add", "{"), ToolCallDelta(0, "", '"n":')]
    assert ("".join(c.text for c in chunks), done.text, done.stop_reason) == ("So", "So", "END")

    chunks = chunks_of(reply, parallel_tool_calls=False)
    deltas, done = [delta for c in chunks for delta in c.tool_calls], chunks[-1].completion
    assert joined(deltas) == [("add", '{"n": 1}')]
    assert (len(done.tool_calls), done.text, done.stop_reason) == (1, "So END or", None)
