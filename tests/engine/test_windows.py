"""Where every layer has a window, rows give back the pages behind it, and no result changes."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
from recording import recorded
from small_models import write_model
from support import TINY, assert_close, load, log_softmax, random_ids, run_command
from torch_models import random_model, their_greedy, their_logits

import jaxllama
from jaxllama import ops
from jaxllama.checkpoint import read_config
from jaxllama.config import Layer
from jaxllama.loading import prepare
from jaxllama.planner.memory import DraftModel, Workload
from jaxllama.sampling.options import Options
from jaxllama.server.routes.chat_completions import ChatCompletionRequest

N_TOKENS = 500  # of the tokenizer; later ids are never sampled
GREEDY = {"temperature": 0, "ignore_eos": True}
MISTRAL = {"model_type": "mistral", "sliding_window": 20, "max_position_embeddings": 8192}
TOGETHER = {f"branch {seed}": random_ids(40) + random_ids(3, seed) for seed in range(3)}
TOGETHER |= {"long": random_ids(170), "short": [5]}
ROWS = {  # a prompt, how many tokens follow it, and the logit_bias
    **{name: (prompt, 130, {}) for name, prompt in TOGETHER.items()},
    "prefix": ([*random_ids(200), 8], 5, {}),
    "guessed": ([5, 6, 7] * 10, 90, {5: 100, 6: 100}),
    "beside": (random_ids(11), 170, {}),
}


@recorded("windows", ROWS)
def theirs(name, scratch):
    """transformers is given the whole row for each token."""
    (prompt, count, logit_bias), model = ROWS[name], random_model(scratch, MISTRAL)
    bias = np.where(np.arange(512) < N_TOKENS, 0, -np.inf)
    bias[list(logit_bias)] += list(logit_bias.values())
    scores = log_softmax(their_logits(model, prompt))[range(len(prompt) - 1), prompt[1:]]
    return their_greedy(model, prompt, count, bias) | {"scores": scores}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("mistral"), MISTRAL)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return load(folder, cache_tokens=160, max_seq_len=320, max_batch_size=3)


def check(name, completion):
    assert completion.prompt_tokens == ROWS[name][0]
    assert completion.tokens == theirs(name)["tokens"]
    assert_close(completion.logprobs, theirs(name)["logprobs"])


def test_rows_longer_than_the_cache_run_together(llm, steps):
    results = llm.generate(list(TOGETHER.values()), max_gen_len=130, **GREEDY)
    for name, got in zip(TOGETHER, results, strict=True):
        check(name, got)
    assert any(sum(s.start + 1 for s in step.rows) > 2 * 160 for step in steps)


def test_a_prefix_longer_than_the_cache_is_reused(llm):
    stem = random_ids(200)
    llm.generate([*stem, 7], max_gen_len=1)
    got = llm.generate([*stem, 8], max_gen_len=5, **GREEDY)
    assert got.timing.cached_tokens == 192
    check("prefix", got)


@pytest.mark.slow
def test_guesses_from_the_row_itself(folder):
    llm = load(folder, draft="lookup", cache_tokens=48, max_seq_len=320, max_batch_size=1)
    prompt, count, logit_bias = ROWS["guessed"]
    got = llm.generate(prompt, max_gen_len=count, logit_bias=logit_bias, **GREEDY)
    assert got.timing.acceptance_rate > 0
    check("guessed", got)


@pytest.mark.parametrize("name", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_a_penalty_counts_what_has_left_the_window(llm, name):
    prompt = random_ids(10)
    batch = [{"prompt": prompt, name: 1000, "max_gen_len": 80}, {"prompt": random_ids(11)}]
    penalized, beside = llm.generate(batch, max_gen_len=170, **GREEDY)
    assert len(set(penalized.tokens)) == 80 > len(set(beside.tokens[:80]))
    check("beside", beside)


def test_work_that_needs_whole_rows_is_right_or_refused(folder, llm):
    row = ROWS["prefix"][0]
    assert_close(llm.score(row).logprobs, theirs("prefix")["scores"])
    with pytest.raises(jaxllama.Error, match=r"cache_tokens=160.*superpose, a row keeps"):
        llm.superpose(row)
    with pytest.raises(jaxllama.Error, match="With repetition_penalty, a row keeps"):
        llm.generate(row, repetition_penalty=1.1)
    with pytest.raises(jaxllama.Error, match="With logits_processor, a row keeps"):
        llm.generate(row, logits_processor=lambda logits, tokens, length: logits)
    with pytest.raises(jaxllama.Error, match="With a draft model"):
        load(folder, draft=folder, cache_tokens=160).generate(row)
    with pytest.raises(jaxllama.Error, match="cache_tokens=48 holds the model's window"):
        load(folder, cache_tokens=47).generate(row)


def test_the_cache_bounds_the_context_only_if_rows_cannot_slide_in_it(folder):
    def context(**settings):
        return prepare(folder, mesh="data=2", **settings).input_processor.max_seq_len

    assert context(cache_tokens=96) == 8192
    assert context(cache_tokens=94) == 47
    assert context(cache_tokens=96, draft=folder) == 48


def test_a_servers_reply_runs_past_the_cache_unless_it_has_a_penalty(folder):
    prepared = prepare(folder, mesh="tensor=1", cache_tokens=96)
    model = prepared.input_processor  # which has all that a request asks of an LLM

    def end(defaults, **fields):
        job = ChatCompletionRequest(messages=[{"role": "user", "content": "Hi"}], **fields).job(
            model, defaults
        )
        return prepared.check(job.prompts[0], Options().updated(job.options)).end

    assert end({}) == end({"repetition_penalty": 2}, repetition_penalty=1) == model.max_seq_len > 96
    assert end({}, presence_penalty=1) == end({"repetition_penalty": 2}) == 96
    assert end({}, presence_penalty=1, max_tokens=500) == 96


def test_the_planner_counts_the_window_if_every_layer_has_one(folder, capsys):
    config, row = read_config(folder), 32 + 2048 + 16
    _, out, _ = run_command(capsys, "plan", f"--model={folder}", "--max_batch_size=3", "--json")
    plan = json.loads(out)
    assert plan["row_cache_tokens"] == row
    assert plan["meshes"][0]["cache_bytes"] == 3 * row * 2 * 2 * 2 * config.head_dim * 2

    workload = Workload(config, {}, jnp.dtype("float32"), 8192)
    mixed = dataclasses.replace(config, layer_pattern=(Layer(window=20), Layer()))
    for change in ({"config": mixed}, {"draft": DraftModel(read_config(TINY), {})}):
        assert dataclasses.replace(workload, **change).row_tokens == 8192


def test_the_default_cache_has_a_window_for_each_row_and_room_for_a_whole_one(folder):
    def pages(rows):
        return load(folder, max_seq_len=8192, max_batch_size=rows)._engine.shapes.scheduler.pages

    assert (pages(1), pages(8)) == (512, 8 * 131)


def test_the_default_batch_does_not_multiply_a_long_context():
    def tokens(**settings):
        return load(**settings)._engine.shapes.scheduler.pages * 16

    assert (tokens(max_seq_len=256), tokens(max_seq_len=4096)) == (32 * 256, 65536)
    with pytest.warns(UserWarning, match="beyond the model's context"):
        assert tokens(max_seq_len=16384) == 8 * 16384
    assert tokens(max_seq_len=4096, max_batch_size=32) == 32 * 4096


def test_a_given_cache_must_fit_whole(folder, monkeypatch):
    monkeypatch.setattr(ops, "free_bytes", lambda _: 10**8)
    with pytest.raises(jaxllama.Error, match="does not fit"):
        prepare(folder, mesh="tensor=1", cache_tokens=10**6)
