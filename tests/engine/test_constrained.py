"""Constraints, biases and penalties, as the engine applies them."""

import collections
import copy
import json
import re

import jsonschema
import numpy as np
import pytest
from support import assert_close, load, log_softmax, random_ids, slow

import jaxllama
from jaxllama.engine.model_runner import ModelRunner
from jaxllama.engine.shapes import Shapes
from jaxllama.errors import ContextLengthError
from jaxllama.frontend.generation import GenerationCall

SHORT = {"type": "string", "maxLength": 3}
SCHEMAS = [
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"enum": ["é", None, {"k": [True]}]},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
    {"anyOf": [SHORT, {"type": "null"}]},
    {"type": "string", "pattern": r"^[a-c]{2}\d$"},
    {"type": "string", "format": "date"},
    {"type": "number", "minimum": 0, "maximum": 1},
    {
        "type": "object",
        "properties": {"a": SHORT, "b": {"$ref": "#"}},
        "required": ["a"],
        "additionalProperties": False,
    },
]
HOT = {"temperature": 2, "top_p": 1, "max_gen_len": 40, "seed": 0}
PROMPT = random_ids(9)
MIXED = [
    {"prompt": PROMPT, "regex": r"(the cat ){4}[0-9]{2}"},
    {"prompt": random_ids(70), "json_schema": SCHEMAS[-1]},
    {"prompt": PROMPT, "max_gen_len": 9},
    {"prompt": PROMPT, "choices": ["yes", "no"]},
    {"prompt": PROMPT, "min_gen_len": 11, "logit_bias": {2: 30}},
    {"prompt": PROMPT * 2, "grammar": 'start: "ab"~9..12', "frequency_penalty": 1},
]


@pytest.fixture(scope="module")
def llm():
    return load()


@pytest.fixture(scope="module")
def alone(llm):
    """Each of `MIXED` with no cache and no company."""
    return [done.tokens for done in llm.generate(MIXED, use_cache=False, **HOT)]


@pytest.mark.parametrize("repeats", [10, slow(125)])
def test_every_sample_that_stops_is_valid(llm, repeats):
    """The model's weights are random."""
    prompts = [{"prompt": PROMPT, "json_schema": schema} for schema in SCHEMAS] * repeats
    stopped = collections.Counter()
    for i, done in enumerate(llm.generate(prompts, **HOT)):
        if done.finish_reason == "stop":
            jsonschema.validate(json.loads(done.text), prompts[i]["json_schema"])
            stopped[i % len(SCHEMAS)] += 1
    assert len(stopped) == len(SCHEMAS)
    assert stopped.total() > 0.75 * len(prompts)


def test_frequencies_follow_the_masked_distribution(llm):
    tokenizer, count = llm.tokenizer, 1500
    before = len(tokenizer.decode(PROMPT))
    texts = [tokenizer.decode([*PROMPT, token])[before:] for token in range(512)]
    allowed = [token for token, text in enumerate(texts) if re.fullmatch("[a-h]+", text)]
    chances = np.exp(log_softmax(llm.logits(PROMPT)[-1, allowed] / 2))
    results = llm.generate([PROMPT] * count, regex="[a-h]+", **HOT | {"max_gen_len": 1})
    seen = collections.Counter(done.tokens[0] for done in results)
    assert seen.keys() <= set(allowed)
    expected, degrees = count * chances, len(allowed) - 1
    chi_square = sum((seen[t] - e) ** 2 / e for t, e in zip(allowed, expected, strict=True))
    assert chi_square < degrees + 4 * (2 * degrees) ** 0.5


def test_all_kinds_of_row_share_steps_and_compile_nothing(llm, alone, steps, compiles):
    llm.generate([PROMPT] * 2, max_gen_len=2)
    compiles.clear()
    texts, finished = collections.defaultdict(str), {}
    for chunk in llm.stream(MIXED, **HOT):
        texts[chunk.index] += chunk.text
        finished[chunk.index] = chunk.completion
    assert [finished[i].tokens for i in range(len(MIXED))] == alone
    assert all(texts[i] == done.text for i, done in finished.items())
    assert re.fullmatch(MIXED[0]["regex"], texts[0])
    assert max(len(step.rows) for step in steps) == len(MIXED)
    assert llm.generate(MIXED[0], **HOT).tokens == alone[0]
    assert compiles == []


def test_masks_are_made_after_the_steps_layers_are_launched(llm, monkeypatch):
    order = []

    def noted(method):
        return lambda *arguments: order.append(method.__name__) or method(*arguments)

    for owner, name in (
        (ModelRunner, "execute_model"),
        (GenerationCall, "process_samples"),
        (GenerationCall, "fill_bitmasks"),
    ):
        monkeypatch.setattr(owner, name, noted(getattr(owner, name)))
    llm.generate(PROMPT, regex="[0-9]{9}", max_gen_len=3)
    assert order == [
        "execute_model",
        "fill_bitmasks",
        *["execute_model", "process_samples", "fill_bitmasks"] * 2,
        "process_samples",
    ]


@pytest.mark.slow
def test_guesses_replicas_and_a_small_cache_change_no_token(alone):
    llm = load(draft="lookup", mesh="data=2", cache_tokens=224, max_seq_len=112)
    results = llm.generate(MIXED, **HOT)
    assert [done.tokens for done in results] == alone
    repeats = {"regex": "(12345){8}", "temperature": 0, "max_gen_len": 50}
    done = llm.generate(PROMPT, **repeats)
    assert 0 < done.timing.acceptance_rate < 1
    assert (done.text, done.finish_reason) == ("12345" * 8, "stop")


@pytest.mark.slow
def test_a_smaller_models_guesses_change_no_token(family):
    deep, small = family
    expected = load(deep).generate(MIXED, **HOT)
    results = load(deep, draft=small).generate(MIXED, **HOT)
    assert [done.tokens for done in results] == [done.tokens for done in expected]
    assert results[0].timing.guessed_tokens


@pytest.mark.parametrize("seed", range(4))
def test_biases_and_penalties_equal_numpys(llm, seed):
    rng = np.random.default_rng(seed)
    biases = {int(t): rng.normal(0, 3) for t in rng.choice(512, 200, replace=False)}
    biases |= {2: 20.0, int(llm.logits(PROMPT)[-1].argmax()): -np.inf}
    presence, frequency = rng.normal(0, 1.5, 2)
    repetition, least = rng.uniform(0.7, 1.4), int(rng.integers(12, 22))
    done = llm.generate(
        PROMPT,
        temperature=0,
        logit_bias=biases,
        presence_penalty=presence,
        frequency_penalty=frequency,
        repetition_penalty=repetition,
        min_gen_len=least,
        max_gen_len=23,
    )
    every = llm.logits(PROMPT + done.tokens)[len(PROMPT) - 1 : -1].astype(np.float64)
    assert_close(done.logprobs, log_softmax(every)[range(len(every)), done.tokens])
    for step, logits in enumerate(every):
        logits[list(biases)] += list(biases.values())
        held = list({*PROMPT, *done.tokens[:step]})
        logits[held] *= np.where(logits[held] > 0, 1 / repetition, repetition)
        counts = np.bincount(np.array(done.tokens[:step], int), minlength=512)
        logits -= presence * (counts > 0) + frequency * counts
        logits[2] = -np.inf if step < least else logits[2]
        assert done.tokens[step] == logits.argmax()
    assert len(done.tokens) > least


def test_score_gives_the_best_tokens(llm):
    score, logprobs = llm.score(PROMPT, top_logprobs=3), log_softmax(llm.logits(PROMPT))[:-1]
    assert_close(score.logprobs, llm.score(PROMPT).logprobs)
    for top, own in zip(score.top_logprobs, logprobs, strict=True):
        assert list(top) == np.argsort(-own)[:3].tolist()
        assert_close(list(top.values()), own[list(top)])
    assert llm.score(PROMPT).top_logprobs is None


def test_a_prompts_own_chat_options_reach_scoring(llm):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Good"}]
    prompt = {"messages": turns, "continue_final_message": True}
    ids = llm.tokenizer.encode_chat(turns, continue_final_message=True)
    assert llm.score(prompt).tokens == ids[1:] == llm.generate(prompt, **HOT).prompt_tokens[1:]


TOOLS = [{"type": "function", "function": {"name": "now"}}]
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"regex": "a", "choices": ["a"]}, "cannot be combined"),
        (CHAT, {"reasoning_effort": "hard"}, "reasoning_effort must be one of none, minimal"),
        (CHAT, {"max_reasoning_len": -1}, "max_reasoning_len must be"),
        ("a", {"regex": "a", "min_gen_len": 3}, "min_gen_len cannot be combined"),
        ("a", {"regex": "a", "ignore_eos": True}, "needs a token that ends"),
        ("a", {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema"),
        ("a", {"tools": TOOLS}, "only to a chat"),
        ({"prompt": "a", "template_args": {"b": 1}}, {}, "only to a chat"),
        ("a", {"logit_bias": {512: 1}}, "logit_bias: Token id 512"),
        ("a", {"logit_bias": {"cat": 1}}, "An id in logit_bias"),
        ("a", {"logit_bias": {1: np.inf}}, r"logit_bias\[1\]"),
        ("a", {"logit_bias": {1: 1, "1": 2}}, "twice"),
        ("a", {"logit_bias": dict.fromkeys(range(1025), 1)}, "limit of 1,024"),
        ("a", {"presence_penalty": np.nan}, "presence_penalty"),
        ("a", {"min_gen_len": -1}, "min_gen_len"),
    ],
)
def test_a_fault_is_refused_when_the_call_is_made(llm, prompt, options, message):
    with pytest.raises(jaxllama.Error, match=message):
        llm.stream(prompt, **options)


def test_stop_strings_cut_no_constrained_text(llm):
    done = llm.generate(PROMPT, choices=["a. b"], stop=".", **HOT)
    assert (done.text, done.finish_reason) == ("a. b", "stop")


def test_options_for_reasoning_change_nothing_in_a_model_that_has_none(llm):
    for prompt in (CHAT, PROMPT):
        done = llm.generate(prompt, reasoning_effort="none", max_reasoning_len=0, **HOT)
        plain = llm.generate(prompt, **HOT)
        assert (done.prompt_tokens, done.tokens) == (plain.prompt_tokens, plain.tokens)


def test_every_prompt_that_is_too_long_has_one_error(llm):
    for prompt in (random_ids(256), "a" * 10**7, {"prompt": PROMPT, "max_length": 9}):
        with pytest.raises(ContextLengthError):
            llm.generate(prompt)


def test_a_row_with_no_way_on_ends_only_its_own_call(llm, alone):
    bystander = llm.stream(MIXED[0], **HOT)
    next(bystander)
    zeros = [token for token in range(512) if llm.tokenizer.decode([token]) == "0"]
    with pytest.raises(jaxllama.Error, match="regex: The reply cannot go on"):
        llm.generate(PROMPT, regex="10", stop_token_ids=zeros)
    assert list(bystander)[-1].completion.tokens == alone[0]


def test_a_call_keeps_the_tools_that_it_was_made_with():
    llm, tools = load(max_seq_len=400), copy.deepcopy(TOOLS)
    stream = llm.stream(CHAT, tools=tools, tool_choice="required", max_gen_len=60)
    tools[0]["function"]["name"] = "then"
    assert list(stream)[-1].completion.tool_calls == [jaxllama.ToolCall("now", {})]


def test_a_lone_row_decodes_in_a_decoding_size(monkeypatch):
    """A prompt's size would give the same tokens, several times as slowly."""
    llm, sizes, choose = load(), [], Shapes.size_of
    monkeypatch.setattr(Shapes, "size_of", lambda *a: sizes.append(choose(*a)) or sizes[-1])
    llm.generate(PROMPT, regex="[0-9]{9}", max_gen_len=3)
    assert sizes == [32, 8, 8]
