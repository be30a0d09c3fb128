"""Reasoning and calls under every published template: into the prompt, and out of a reply."""

import random
import re

import jsonschema
import pytest
from chat_formats import FAMILIES, REASONERS, hermes, spelled, tokenizer_of
from test_constrained_text import fits, walks
from tokenizer_samples import HI

from jaxllama.errors import PromptError
from jaxllama.structured.constraints import checked_constraint
from jaxllama.structured.tool_grammar import tool_constraint
from jaxllama.tokenizer import ToolCall
from jaxllama.utils.text import any_of

PROPERTIES = {
    "disk": {"type": "string"},
    "passes": {"type": "integer", "minimum": 1, "maximum": 9},
    "quick": {"type": "boolean"},
    "keep": {"type": "array", "items": {"enum": ["a", "é"]}, "maxItems": 2},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["disk"]}
WIPE = {"type": "function", "function": {"name": "wipe", "parameters": SCHEMA}}
STRICT = {"type": "function", "function": {**WIPE["function"], "strict": True}}
WIPE_D = [ToolCall("wipe", {"disk": "D"})]
LATE_THOUGHT = f"Well. <think>{hermes(WIPE_D)}?</think> No."
BITS = ["a", " b", "\nc", "é", "🦙", '"', "}", "<", "</", "[", "1", "<thin", "</respons", "[ARG"]


def words(rng, first):
    return first + "".join(rng.choices(BITS, k=rng.randrange(4))) + "."


def some_calls(rng, least=0):
    def call():
        arguments = {
            "disk": rng.choice(["7", "true", words(rng, "D")]),
            "passes": rng.randint(1, 9),
        }
        arguments |= {"quick": rng.random() < 0.5, "keep": ["a", "é"][: rng.randrange(3)]}
        return ToolCall("wipe", dict(list(arguments.items())[: rng.randint(1, 4)]))

    return [call() for _ in range(rng.randint(least, 2))]


def parsed(tokenizer, reply, rng=None, tools=(WIPE,)):
    """From a stream that is cut at each special token, and at random."""
    reader, texts = tokenizer.call_reader(tools, prompt=tokenizer.encode_chat(HI)), []
    specials, at = any_of(tokenizer.special_ids), 0
    while at < len(reply):
        special = specials.search(reply, at)
        if special and special.start() == at:
            texts.append(reader.push(tokenizer.special_ids[special[0]], ""))
            at = special.end()
        else:
            end = min(at + (rng.randint(1, 12) if rng else 1), special.start() if special else 1e9)
            texts.append(reader.push(7, reply[at:end]))
            at = end
    text = "".join(texts) + reader.finish()
    return reader.reasoning, text, reader.calls


def test_every_published_template_is_tried(licensed_data):
    assert len(list((licensed_data / "templates").glob("*.jinja"))) == len(FAMILIES)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_is_read_back_from_a_stream_cut_anywhere(name, licensed_data):
    tokenizer, family, rng = tokenizer_of(name, licensed_data), FAMILIES[name], random.Random(0)
    for _ in range(60):
        calls, text = some_calls(rng), rng.choice(["", words(rng, "So")])
        answer = text + (family.write_calls(calls) if calls else "")
        reasoning = ""
        if family.reply and (name == "DeepSeek" or rng.random() < 0.7):
            tempted = family.write_calls(WIPE_D) if rng.random() < 0.5 else ""
            reasoning = words(rng, "Hm") + tempted + words(rng, "No")
            answer = family.reply.format(reasoning, answer)
        without_specials = any_of(tokenizer.special_ids).sub("", reasoning)
        assert parsed(tokenizer, answer, rng) == (without_specials, text, calls)


def conversation(rng, has_reasoning):
    """Its turns, and the texts and the calls that the model must find."""
    turns, texts, made = [], [], []

    def add(role, calls=()):
        parts = [f"said{len(texts) + i:03}" for i in range(rng.choice([1, 1, 2]))]
        if calls and rng.random() < 0.5:
            parts = []
        texts.extend(parts)
        content = (
            [{"type": "text", "text": part} for part in parts] if parts[1:] else "".join(parts)
        )
        turn = {"role": role, "content": content or rng.choice([None, ""])}
        if role == "assistant" and has_reasoning:
            turn[rng.choice(["reasoning", "reasoning_content"])] = "I think"
        turns.append(turn | ({"tool_calls": list(calls)} if calls else {}))

    if rng.random() < 0.5:
        add("system")
    for is_last in [False] * rng.randrange(3) + [True]:
        if rng.random() < 0.2:
            add(rng.choice(["system", "developer"]))
        add("user")
        for _ in range(rng.randrange(3)):
            count = rng.randint(1, 2)
            calls = [ToolCall("wipe", {"disk": f"disk{len(made) + i:03}"}) for i in range(count)]
            made += calls
            add("assistant", calls)
            for _ in calls:
                add("tool")
        if not is_last:
            add("assistant")
    return turns, texts, made


@pytest.mark.parametrize("name", FAMILIES)
def test_every_turns_text_and_call_is_in_the_prompt_once(name, licensed_data):
    tokenizer, family, rng = tokenizer_of(name, licensed_data), FAMILIES[name], random.Random(1)
    for _ in range(12):
        turns, texts, calls = conversation(rng, bool(family.reply))
        tools = [WIPE] if family.shows_tools and rng.random() < 0.7 else None
        try:
            prompt = spelled(tokenizer, tokenizer.encode_chat(turns, tools=tools))
        except PromptError as refusal:
            # These two say that a system turn may only come first.
            assert name in ("Ministral", "Nemo"), refusal
            assert any(turn["role"] in ("system", "developer") for turn in turns[1:]), refusal
            continue
        for text in (*texts, *(call.arguments["disk"] for call in calls)):
            assert prompt.count(text) == 1, (text, turns, prompt)
        assert not re.search(r"said\d+said", prompt), prompt


def loop(**first):
    call = {"role": "assistant", "content": "Let me.", "tool_calls": WIPE_D, **first}
    return [*HI, call, {"role": "tool", "content": "Done"}]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_earlier_call_is_written_after_its_text_in_the_models_format(name, licensed_data):
    tokenizer = tokenizer_of(name, licensed_data)
    prompt = spelled(tokenizer, tokenizer.encode_chat(loop()))
    written = FAMILIES["3.1-8B-I" if name == "3.2-3B" else name].write_calls(WIPE_D)
    after = prompt.partition("Let me.")[2].lstrip()
    assert after.startswith(written.removesuffix("}]") if name == "Nemo" else written)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("name", REASONERS)
def test_reasoning_that_is_sent_back_stands_where_the_raw_reply_would(name, key, licensed_data):
    tokenizer = tokenizer_of(name, licensed_data)
    apart = {"role": "assistant", "content": "Yes", key: "Hm"}
    raw = {"role": "assistant", "content": FAMILIES[name].reply.format("Hm", "Yes")}
    if name == "DeepSeek":  # which drops it, but not the line ends after it
        raw["content"] = "Yes"
    for after in ({"role": "user", "content": "So?"}, {"role": "tool", "content": "Done"}):
        assert tokenizer.encode_chat([*HI, apart, after]) == tokenizer.encode_chat(
            [*HI, raw, after]
        )
    is_kept = "Hm" in tokenizer.decode(tokenizer.encode_chat(loop(**{key: "Hm"})))
    assert is_kept == (name != "DeepSeek")


@pytest.mark.parametrize("name", REASONERS)
def test_a_reply_goes_on_in_either_part(name, licensed_data):
    tokenizer = tokenizer_of(name, licensed_data)
    prompt = spelled(tokenizer, tokenizer.encode_chat(HI))
    before, between, _ = FAMILIES[name].reply.split("{}")
    for content, written in (("", "Hm "), (None, "Hm "), ("It is", f"Hm {between}It is")):
        begun = {"role": "assistant", "content": content, "reasoning": "Hm "}
        ids = tokenizer.encode_chat([*HI, begun], continue_final_message=True)
        assert spelled(tokenizer, ids) == prompt + before + written


@pytest.mark.parametrize("name", ["Qwen3-0.6B", "DeepSeek"])
def test_an_answer_that_quotes_the_closing_marker_is_not_cut_there(name, licensed_data):
    tokenizer, answer = tokenizer_of(name, licensed_data), "End it with </think> then."
    assert parsed(tokenizer, FAMILIES[name].reply.format("Hm", answer)) == ("Hm", answer, [])
    turns = [*HI, {"role": "assistant", "content": answer, "reasoning": "Hm"}, *HI]
    assert answer in tokenizer.decode(tokenizer.encode_chat(turns))
    # As a client sends it that knows nothing of reasoning.
    raw = FAMILIES[name].reply.format("Hm", answer)
    for content in (raw, answer, f"Hm\n</think>\n\n{answer}"):
        turns[1] = {"role": "assistant", "content": content}
        prompt = tokenizer.decode(tokenizer.encode_chat(turns))
        assert (answer in prompt, "Hm" in prompt) == (True, False)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_cannot_end_its_own_turn_but_keeps_its_markers(name, licensed_data):
    def ids_with(text):
        return tokenizer.encode_chat([*HI, {"role": "assistant", "content": text}, *HI])

    tokenizer, family = tokenizer_of(name, licensed_data), FAMILIES[name]
    for spelling in (family.special + " " + family.added).split()[:2]:
        token = tokenizer.vocabulary.token_id(spelling)
        assert ids_with(f"a{spelling}b").count(token) == ids_with("ab").count(token)
    call = family.write_calls(WIPE_D)
    marks = [token for token in tokenizer.encode(call, bos=False) if token >= 500]
    assert set(marks) <= set(ids_with(call))


@pytest.mark.parametrize(
    ("name", "reply", "reasoning", "text", "calls"),
    [
        ("Ministral", "[THINK]Perhaps 1[/THINK]2 pears", "Perhaps 1", "2 pears", []),
        ("Ministral", "[THINK]a[/THINK]b[THINK]c[/THINK] d", "a\nc", "b d", []),
        ("Qwen3-0.6B", "<think>\nCut short\n", "Cut short\n", "", []),
        ("Qwen3-0.6B", "<think>\n\n</think>\n\nNo.", "", "No.", []),
        ("Qwen3-0.6B", "<think>a</think>\n</think>\n<think>b</think> No.", "a\nb", "No.", []),
        ("DeepSeek", "<think>\na\n</think>No.", "a", "No.", []),
        ("Qwen3-0.6B", LATE_THOUGHT, "", LATE_THOUGHT, []),
        ("Qwen2.5", '<tool_call>{"name": "now"}</tool_call>', "", "", [ToolCall("now", {})]),
        ("3.1-8B-I", '{"name": "now"}', "", '{"name": "now"}', []),
        (
            "3.2-3B",
            r"[f(a='\d\x41', b=(1, .5), c='''x)''', d={'k': [true, None]})]",
            "",
            "",
            [ToolCall("f", {"a": "\\dA", "b": [1, 0.5], "c": "x)", "d": {"k": [True, None]}})],
        ),
        (
            "Qwen3-Coder",
            "<function=wipe><parameter=keep>['a']</parameter></function><function=wipe>"
            '<parameter=keep>["</parameter>"]</parameter></function>',
            "",
            "",
            [ToolCall("wipe", {"keep": [kept]}) for kept in ("a", "</parameter>")],
        ),
        ("Qwen3-0.6B", "Use <think> tags.", "", "Use <think> tags.", []),
        ("Qwen3-0.6B", " <thin", "", " <thin", []),
        ("Qwen2.5", "<think>a</think>b", "", "<think>a</think>b", []),
        ("granite", "<response>a</response>b</response>", "", "a</response>b", []),
        ("granite", '<tool_call>[{"name": "wipe", "arguments": {"disk": "D"}}]', "", "", WIPE_D),
        ("granite", '[{"arguments": {"disk": "D"}, "name": "wipe"}]', "", "", WIPE_D),
        ("3.2-3B", '[wipe(disk="D")]', "", "", WIPE_D),
        ("3.2-3B", "[wipe(disk='D'), now()]", "", "", [*WIPE_D, ToolCall("now", {})]),
        ("3.2-3B", "[see(1)] and [1, 2]", "", "[see(1)] and [1, 2]", []),
        ("3.1-8B-I", 'So <function=wipe>{"disk": "D"}</function>', "", "So", WIPE_D),
        ("Devstral", '[TOOL_CALLS]wipe[CALL_ID]a1[ARGS]{"disk": "D"}', "", "", WIPE_D),
        ("Qwen3-Coder", "<function=wipe><parameter=disk>D</parameter></function>", "", "", WIPE_D),
        (
            "Qwen2.5",
            '<tool_call>{"name": "wpie", "arguments": {}}</tool_call>',
            "",
            "",
            [ToolCall("wpie", {})],
        ),
    ],
)
def test_edges(name, reply, reasoning, text, calls, licensed_data):
    assert parsed(tokenizer_of(name, licensed_data), reply) == (reasoning, text, calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_strict_tool_is_held_to_its_schema_in_the_models_own_format(name, licensed_data):
    tokenizer, write, rng = (
        tokenizer_of(name, licensed_data),
        FAMILIES[name].write_calls,
        random.Random(2),
    )
    constraints = [tool_constraint(tokenizer, [STRICT], "auto")]
    assert fits(tokenizer, constraints[0], write([ToolCall("other", {"any": [1]})]))
    if FAMILIES[name].shows_tools:
        constraints.append(tool_constraint(tokenizer, [WIPE], "required"))
    for constraint in constraints:
        for calls in [some_calls(rng, least=1)[:1] for _ in range(3)]:
            assert fits(tokenizer, constraint, write(calls)), write(calls)
        for wrong in ({}, {"disk": "D", "passes": 10}, {"disk": "D", "more": 1}):
            assert not fits(tokenizer, constraint, write([ToolCall("wipe", wrong)]))
            assert not fits(tokenizer, constraint, write([*WIPE_D, ToolCall("wipe", wrong)]))


@pytest.mark.parametrize("required", [[], ["d"]])
@pytest.mark.parametrize("name", ["Qwen3-Coder", "3.2-3B"])
def test_many_optional_keywords_come_in_the_schemas_order(name, required, licensed_data):
    schema = {"properties": {key: {"type": "integer"} for key in "abcdefg"}, "required": required}
    # The tool has the name of one of the grammar's own rules.
    tools = [{"type": "function", "function": {"name": "r999", "parameters": schema}}]
    tokenizer = tokenizer_of(name, licensed_data)
    constraint = tool_constraint(tokenizer, tools, "required")
    for keys in ("", "d", "ag", "adg", "da", "abcdefg"):
        reply = FAMILIES[name].write_calls([ToolCall("r999", dict.fromkeys(keys, 1))])
        is_valid = sorted(keys) == list(keys) and set(required) <= set(keys)
        assert fits(tokenizer, constraint, reply) == is_valid, keys


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ('{"name": "Bob", "age": 3}', True),
        ('{"answer": {"name": "wipe"}}', True),
        ("[1, 2] or [wipe]", True),
        ("[sqrt(2), 3]", True),
        ('{"name": "Adam", "parameters": ["lr"]}', True),
        ('[wipe(disk="D", quick=True, passes=2)]', True),
        ('{\n  "name": "wipe",\n  "parameters": {"disk": "D"}\n}', True),
        ('{"name":"wipe","parameters":{}}', False),
        ('[wipe(disk="D", quick=True)]', True),
        ("[wipe(quick=True)]", False),
    ],
)
def test_under_a_strict_tool_llama_may_answer_in_json(text, is_allowed, licensed_data):
    tokenizer = tokenizer_of("3.1-8B-I", licensed_data)
    assert fits(tokenizer, tool_constraint(tokenizer, [STRICT], "auto"), text) == is_allowed


@pytest.mark.parametrize(
    "text",
    [
        '{"parameters": {}, "name": "wipe"}',
        '{"name": "now", "parameters": {}}; {"name": "wipe", "parameters": {}}',
    ],
)
def test_what_a_strict_tools_grammar_takes_for_text_is_no_call(text, licensed_data):
    tokenizer = tokenizer_of("3.1-8B-I", licensed_data)
    assert fits(tokenizer, tool_constraint(tokenizer, [STRICT], "auto"), text)
    assert parsed(tokenizer, text, tools=[STRICT]) == ("", text, [])


@pytest.mark.parametrize("name", ["Qwen3-Coder", "3.2-3B", "Devstral", "granite"])
def test_whatever_a_forced_call_writes_is_valid(name, licensed_data):
    tokenizer = tokenizer_of(name, licensed_data)
    schema = SCHEMA | {"properties": PROPERTIES | {"disk": {"enum": ["1", "C"]}}}
    tools = [{"type": "function", "function": {"name": "wipe", "parameters": schema}}]
    for prompt, tokens in walks(tokenizer, tool_constraint(tokenizer, tools, "required"), 9):
        content, calls = tokenizer.parse_calls(tokens, tools, "required", prompt)
        assert (content, bool(calls)) == ("", True)
        for call in calls:
            jsonschema.validate(call.arguments, schema)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Qwen3-Coder", "<tool_call>\n<function=look>\n{}</function>\n</tool_call>"),
        ("3.2-3B", "[look({})]"),
    ],
)
def test_a_tool_that_a_format_cannot_hold_gets_json_in_it(name, call, choice, licensed_data):
    schema = {"properties": {"é": {"type": "string", "maxLength": 1}}}
    look = {"type": "function", "function": {"name": "look", "strict": True, "parameters": schema}}
    tokenizer, tools = tokenizer_of(name, licensed_data), [look, STRICT]
    constraint, reply = tool_constraint(tokenizer, tools, choice), call.format('{"é": "a"}')
    assert fits(tokenizer, constraint, reply)
    assert parsed(tokenizer, reply, tools=tools)[2] == [ToolCall("look", {"é": "a"})]
    for arguments in ('{"é": "ab"}', "é=5", "<parameter=é>\nab\n</parameter>\n"):
        assert not fits(tokenizer, constraint, call.format(arguments))


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (SCHEMA, '{"disk": "D", "keep": [], "x": 1, "passes": 1}', '{"passes": 1, "disk": "D"}'),
        (SCHEMA, '{"disk": "D", "quick": true}', '{"disk": "D", "keep": [], "keep": []}'),
        ({"type": "integer", "maximum": 2**63 - 1}, str(2**63 - 1), str(2**63)),
        ({"type": "integer", "exclusiveMinimum": -(2**63)}, str(1 - 2**63), str(-(2**63))),
        ({"type": "number", "maximum": 1e20}, "5e19", "2e20"),
    ],
)
def test_a_late_property_and_a_large_number_are_allowed(schema, right, wrong, licensed_data):
    tokenizer, constraint = (
        tokenizer_of("Qwen2.5", licensed_data),
        checked_constraint(json_schema=schema),
    )
    assert (fits(tokenizer, constraint, right), fits(tokenizer, constraint, wrong)) == (True, False)


@pytest.mark.parametrize("raw", ["Hm\n</think>\n\nYes", "<think>Hm</think>Yes"])
def test_a_template_that_keeps_a_continued_replys_reasoning_lays_it_out(raw, licensed_data):
    tokenizer, begun = (
        tokenizer_of("Qwen3-0.6B", licensed_data),
        {"role": "assistant", "content": raw},
    )
    ids = tokenizer.encode_chat([*HI, begun], continue_final_message=True)
    assert tokenizer.decode(ids).endswith("assistant\n<think>\nHm\n</think>\n\nYes")


def test_nemos_system_text_stays_in_the_last_question_while_its_reply_goes_on(licensed_data):
    tokenizer = tokenizer_of("Nemo", licensed_data)
    asked = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "a"},
        *HI,
    ]
    prompt = tokenizer.encode_chat(asked)
    assert tokenizer.encode_chat([*asked, *loop()[1:]])[: len(prompt)] == prompt
