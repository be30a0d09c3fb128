"""What a call holds beside its results. Bytes are counted, so a busy machine changes nothing."""

import contextlib
import json
import tracemalloc

import jax
import numpy as np
import pytest
from support import assert_close, load, random_ids

from jaxllama.frontend.llm_engine import LLMEngine

VOCAB, DIM = 128_256, 32


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    shape = {"dim": DIM, "n_layers": 2, "n_heads": 2, "multiple_of": 32, "vocab_size": VOCAB}
    (folder / "params.json").write_text(json.dumps(shape | {"norm_eps": 1e-5}))
    with load(folder, random_weights=True, max_seq_len=1024) as model:
        yield model


@pytest.fixture
def outputs(monkeypatch):
    """The bytes that each program gives. They are XLA's, which tracemalloc does not see."""
    sizes, run = [], LLMEngine.run

    def note(*arguments, **static):
        state, found = run(*arguments, **static)
        sizes.append(sum(array.nbytes for array in jax.tree.leaves(found)))
        return state, found

    monkeypatch.setattr(LLMEngine, "run", note)
    return sizes


def with_peak(call):
    """What a call gives once it is compiled, and the most that Python and NumPy hold for it."""
    call()
    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        return call(), tracemalloc.get_traced_memory()[1]


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[5] * 40, [130], [128] * 8], ids=["short", "long", "many"])
def test_logits_hold_little_more_than_their_results(llm, outputs, lengths):
    prompts = [random_ids(length, seed) for seed, length in enumerate(lengths)]
    found, peak = with_peak(lambda: llm.logits(prompts))
    assert peak + max(outputs) <= 1.3 * sum(lengths) * VOCAB * 4
    assert all(logits.flags.owndata and logits.flags.writeable for logits in found)
    assert_close(found[-1], llm.model(np.array(prompts[-1:]))[0])


def test_hidden_states_keep_no_padding(llm):
    found = llm.hidden_states([random_ids(5), random_ids(3)])
    assert [states.shape for states in found] == [(3, 5, DIM), (3, 3, DIM)]
    assert all(states.flags.owndata for states in found)


def test_scores_do_not_keep_the_states_of_every_prompt(llm):
    prompts = [[*random_ids(500), last] for last in range(100)]
    _, peak = with_peak(lambda: llm.score(prompts, [7]))
    assert peak < 100 * 500 * DIM * 4 / 2


def test_a_step_pads_its_rows_together(llm, outputs):
    logits, _ = llm.step([[5, 6]] * 16, llm.new_cache(16))
    assert outputs == [logits.nbytes]
    assert_close(logits[15], llm.logits([5, 6]))


def test_superposed_states_own_their_memory(llm):
    drafts, _ = llm.superpose([[5, 6], [7]], max_gen_len=2, hidden_states=True)
    assert all(array.flags.owndata for array in vars(drafts.states).values())
