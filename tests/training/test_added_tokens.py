"""Adapters that were trained with added tokens, against peft and against NumPy."""

import json
import shutil

import numpy as np
import pytest
from adapter_files import TIED, examples, write_peft
from quantization.quantized_files import (
    TOKENS,
    dequantized,
    float64_logits,
    random_llama,
    write_folder,
)
from support import TINY, assert_close, load
from torch_models import random_model, their_logits, their_model, train_with_peft

import jaxllama
from convert import convert
from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.lazy import whole
from jaxllama.checkpoint.quantizer import quantize_checkpoint
from jaxllama.loading import prepare

EMBED, OUTPUT = (f"base_model.model.{path}.weight" for path in ("model.embed_tokens", "lm_head"))
BOTH = ["embed_tokens", "lm_head"]
CASES = {  # the base's options, and the adapter's
    "frozen": ({}, {}),
    "saved": ({}, {"modules_to_save": BOTH}),
    "adapted": ({}, {"target_modules": [*BOTH, "v_proj"]}),
    "tied": ({"tie_word_embeddings": True}, {}),
    "tied, saved output": ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
    "padded base, which shrinks": ({"vocab_size": 512}, {"modules_to_save": BOTH}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", CASES)
def test_an_added_token_gives_pefts_logits_merged_or_not_and_goes_back(name, tmp_path):
    import peft
    import transformers

    base, theirs, ours = (tmp_path / part for part in ("base", "theirs", "ours"))
    random_model(base, {"vocab_size": 500} | CASES[name][0])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(base / "tokenizer.json"))
    tokenizer.add_special_tokens({"eos_token": "<end>"})

    def resized():
        model = their_model(base)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        return model

    adapted = train_with_peft(resized(), theirs, **CASES[name][1])
    tokenizer.save_pretrained(theirs)
    text = "the cat<end> sat"
    ids = tokenizer.encode(text)
    expected = their_logits(adapted, ids)
    assert 500 in ids and expected.shape[1] == 501

    llm = load(base, adapter=theirs, max_seq_len=128)
    assert_close(llm.logits(text), expected)
    llm.save_adapter(ours)
    llm.set_adapter(ours)
    assert_close(llm.logits(text), expected)
    assert_close(their_logits(peft.PeftModel.from_pretrained(resized(), ours), ids), expected)

    exported = convert(base, tmp_path / "hf", adapter=theirs, to="hf", verify=True)
    assert_close(their_logits(their_model(exported), ids), expected)
    assert transformers.AutoTokenizer.from_pretrained(exported).encode(text) == ids
    assert json.loads((exported / "generation_config.json").read_text())["eos_token_id"] == [2, 500]


def write_grown(folder, rows=513, token="<new>", keys=(EMBED, OUTPUT), dim=64):
    """An adapter for TINY with new matrices over the vocabulary, and one more token."""
    rng = np.random.default_rng(0)
    matrices = {key: rng.normal(0, 0.2, (rows, dim)).astype("f4") for key in keys}
    ranks = {"blocks.0.attention.q": 4} if dim == 64 else {}
    write_peft(folder, ranks=ranks, extra=matrices)
    if token:
        shutil.copy(TINY / "tokenizer.model", folder)
        (folder / "added_tokens.json").write_text(json.dumps({token: 512}))
    return matrices


@pytest.mark.slow
def test_a_quantised_base_on_a_mesh_takes_an_added_token_and_a_draft(tmp_path):
    base = write_folder(tmp_path / "base", *random_llama(vocab=512, layers=1))
    matrices = write_grown(tmp_path / "grown", dim=45)
    weights = dequantized(quantize_checkpoint(open_checkpoint(base), "int8"))
    weights |= {"embed.weight": matrices[EMBED], "unembed.weight": matrices[OUTPUT]}

    llm = load(base, adapter=tmp_path / "grown", draft=base, quantize="int8", mesh="tensor=2")
    done = llm.generate([*TOKENS, 512], temperature=0, max_gen_len=3, ignore_eos=True)

    logits = float64_logits(llm.config, weights, [*TOKENS, 512, *done.tokens])
    assert done.tokens == logits[len(TOKENS) : -1].argmax(-1).tolist()


def test_a_converted_folder_holds_the_new_rows_and_the_tokenizer(tmp_path):
    matrices = write_grown(tmp_path / "grown")
    folder = convert(TINY, tmp_path / "out", adapter=tmp_path / "grown", dtype="float32")
    tensors = open_checkpoint(folder).tensors
    np.testing.assert_array_equal(whole(tensors["embed.weight"]), matrices[EMBED])
    np.testing.assert_array_equal(whole(tensors["unembed.weight"]), matrices[OUTPUT])
    assert jaxllama.load_tokenizer(folder).encode("<new>") == [1, 512]


def test_training_goes_on_from_it_and_saves_the_tokenizer(tmp_path):
    write_grown(tmp_path / "grown")
    llm = load(adapter=tmp_path / "grown")
    llm.finetune(examples(4), steps=1, output=tmp_path / "run", progress=False)
    reader = prepare(TINY, mesh="tensor=1", adapter=tmp_path / "run").input_processor
    assert reader.encode("<new>") == [1, 512]


def test_set_adapter_refuses_another_vocabulary_with_the_fix(llm, tmp_path):
    write_grown(tmp_path / "grown")
    write_grown(tmp_path / "twin")
    write_grown(tmp_path / "other", token="<other>")
    write_peft(tmp_path / "plain", ranks={"blocks.0.mlp.up": 4})
    with pytest.raises(jaxllama.Error, match=r"Load the model again with adapter=.*grown"):
        llm.set_adapter(tmp_path / "grown")

    grown = load(adapter=tmp_path / "grown")
    grown.set_adapter(tmp_path / "twin")
    before = grown.model.lora_weights()
    for path in (tmp_path / "other", tmp_path / "plain", None):
        with pytest.raises(jaxllama.Error, match=r"same tokens\. Load it again with"):
            grown.set_adapter(path)
    assert grown.model.lora_weights() == before


def test_a_token_in_a_padded_embeddings_spare_row_is_the_adapters_too(tmp_path):
    write_peft(tmp_path, TIED, {"embed": 4})
    shutil.copy(TIED / "tokenizer.json", tmp_path)
    llm = load(TIED)
    llm.set_adapter(tmp_path)

    (tmp_path / "added_tokens.json").write_text('{"<new>": 500}')
    with pytest.raises(jaxllama.Error, match="changes the vocabulary"):
        llm.set_adapter(tmp_path)
    reader = prepare(TIED, mesh="tensor=1", adapter=tmp_path).input_processor
    assert (reader.encode("<new>"), reader.n_tokens) == ([500], 501)


def test_new_rows_without_a_tokenizer_are_refused_unless_one_is_given(tmp_path):
    write_grown(tmp_path / "bare", token=None)
    write_grown(tmp_path / "grown")
    settings = {"mesh": "tensor=1", "adapter": tmp_path / "bare"}
    assert prepare(TINY, **settings, tokenizer=tmp_path / "grown").input_processor.n_tokens == 513
    assert prepare(TINY, **settings, tokenizer=TINY).input_processor.n_tokens == 512
    with pytest.raises(jaxllama.Error, match="513 rows for the base's 512, but no tokenizer"):
        prepare(TINY, **settings)


def test_new_rows_that_were_not_saved_are_refused(tmp_path):
    write_grown(tmp_path, keys=[EMBED])
    with pytest.raises(jaxllama.Error, match=r"513 where the model has 512, but lacks .*lm_head"):
        prepare(TINY, mesh="tensor=1", adapter=tmp_path)


def test_an_adapter_with_another_familys_tokenizer_is_refused(tmp_path):
    write_grown(tmp_path, rows=500, token=None)
    shutil.copy(TIED / "tokenizer.json", tmp_path)
    with pytest.raises(jaxllama.Error, match="another model's tokenizer"):
        prepare(TINY, mesh="tensor=1", adapter=tmp_path)


def test_a_token_that_the_adapter_renames_has_its_new_spelling(tmp_path):
    write_grown(tmp_path, rows=512)
    (tmp_path / "added_tokens.json").write_text('{"<|mine|>": 511}')
    settings = {"mesh": "tensor=1", "adapter": tmp_path}
    assert prepare(TINY, **settings).input_processor.encode("<|mine|>") == [1, 511]
