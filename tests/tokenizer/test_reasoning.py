"""Reasoning as a model generates it: in Python, at the command line and at the server."""

import io
import json
import re
import shutil
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import openai
import pytest
from chat_formats import FAMILIES, REASONERS, devstral, hermes, tokenizer_of, write_tokenizer
from starlette.testclient import TestClient
from support import TINY, load, run_command
from test_constrained_text import allowed, fits, new_masks, started
from test_conversations import STRICT, WIPE, WIPE_D, parsed
from tokenizer_samples import HI

from jaxllama.chat.reasoning import Phase, ReasoningParser, ReasoningStart
from jaxllama.server.app import make_app
from jaxllama.server.listening import ServerLimits
from jaxllama.server.serving import Service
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
        chat = ("tools", "tool_choice", "template_args", "continue_final_message")
        start = len(
            tokenizer.encode_chat(prompt["messages"], **{k: prompt[k] for k in chat if k in prompt})
        )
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
    assert bool(done.reasoning_tokens) == bool(case.reasoning)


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
