"""Every family against transformers and peft."""

import copy

import numpy as np
import pytest
from family_models import MIXTURES, ROWS, options
from recording import recorded
from small_models import COLUMNS, IDS, write_model
from support import TINY, assert_close, load, random_ids, slow
from torch_models import (
    open_with_peft,
    random_model,
    their_greedy,
    their_logits,
    their_model,
    train_with_peft,
)

from convert import convert
from jaxllama.checkpoint import read_config
from jaxllama.checkpoint.families import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PREFIX = random_ids(19)
PROMPTS = [[*PREFIX, *random_ids(9)], random_ids(3), [*PREFIX, *random_ids(2)]]
NEW_TOKENS = 14
SPLIT = "stage=2,tensor=3"


def test_every_new_family_has_a_row():
    assert FAMILIES.keys() - ROWS.keys() == {"llama", "olmo"}


@recorded("families", ROWS)
def theirs(name, scratch):
    model = random_model(scratch, options(name))
    rows = [their_greedy(model, prompt, NEW_TOKENS) for prompt in PROMPTS]
    return {
        "logits": their_logits(model)[COLUMNS],
        "tokens": [row["tokens"] for row in rows],
        "logprobs": np.stack([row["logprobs"] for row in rows]),
    }


# On the split mesh, each family's logits are compared with peft's below.
@pytest.mark.parametrize("name", ROWS)
def test_logits(name, tmp_path):
    with load(write_model(tmp_path, options(name)), max_seq_len=64) as llm:
        assert_close(llm.logits(IDS)[COLUMNS], theirs(name)["logits"])


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("olmo3", SPLIT),
        ("smollm3", "tensor=1"),
        *(slow(name, SPLIT) for name in ROWS if name != "olmo3"),
    ],
)
def test_cached_greedy_tokens(name, mesh, tmp_path):
    folder = write_model(tmp_path, options(name))
    # This tokenizer has a token for every row, so none is kept from being sampled.
    with load(folder, tokenizer=TINY, mesh=mesh, max_seq_len=64) as llm:
        results = llm.generate(PROMPTS, temperature=0, max_gen_len=NEW_TOKENS, ignore_eos=True)
    assert results[2].timing.cached_tokens == 16
    assert [result.tokens for result in results] == theirs(name)["tokens"]
    assert_close([result.logprobs for result in results], theirs(name)["logprobs"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_transformers_gives_the_same_logits_from_an_export(saved, name, tmp_path):
    folder, model = saved(name)
    converted = convert(folder, tmp_path / "orbax", verify=True)
    exported = their_model(convert(converted, tmp_path / "hf", to="hf", verify=True))
    assert type(exported) is type(model)
    # A copy is aligned in memory as `model` is. From the mapped file, torch would round otherwise.
    np.testing.assert_array_equal(their_logits(copy.deepcopy(exported)), their_logits(model))
    # As transformers itself saves it, in the new spellings.
    exported.config.save_pretrained(tmp_path / "again")
    assert read_config(tmp_path / "again").layers == read_config(folder).layers


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_pefts_adapter_gives_pefts_logits_and_goes_back(saved, name, tmp_path):
    (base, model), from_peft, ours = saved(name), tmp_path / "from_peft", tmp_path / "ours"
    norms = ["q_norm", "k_norm", "post_attention_layernorm", "post_feedforward_layernorm"]
    targets = (
        r".*(self_attn.*_proj|embed_tokens)" if name in MIXTURES else r".*(_proj|embed_tokens)"
    )
    adapted = train_with_peft(
        their_model(base), from_peft, target_modules=targets, modules_to_save=norms
    )
    expected = their_logits(adapted)
    assert np.abs(expected - their_logits(model)).max() > 0.05
    with load(base, adapter=from_peft, mesh=SPLIT, max_seq_len=64) as llm:
        assert_close(llm.logits(IDS), expected)
        llm.save_adapter(ours)
        llm.save(tmp_path / "merged", to="hf")
    assert_close(their_logits(open_with_peft(base, ours)), expected)
    assert_close(their_logits(their_model(tmp_path / "merged")), expected)
