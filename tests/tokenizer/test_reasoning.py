"""Reasoning as a model generates it: in Python, at the command line and at the server."""

import dataclasses
import io
import json
import re
import shutil
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import openai
import pytest
from chat_formats import (
    FAMILIES,
    REASONERS,
    devstral,
    hermes,
    spelled,
    tokenizer_of,
    write_tokenizer,
)
from starlette.testclient import TestClient
from support import TINY, load, quick_only, run_command
from test_constrained_text import allowed, fits, new_masks, started
from test_conversations import STRICT, WIPE, WIPE_D, parsed
from tokenizer_samples import HI
from tool_samples import with_template

import jaxllama
from jaxllama.chat.reasoning import Phase, ReasoningParser, ReasoningStart
from jaxllama.frontend.generation import GenerationCall
from jaxllama.sampling.options import Options
from jaxllama.server.app import make_app
from jaxllama.server.listening import ServerLimits
from jaxllama.server.service import Service
from jaxllama.structured.constraints import checked_constraint
from jaxllama.structured.request import after_reasoning
from jaxllama.structured.tool_grammar import tool_constraint

CONTEXT = 2048
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TEMPTED = f"I could {hermes(WIPE_D)} but should not."


class Case(NamedTuple):
    name: str
    said: str
    options: dict
    reasoning: str
    text: str
    calls: tuple = ()
    begun: dict | None = None
    result: str = ""  # of a tool, which the reply follows


def think(reasoning, answer):
    return f"<think>\n{reasoning}\n</think>\n\n{answer}"


CASES = [
    Case("Qwen3-0.6B", think(TEMPTED, "No."), {"tools": [WIPE]}, TEMPTED, "No."),
    Case("Qwen3-0.6B", think("Hm", hermes(WIPE_D)), {"tools": [WIPE]}, "Hm", "", WIPE_D),
    Case("Qwen3-0.6B", think("<tool_call>?", "No."), {"tools": [STRICT]}, "<tool_call>?", "No."),
    Case(
        "Qwen3-0.6B",
        think("Hm", hermes(WIPE_D)),
        {"tools": [WIPE], "tool_choice": "required"},
        "Hm",
        "",
        WIPE_D,
    ),
    Case("Qwen3-0.6B", think("a. b", "c. d"), {"stop": [".", "\n"]}, "a. b", "c"),
    Case(
        "Qwen3-0.6B",
        "<think>a</think>",
        {"template_args": {"enable_thinking": False}},
        "",
        "<think>a</think>",
    ),
    Case("Qwen3-0.6B", " b\n</think>\n\nc", {}, " b", "c", begun={"content": "", "reasoning": "a"}),
    Case("Qwen3-0.6B", " b</think>c", {}, " b", "c", begun={"content": "<think>\na"}),
    Case("Qwen3-0.6B", " <think>", {}, "", " <think>", begun={"content": "b", "reasoning": "a"}),
    # The filter holds the name's last letter while a special token passes.
    Case(
        "Ministral",
        f"[THINK]end[/THINK]{devstral(WIPE_D)}",
        {"tools": [WIPE], "stop": "end"},
        "end",
        "",
        WIPE_D,
    ),
    Case("Ministral", "[THINK]Perhaps 1[/THINK]2 pears", {}, "Perhaps 1", "2 pears"),
    Case("Ministral", "[THINK]Perhaps 1[/THINK]2", {"regex": "[0-9]"}, "Perhaps 1", "2"),
    Case("DeepSeek", 'Not {}\n</think>\n\n{"n": 1}', {"json_schema": NUMBER}, "Not {}", '{"n": 1}'),
    Case("DeepSeek", "Hm</think> yes", {"choices": [" yes", "no"]}, "Hm", " yes"),
    Case("SmolLM3", think("Hm", '{"n": 1}'), {"json_schema": NUMBER}, "Hm", '{"n": 1}'),
    Case("Qwen3-0.6B", f"<think>{TEMPTED}", {"tools": [WIPE]}, TEMPTED, ""),
    Case("Qwen3-0.6B", f"<think>{TEMPTED}", {"tools": [WIPE]}, TEMPTED, TEMPTED, result="4"),
    Case("SmolLM3", "<think>\nIt is 4. So", {"stop": "."}, "It is 4. So", "It is 4", result="4"),
    Case("SmolLM3", "<think>\nIt is 4", {"max_gen_len": 3}, "I", "", result="4"),
    Case("SmolLM3", '{"n": 1}', {"json_schema": NUMBER}, "", '{"n": 1}'),
    Case(
        "granite",
        '<think>Hm</think><response>{"n": 1}</response>',
        {"json_schema": NUMBER, "template_args": {"thinking": True}},
        "Hm",
        '{"n": 1}',
    ),
    Case("granite", "<response>b</response>", {}, "", "b", begun={"content": "<think>a</think>"}),
    Case(
        "granite",
        "<think>a</think><response>hi</response>",
        {"regex": ".{5,}", "template_args": {"thinking": True}},
        "a",
        "hi</response>",
    ),
    Case(
        "granite",
        "<think>a</think><response>Hello</response>",
        {"regex": ".{5,}", "template_args": {"thinking": True}},
        "a",
        "Hello",
    ),
    Case(
        "granite",
        f"\n<think>{TEMPTED}</think> <response>No.</response>",
        {"tools": [STRICT]},
        TEMPTED,
        "No.",
    ),
    Case("granite", " c</response>", {}, "", " c", begun={"content": "b", "reasoning": "a"}),
    # A digit is one token. A line end (198) and the closing marker replace the script's own.
    Case("Qwen3-0.6B", "<think>12345", {"max_reasoning_len": 3}, "12", "5"),
    Case("Qwen3-0.6B", "<think>1\n345", {"max_reasoning_len": 3}, "1", "45"),
    Case("Qwen3-0.6B", "<think>1234", {"max_reasoning_len": 3, "stop_token_ids": 198}, "12", "4"),
    Case("Qwen3-0.6B", "<think>1</think>2345", {"max_reasoning_len": 3}, "1", "2345"),
    Case("Qwen3-0.6B", "<think>1🦙223", {"max_reasoning_len": 3}, "1🦙", "3"),
    Case("SmolLM3", "<think>123", {"max_reasoning_len": 0}, "", "3"),
    Case("SmolLM3", "123", {"max_reasoning_len": 0}, "", "123"),
    Case(
        "DeepSeek",
        '1234{"n": 1}',
        {"max_reasoning_len": 2, "json_schema": NUMBER},
        "12",
        '{"n": 1}',
    ),
    Case("DeepSeek", "123", {"reasoning_effort": "none"}, "", "123"),
    Case("DeepSeek", "1223", {"reasoning_effort": "low", "max_reasoning_len": 1}, "1", "3"),
    Case("Ministral", "[THINK]1[/THINK]2[THINK]345", {"max_reasoning_len": 5}, "1\n3", "25"),
    Case(
        "Ministral",
        f"[THINK]12{devstral(WIPE_D)}",
        {"tools": [STRICT], "max_reasoning_len": 2},
        "1",
        "",
        WIPE_D,
    ),
    Case("Qwen3-0.6B", "1223", {"max_reasoning_len": 1}, "1", "3", begun={"content": "<think>a"}),
]


@pytest.fixture(scope="module")
def folders(licensed_data, tmp_path_factory):
    def write(name):
        folder = write_tokenizer(tmp_path_factory.mktemp("reasoner"), name, licensed_data)
        for file in ("params.json", *(path.name for path in TINY.glob("*.pth"))):
            shutil.copyfile(TINY / file, folder / file)
        (folder / "config.json").unlink()
        return folder

    return {name: write(name) for name in REASONERS}


@pytest.fixture(scope="module")
def models(folders):
    return {name: load(folder, max_seq_len=CONTEXT) for name, folder in folders.items()}


def prompt_of(number, case):
    """It has as many tildes as its number, by which the script knows it."""
    begun = [{"role": "assistant", **case.begun}] if case.begun else []
    messages = [{"role": "user", "content": "Hi" + "a~" * number + "a"}, *begun]
    if case.result:
        call = {"role": "assistant", "content": "", "tool_calls": WIPE_D}
        messages += [call, {"role": "tool", "content": case.result}]
    return {"messages": messages, "continue_final_message": bool(begun), **case.options}


@pytest.fixture(scope="module")
def script(models):
    """Favours the tokens of each case's reply. There is one for all, so that it compiles once."""
    wanted = np.zeros((len(CASES), CONTEXT), np.int32)
    for number, case in enumerate(CASES):
        tokenizer, prompt = models[case.name].tokenizer, prompt_of(number, case)
        start = len(models[case.name].tokenize(prompt))
        said = tokenizer.encode(case.said, bos=False, eos=True)
        wanted[number, start : start + len(said)] = said
    [tilde] = tokenizer.encode("~", bos=False)

    def favour(logits, ids, length):
        number = ((ids == tilde) & (jnp.arange(len(ids)) < length)).sum()
        return logits.at[jnp.asarray(wanted)[number, length]].add(1e4)

    return favour


@pytest.mark.parametrize(("number", "case"), list(enumerate(CASES)))
def test_reasoning_is_a_part_of_its_own(number, case, models, script):
    llm, options = models[case.name], {"logits_processor": script, "max_gen_len": 150, "seed": 0}
    chunks = list(llm.stream(prompt_of(number, case), **options))
    done = chunks[-1].completion
    assert (done.reasoning, done.text, done.tool_calls) == (*case[3:5], list(case.calls))
    assert "".join(chunk.reasoning for chunk in chunks) == case.reasoning
    assert "".join(chunk.text for chunk in chunks) == case.text
    assert bool(done.reasoning_tokens) == (bool(case.reasoning) or case.said == "<think>123")


def thinking(llm, **options):
    """A prompt whose reasoning has begun. A random model seldom closes it."""
    begun = {"role": "assistant", "reasoning": "Hm"}
    ends = dict.fromkeys(llm.eos_ids, -np.inf)
    prompt = {"messages": [*HI, begun], "continue_final_message": True, "logit_bias": ends}
    return prompt | {"seed": 1, "max_gen_len": 30} | options


@pytest.mark.parametrize("name", quick_only(["DeepSeek", "granite", "Ministral"], "granite"))
def test_a_limit_closes_the_reasoning_and_masks_no_other_step(name, models, monkeypatch, compiles):
    llm, masked, fill = models[name], [], GenerationCall.fill_bitmasks
    free, closing = llm.generate(thinking(llm)), llm.tokenizer.chat_format.reasoning.closing
    assert free.reasoning_tokens == 30
    monkeypatch.setattr(GenerationCall, "fill_bitmasks", lambda *a: masked.append(1) or fill(*a))
    assert llm.generate(thinking(llm, max_reasoning_len=30)).tokens == free.tokens
    assert masked == []
    compiles.clear()
    for limit in (0, 1, 6, 13):
        done = llm.generate(thinking(llm, max_reasoning_len=limit))
        assert done.tokens[:limit] == free.tokens[:limit]
        # A character that the limit would cut is finished first.
        written = spelled(llm.tokenizer, done.tokens[limit : done.reasoning_tokens])
        assert re.fullmatch(f"[^ -~]{{0,4}}{re.escape(closing)}", written)
        assert done.text
        if name != "Ministral":  # which could begin to reason again
            assert len(masked) <= done.reasoning_tokens - limit + 2
        masked.clear()
    assert compiles == []


@pytest.mark.slow
def test_a_limit_gives_the_same_tokens_however_the_row_is_run(folders, models):
    llm = models["granite"]
    [one] = llm.tokenizer.encode("1", bos=False)
    repeats, eager = {"logit_bias": {one: 99}}, {"logit_bias": {llm.eos_ids[0]: 99}}
    prompts = [
        thinking(llm, max_reasoning_len=9, **repeats),
        thinking(llm, max_reasoning_len=11, regex="1{4}", **repeats),
        thinking(llm, max_reasoning_len=2, min_gen_len=20, **eager),
        thinking(llm, max_reasoning_len=0),
        thinking(llm),
    ]
    expected = llm.generate(prompts, use_cache=False)
    assert [done.reasoning for done in expected[:2]] == ["1" * 9, "1" * 11]
    assert (expected[1].text, len(expected[2].tokens)) == ("1111", 21)
    drafting = load(folders["granite"], max_seq_len=CONTEXT, draft="lookup")
    alone = [drafting.generate(prompt) for prompt in prompts]
    assert alone[0].timing.acceptance_rate
    for results in (alone, drafting.generate(prompts)):
        assert [done.tokens for done in results] == [done.tokens for done in expected]


def test_a_model_that_was_interrupted_cannot_begin_again(models, script):
    llm = models["Ministral"]
    bias = {llm.tokenizer.special_ids["[THINK]"]: 1e5}
    done = llm.chat(HI, max_reasoning_len=2, logit_bias=bias, logits_processor=script, seed=0)
    assert done.reasoning_tokens == 3 < len(done.tokens)


@pytest.mark.parametrize(
    ("name", "switch", "closed"),
    [
        ("Qwen3-0.6B", "enable_thinking", ""),
        ("SmolLM3", "enable_thinking", ""),
        ("granite", "thinking", ""),
        ("DeepSeek", None, "\n</think>\n\n"),
        ("Ministral", None, "[THINK][/THINK]"),
    ],
)
def test_an_effort_sets_the_templates_switch_and_a_limit(name, switch, closed, models):
    llm = models[name]

    def prompt(**options):
        return spelled(llm.tokenizer, llm.tokenize({"messages": HI, **options}))

    def limit(**options):
        options = Options(**options)
        return llm._input_processor.request({"messages": HI}, options, 0, 0).reasoning_limit

    on, off = ({"template_args": {switch: x}} if switch else {} for x in (True, False))
    assert prompt(reasoning_effort="none") == prompt(**off) + closed
    assert prompt(reasoning_effort="low") == prompt(**on) == prompt(reasoning_effort="max")
    assert prompt(max_reasoning_len=9) == prompt()
    assert [limit(reasoning_effort=effort) for effort in ("low", "max")] == [1024, None]
    if switch:
        assert prompt(reasoning_effort="none", **on) == prompt(**on)
        assert prompt(reasoning_effort="high", **off) == prompt(**off)
        assert limit(reasoning_effort="none", **on) is None
    with pytest.raises(jaxllama.Error, match="max_reasoning_len applies only to a chat"):
        llm.generate("Hi", max_reasoning_len=9)


def test_an_effort_reaches_a_template_that_reads_it(models, tmp_path):
    tokenizer = with_template(tmp_path, "{{ reasoning_effort }}: {{ messages[0].content }}")
    inputs = dataclasses.replace(models["granite"]._input_processor, tokenizer=tokenizer)
    ids = inputs.encode({"messages": HI, "reasoning_effort": "xhigh"})
    assert tokenizer.decode(ids) == "xhigh: Hi"


def test_drafts_may_run_from_the_reasoning_into_a_constrained_answer(licensed_data):
    tokenizer = tokenizer_of("Qwen3-0.6B", licensed_data)
    start = ReasoningStart(tokenizer.chat_format.reasoning, Phase.BEFORE, fits=bool)
    whole = after_reasoning(checked_constraint(json_schema=NUMBER), start, tokenizer.special_ids)
    matcher, tokens = started(tokenizer, whole, [5]), tokenizer.encode(think("a", '{"n": 1}'))
    for i, token in enumerate(tokens):
        drafts = [*tokens[i:], *tokenizer.encode("no")]
        assert matcher.fill_draft_bitmasks(new_masks(tokenizer, 40), drafts) == len(tokens) - i
        matcher.accept_token(token)
    assert matcher.is_complete


@pytest.mark.parametrize("lead", ["<think>a</think> <response>", "<response>", "</think>\n\n\n"])
def test_a_strict_tool_is_held_wherever_the_answer_begins(lead, licensed_data):
    tokenizer = tokenizer_of("granite", licensed_data)
    start = ReasoningStart(tokenizer.chat_format.reasoning, Phase.BEFORE)
    calls = tool_constraint(tokenizer, [STRICT], "auto")
    constraint = after_reasoning(calls, start, tokenizer.special_ids)
    reply = lead + '[{"name": "wipe", "arguments": {"disk": "D"}}]'
    assert parsed(tokenizer, reply, tools=[STRICT])[1:] == ("", WIPE_D)
    assert fits(tokenizer, constraint, reply)
    assert not fits(tokenizer, constraint, reply.replace('"D"', "5"))


def test_a_plain_prompt_has_no_reasoning(models):
    llm = models["DeepSeek"]
    done = llm.generate(llm.tokenizer.encode_chat(HI), max_gen_len=8, seed=0)
    assert (done.reasoning, done.text) == ("", llm.tokenizer.decode(done.tokens))


def test_granite_thinks_under_a_constraint_only_when_it_is_asked_to(models):
    [opening] = models["granite"].tokenizer.encode("<", bos=False)
    options = {"choices": ["yes"], "logit_bias": {opening: 100}, "max_gen_len": 8, "seed": 0}
    assert models["granite"].chat(HI, **options).text == "yes"
    assert models["granite"].chat(HI, template_args={"thinking": True}, **options).text == ""


@pytest.mark.parametrize("regex", [r"\n{0,3} ?[ab]", r"<[a-t]{1,2}>", ""])
@pytest.mark.parametrize("name", ["Qwen3-0.6B", "Ministral", "granite"])
def test_whatever_the_masks_allow_the_answer_matches(name, regex, licensed_data):
    tokenizer, rng = tokenizer_of(name, licensed_data), np.random.default_rng(0)
    marks = tokenizer.chat_format.reasoning
    start = ReasoningStart(marks, Phase.BEFORE, fits=re.compile(regex).fullmatch)
    constraint = after_reasoning(checked_constraint(regex=regex), start, tokenizer.special_ids)
    prompt, end = tokenizer.encode("the"), tokenizer.eos_ids[0]
    thought = FAMILIES[name].reply.split("{}")[0] + "Hm" + start.markers.closing
    for begun in [[], tokenizer.encode(thought, bos=False)] * 8:
        matcher, stream = (
            started(tokenizer, constraint, prompt, end_ids=[end]),
            tokenizer.stream(prompt),
        )
        parser, text = ReasoningParser(start, tokenizer.special_ids), ""
        for i in range(60):
            token = begun[i] if i < len(begun) else int(rng.choice(allowed(tokenizer, matcher)))
            matcher.accept_token(token)
            text += parser.push(token, stream.push(token), last=token == end)
            if token == end:
                assert re.fullmatch(regex, text)
                break
        assert token == end or not begun


def test_the_command_line_shows_reasoning_apart(folders, models, capsys, monkeypatch):
    flags = [f"--model={folders['DeepSeek']}", "--mesh=tensor=1", "--dtype=float32", "--seed=0"]
    flags += [f"--max_seq_len={CONTEXT}", "--max_gen_len=8"]
    done = models["DeepSeek"].chat(HI, max_gen_len=8, seed=0)
    shown = max(re.findall(r"[ -~]+", done.reasoning), key=len)
    _, out, _ = run_command(capsys, "generate", *flags, "--chat", "--prompt=Hi", "--json")
    assert (json.loads(out)["reasoning"], json.loads(out)["text"]) == (done.reasoning, "")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    for command in (["generate", "--chat", "--prompt=Hi"], ["chat"]):
        _, out, err = run_command(capsys, *command, *flags)
        assert (out, shown in err) == ("\n", True)


def test_the_server_sends_reasoning_and_takes_it_back(models):
    llm = models["Qwen3-0.6B"]
    closing = llm.tokenizer.vocabulary.token_id("</think>")
    begun = {"role": "assistant", "reasoning": "Hm"}
    options = {"seed": 0, "logit_bias": {closing: 4}, "temperature": 1.0, "top_p": 1.0}
    done = llm.chat([*HI, begun], continue_final_message=True, max_gen_len=60, **options)
    assert done.reasoning
    assert done.text
    assert done.tokens.index(closing) + 1 == done.reasoning_tokens

    app = make_app(Service(llm, "tiny", {}, ServerLimits()), None)
    with TestClient(app) as http:
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
        request = {"model": "tiny", "messages": [*HI, begun], "max_tokens": 60, **options}
        request["extra_body"] = {"continue_final_message": True}
        whole = client.chat.completions.create(**request)
        message = whole.choices[0].message
        assert (message.reasoning, message.content) == (done.reasoning, done.text)
        assert message.reasoning_content == done.reasoning
        assert whole.usage.completion_tokens_details.reasoning_tokens == done.reasoning_tokens
        deltas = [
            e.choices[0].delta for e in client.chat.completions.create(**request, stream=True)
        ]
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == done.reasoning
        assert "".join(delta.content or "" for delta in deltas) == done.text

        result = {"role": "tool", "content": "4"}
        again = client.chat.completions.create(
            model="tiny", messages=[*HI, message, result], max_tokens=1
        )
    turn = {"role": "assistant", "content": done.text, "reasoning": done.reasoning}
    assert again.usage.prompt_tokens == len(llm.tokenizer.encode_chat([*HI, turn, result]))
