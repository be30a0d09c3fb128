"""Options, stops and results of `generate` and `stream`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import REFERENCE, TINY, assert_close, load, log_softmax, random_ids

import jaxllama
from jaxllama.tokenizer.detokenizer import StopFilter

PROMPT = random_ids(12)
SHORT = {"max_gen_len": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm():
    return load()


@pytest.fixture(scope="module")
def greedy(llm):
    return llm.generate(PROMPT, temperature=0, **SHORT)


def logits_behind(llm, done):
    return llm.logits(done.prompt_tokens + done.tokens)[len(done.prompt_tokens) - 1 : -1]


def test_greedy_decoding_and_its_logprobs_equal_the_full_pass(llm, greedy):
    expected = log_softmax(logits_behind(llm, greedy))
    assert greedy.tokens == expected.argmax(-1).tolist()
    assert_close(greedy.logprobs, expected.max(-1))
    assert (greedy.finish_reason, len(greedy.timing.step_s)) == ("length", 11)
    assert min(greedy.timing.first_token_s, *greedy.timing.step_s) > 0


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-30}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_extreme_settings_are_greedy(llm, greedy, options):
    assert llm.generate(PROMPT, **options, **SHORT).tokens == greedy.tokens


def test_top_k_beyond_the_vocabulary_is_off(llm):
    off, huge = (llm.generate(PROMPT, top_k=k, seed=1, **SHORT).tokens for k in (0, 10**12))
    assert off == huge


def test_an_empty_prompt_starts_from_bos(llm):
    assert llm.generate("", max_gen_len=1).prompt_tokens == [llm.tokenizer.bos_id]
    assert llm.generate([]) == []


def test_repetition_penalty(llm):
    done = llm.generate(PROMPT, temperature=0, repetition_penalty=0.3, **SHORT)
    for i, logits in enumerate(logits_behind(llm, done).copy()):
        for token in set(PROMPT + done.tokens[:i]):
            logits[token] *= 1 / 0.3 if logits[token] > 0 else 0.3
        assert done.tokens[i] == logits.argmax()


def test_top_and_full_logprobs_are_the_models_own_and_are_streamed(llm):
    options = {"top_logprobs": 3, "full_logprobs": True, "temperature": 2, "top_k": 9}
    chunks = list(llm.stream(PROMPT, **options, **SHORT))
    done = chunks[-1].completion
    expected = log_softmax(logits_behind(llm, done))
    assert not any(chunk.completion for chunk in chunks[:-1])
    assert_close(done.full_logprobs, expected)
    assert_close(np.concatenate([chunk.full_logprobs for chunk in chunks]), expected)
    assert [top for chunk in chunks for top in chunk.top_logprobs] == done.top_logprobs
    for top, row in zip(done.top_logprobs, expected, strict=True):
        assert list(top) == np.argsort(-row)[:3].tolist()
        assert_close(list(top.values()), row[list(top)])


def test_repeats_differ_and_each_seed_gives_its_sample_again(llm):
    samples = llm.generate([PROMPT] * 10, seed=5, **SHORT)
    assert samples[0].seed == 5
    assert len({tuple(done.tokens) for done in samples}) == 10
    for done in samples:
        assert llm.generate(PROMPT, seed=done.seed, **SHORT).tokens == done.tokens


def test_each_prompt_has_its_own_stops_and_limits(llm, greedy):
    own = [{"stop_token_ids": [greedy.tokens[2]]}, {"max_length": 17}, {"max_gen_len": 1}]
    results = llm.generate([{"prompt": PROMPT, **o} for o in own], temperature=0, **SHORT)
    assert [done.tokens for done in results] == [greedy.tokens[:n] for n in (3, 5, 1)]
    assert [done.finish_reason for done in results] == ["stop", "length", "length"]


@pytest.mark.parametrize("limit", [None, 100])
def test_output_cut_short_by_the_context_says_so(llm, limit):
    with pytest.warns(UserWarning, match="cut short by the context of 256"):
        done = llm.generate(random_ids(250), max_gen_len=limit, ignore_eos=True)
    assert (len(done.tokens), done.finish_reason) == (6, "length")


def test_new_settings_and_prompts_compile_nothing(compiles):
    llm = load(max_seq_len=240)
    llm.generate(PROMPT, max_gen_len=10, ignore_eos=True)
    llm.generate([PROMPT] * 9, **SHORT)
    assert compiles
    compiles.clear()
    llm.generate(PROMPT, max_gen_len=200, ignore_eos=True)
    llm.generate(random_ids(31), temperature=0, max_gen_len=3)
    llm.generate("a", top_k=4, top_p=0.5, min_p=0.1, seed=2**63, repetition_penalty=2, **SHORT)
    llm.generate([random_ids(n % 30 + 1, n) for n in range(100)], stop="e", **SHORT)
    assert not compiles


def test_64_bit_mode_changes_no_token(llm):
    prompts, options = [PROMPT, [1, 5]], {"seed": 1, "repetition_penalty": 1.2, **SHORT}
    expected = [done.tokens for done in llm.generate(prompts, **options)]
    jax.config.update("jax_enable_x64", True)
    try:
        assert [done.tokens for done in load().generate(prompts, **options)] == expected
    finally:
        jax.config.update("jax_enable_x64", False)


def echo(logits, tokens, length):
    """Makes a row repeat the 30 tokens before it."""
    return jnp.where(jnp.arange(len(logits)) == tokens[length - 30], 0, -jnp.inf)


def written(llm, script, **options):
    """The chunks of a row that is made to write `script`, a list of texts and ids."""
    lead = llm.tokenizer.encode("a")
    ids = []
    for part in script:
        ids += llm.tokenizer.encode("a" + part)[len(lead) :] if isinstance(part, str) else [part]
    prompt = ids + lead[-1:] * (30 - len(ids))
    return list(llm.stream(prompt, logits_processor=echo, max_gen_len=len(ids), **options))


@pytest.mark.parametrize(
    ("script", "options", "text", "reason"),
    [
        (["ok\nUser: hi"], {"stop": "\nUser:"}, "ok", "stop"),
        (["ok\nUs two"], {"stop": "\nUser:"}, "ok\nUs two", "length"),
        (["ok\nUs"], {"stop": "\nUser:"}, "ok\nUs", "length"),
        ([" naïve 🦙 鸵鸟"], {}, " naïve 🦙 鸵鸟", "length"),
        ([" yes", 2, " no"], {}, " yes", "stop"),
        ([" yes", 2, " no"], {"ignore_eos": True}, " yes no", "length"),
        ([" yes", 1, " no"], {"stop": "<s>"}, " yes", "stop"),
        ([" yes", 2, " no"], {"stop": "</s>", "ignore_eos": True}, " yes", "stop"),
        ([" yes\n", 1, " no way"], {"stop": "\n<s> no"}, " yes", "stop"),
        ([" yes\n", 1, " way"], {"stop": "\n<s> no"}, " yes\n way", "length"),
        ([" yes<s> no"], {"stop": "<s>"}, " yes", "stop"),
        ([" ok", 1, " no"], {"stop": ["s", "<", "<s> yes"]}, " ok no", "length"),
    ],
)
def test_streamed_text(llm, script, options, text, reason):
    chunks = written(llm, script, **options)
    done = chunks[-1].completion
    assert ("".join(chunk.text for chunk in chunks), done.text) == (text, text)
    assert done.finish_reason == reason


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4)))
def test_stops_do_not_depend_on_how_text_is_cut(pieces, stops):
    whole = "".join(pieces)
    prefixes = (whole[:n] for n in range(len(whole) + 1))
    upto = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), None)
    expected = whole if upto is None else min((upto.removesuffix(s) for s in stops), key=len)
    stop_filter, got = StopFilter(tuple(stops), {}), ""
    for i, piece in enumerate(pieces):
        if not stop_filter.stopped:
            got += stop_filter.push(0, piece, last=i == len(pieces) - 1)
    assert got == expected


def test_ids_that_pad_the_embedding_are_never_sampled():
    llm = load(REFERENCE / "olmo-tied")
    size = llm.tokenizer.vocab_size
    assert size < llm.config.vocab_size

    def favour_padding(logits, *_):
        return logits.at[size:].add(100)

    assert max(llm.generate("a", logits_processor=favour_padding, **SHORT).tokens) < size


def test_chat_has_one_bos_and_takes_a_list_of_conversations(llm):
    turns = [{"role": "user", "content": "Hi"}]
    one, (first, _) = (llm.chat(m, temperature=0, **SHORT) for m in (turns, [turns, turns]))
    assert one.prompt_tokens == llm.tokenizer.encode("[INST] Hi [/INST]")
    assert one.tokens == first.tokens


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([1, 512], {}, "512 is outside the vocabulary"),
        ([1, -1], {}, "-1 is outside the vocabulary"),
        ([1, 2.0], {}, "must be an integer"),
        (None, {}, "string or a list of token ids"),
        (["a", [5] * 256], {}, "Prompt 1: The prompt has 256 tokens"),
        ({"role": "user", "content": "Hi"}, {}, r"goes to chat\(\)"),
        ({"prompt": "a", "use_cache": False}, {}, "whole call"),
        ("a", {"temprature": 1}, "Did you mean temperature"),
        ("a", {"temperature": float("nan")}, "temperature must"),
        ("a", {"top_p": 1.5}, "top_p must"),
        ("a", {"top_k": -1}, "top_k must"),
        ("a", {"min_p": 2}, "min_p must"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty must"),
        ("a", {"max_gen_len": 0}, "max_gen_len must"),
        ("a", {"stop": ""}, "stop must"),
        ("a", {"stop_token_ids": [999]}, "stop_token_ids: Token id 999"),
        (PROMPT, {"max_length": 12}, "leaves no room"),
    ],
)
def test_bad_input_is_refused_before_a_stream_starts(llm, prompts, options, message):
    with pytest.raises(jaxllama.Error, match=message):
        llm.stream(prompts, **options)


def test_a_row_that_cannot_fit_the_cache_is_refused():
    with pytest.raises(jaxllama.Error, match="cache_tokens=64"):
        load(TINY, cache_tokens=64).generate(PROMPT, max_gen_len=53)
