"""What the server and the commands ask of `LLM`, and what its errors tell them."""

import dataclasses

import pytest
from support import TINY, load, random_ids

import jaxllama
from jaxllama.loading import prepare
from jaxllama.sampling.options import Options

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm():
    with load() as own:
        yield own


@pytest.mark.parametrize(
    ("prompt", "field"),
    [
        ([600], "prompt"),
        ([5] * 256, "prompt"),
        ({"messages": [{"role": "user", "content": "a " * 300}]}, "messages"),
        ({"prompt": "a", "top_p": 2}, "top_p"),
        ({"prompt": "a", "max_tokens": 2}, "max_tokens"),
        ({"prompt": "a", "logit_bias": {600: 1}}, "logit_bias"),
        ({"prompt": "a", "regex": "("}, "regex"),
        ({"prompt": "a", "template_args": {"a": 1}}, "template_args"),
        ({"messages": HI, "tools": [{}]}, "tools"),
        ({"prompt": "a", "choices": ["a"], "ignore_eos": True}, "choices"),
        ({"prompt": "a", "choices": ["a"], "min_gen_len": 2}, "min_gen_len"),
    ],
)
def test_an_error_has_its_field_and_its_prompts_index(llm, prompt, field):
    with pytest.raises(jaxllama.Error) as alone:
        llm.generate(prompt)
    with pytest.raises(jaxllama.Error) as second:
        llm.generate(["a", prompt])
    assert (alone.value.field, alone.value.index) == (field, None)
    assert (second.value.field, second.value.index) == (field, 1)
    assert str(second.value) == f"Prompt 1: {alone.value}" == f"Prompt 1: {second.value.reason}"


def test_tokenize_gives_what_generate_feeds(llm):
    for prompt in ("", "The cat", [5, 6], {"messages": HI}):
        assert llm.tokenize(prompt) == llm.generate(prompt, max_gen_len=1).prompt_tokens
    assert len(llm.tokenize("a " * 300)) > llm.max_seq_len


def test_only_calls_with_one_salt_share_a_prefix(llm):
    def cached(salt):
        return llm.generate(random_ids(40), max_gen_len=1, cache_salt=salt).timing.cached_tokens

    assert [cached(salt) for salt in ("a", "b", "a")] == [0, 0, 32]


def test_as_completed_gives_generates_results_as_they_finish(llm):
    prompts = [{"prompt": "a", "max_gen_len": 6}, {"prompt": "b", "max_gen_len": 2}]
    long, short = llm.generate(prompts, seed=0, ignore_eos=True)
    finished = llm.as_completed(prompts, seed=0, ignore_eos=True)
    assert [(i, done.tokens) for i, done in finished] == [(1, short.tokens), (0, long.tokens)]


def test_as_completed_frees_its_rows_when_it_is_left(llm):
    prompts = [{"prompt": "a", "max_gen_len": 200}, {"prompt": "b", "max_gen_len": 2}]
    finished = llm.as_completed(prompts, ignore_eos=True)
    next(finished)
    assert llm.stats().running_rows == 1
    finished.close()
    llm._engine.loop.run(lambda: None)
    assert llm.stats().running_rows == 0


def test_stats_count_the_pages_of_an_open_stream(llm):
    stream = llm.stream(random_ids(40), max_gen_len=200, ignore_eos=True)
    next(stream)
    assert 3 <= llm.stats().cache_pages_held <= llm.stats().cache_pages
    stream.close()
    llm._engine.loop.run(lambda: None)  # one turn of the engine, which drops the call
    assert (llm.stats().running_rows, llm.stats().cache_pages_held) == (0, 0)


def test_a_prompt_checked_before_loading_is_refused_by_a_smaller_cache():
    prepared = prepare(TINY, mesh="tensor=1", max_seq_len=256)
    checked = prepared.check([5] * 40, Options(max_gen_len=100))
    smaller = dataclasses.replace(prepared.input_processor, cache_tokens=64)
    with pytest.raises(jaxllama.Error, match="do not fit in cache_tokens=64") as refusal:
        smaller.requests([checked], Options())
    assert refusal.value.field == "max_gen_len"
