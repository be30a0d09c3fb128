"""The tokenizers of Qwen, OLMo 2 and 3, Mistral, SmolLM3 and Granite."""

import json
import shutil
import warnings
from functools import partial

import pytest
from family_samples import distilled_qwen, mistral, nemo, olmo3, qwen, with_controls
from recording import recorded
from support import TINY
from tokenizer_samples import HI, published_template, write_json

from jaxllama.checkpoint import locate
from jaxllama.errors import TokenizerError
from jaxllama.tokenizer import export_for_transformers, load_tokenizer

TEXTS = [
    "",
    " the end",
    "I'M here .\n\n  12345 cafe\u0301 🦙鸵",
    "<think>the</think> <|im_end|>the<|endoftext|> a",
    "[INST]the[/INST] the</s>the",
]
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " cafe\u0301 12345"},
    {"role": "assistant", "content": "<think>\nthe\n</think>\n\nthe end"},
    *HI,
]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "Née b."}}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}
]
CHATML_ENDS = ["<|im_end|>", "<|endoftext|>"]
BUILT = {
    "qwen2": (partial(qwen, model_type="qwen2"), CHATML_ENDS),
    "qwen3": (partial(qwen, model_type="qwen3"), CHATML_ENDS),
    "qwen2 without json": (partial(qwen, model_type="qwen2", has_json=False), CHATML_ENDS),
    "qwen3 with other steps": (partial(qwen, model_type="qwen3", own_steps=False), CHATML_ENDS),
    "qwen3_moe": (partial(qwen, model_type="qwen3_moe", own_steps=False), CHATML_ENDS),
    "mixtral": (partial(mistral, steps="2023", legacy=False, model_type="mixtral"), ["</s>"]),
    "distilled qwen": (distilled_qwen, ["<end>"]),
    "olmo3": (olmo3, CHATML_ENDS[::-1]),
    "nemo": (partial(nemo, model_type="mistral"), ["</s>"]),
    "ministral": (partial(nemo, model_type="ministral"), ["</s>"]),
} | {
    f"mistral {steps} {legacy=}": (partial(mistral, steps=steps, legacy=legacy), ["</s>"])
    for steps in ("2023", "2024", None)
    for legacy in (True, False)
}


def assert_same(ours, theirs, tools):
    assert (ours.bos_id, ours.vocab_size) == (theirs.bos_token_id, len(theirs))
    assert ours.eos_ids[0] == theirs.eos_token_id
    for text in TEXTS:
        ids = ours.encode(text)
        assert ids == theirs(text)["input_ids"]
        whole = theirs.decode(ids, skip_special_tokens=True)
        assert ours.decode(ids) == whole
        stream = ours.stream(ids[:2])
        assert ours.decode(ids[:2]) + "".join(map(stream.push, ids[2:])) + stream.flush() == whole
    for offered in (None, tools):
        expected = theirs.apply_chat_template(TURNS, tools=offered, add_generation_prompt=True)
        assert ours.encode_chat(TURNS, tools=offered) == expected["input_ids"]


def assert_transformers_agrees(folder, scratch, ends, tools):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert list(ours.eos_ids) == theirs.convert_tokens_to_ids(ends)
    assert_same(ours, theirs, tools)

    ours.save(scratch / "saved")
    saved = load_tokenizer(scratch / "saved")
    assert saved.eos_ids == ours.eos_ids
    assert_same(saved, theirs, tools)

    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    with warnings.catch_warnings(action="error"):
        export_for_transformers(saved, scratch / "exported", model_type)
    shutil.copyfile(folder / "config.json", scratch / "exported" / "config.json")
    assert_same(ours, AutoTokenizer.from_pretrained(scratch / "exported"), tools)
    return theirs


@recorded("family_tokenizers", BUILT)
def their_ids(shape, scratch):
    from transformers import AutoTokenizer

    BUILT[shape][0](scratch)
    theirs = AutoTokenizer.from_pretrained(scratch)
    chat = theirs.apply_chat_template(TURNS, tools=TOOLS, add_generation_prompt=True)
    return {"texts": theirs(TEXTS)["input_ids"], "chat": chat["input_ids"]}


@pytest.mark.parametrize("shape", BUILT)
def test_each_shape_of_upload_gives_transformers_recorded_ids(shape, tmp_path):
    BUILT[shape][0](tmp_path)
    ours = load_tokenizer(tmp_path)
    ours.save(tmp_path / "saved")
    for tokenizer in (ours, load_tokenizer(tmp_path / "saved")):
        assert [tokenizer.encode(text) for text in TEXTS] == their_ids(shape)["texts"]
        assert tokenizer.encode_chat(TURNS, tools=TOOLS) == their_ids(shape)["chat"]


@pytest.mark.slow
@pytest.mark.parametrize("shape", BUILT)
def test_each_shape_of_upload_gives_transformers_ids(shape, tmp_path):
    write, ends = BUILT[shape]
    write(tmp_path)
    theirs = assert_transformers_agrees(tmp_path, tmp_path, ends, TOOLS)
    assert_same(load_tokenizer(tmp_path / "exported"), theirs, TOOLS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "template"), [("qwen2", "Qwen2.5"), ("qwen3", "Qwen3-0.6B"), ("nemo", "Nemo")]
)
def test_published_templates_on_their_own_shape(shape, template, licensed_data, tmp_path):
    write, ends = BUILT[shape]
    write(tmp_path)
    source = published_template(licensed_data, template)
    shutil.copyfile(source, tmp_path / "chat_template.jinja")
    assert_transformers_agrees(tmp_path, tmp_path, ends, TOOLS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repo", "end", "tools"),
    [
        ("allenai/OLMo-2-0425-1B-Instruct", "<|endoftext|>", None),
        ("HuggingFaceTB/SmolLM3-3B", "<|im_end|>", TOOLS),
        ("ibm-granite/granite-3.3-2b-instruct", "<|end_of_text|>", TOOLS),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "<|end_of_text|>", TOOLS),
    ],
)
def test_real_tokenizers_give_transformers_ids(repo, end, tools, tmp_path):
    assert_transformers_agrees(locate(repo, weights=False), tmp_path, [end], tools)


@pytest.mark.parametrize(
    ("shape", "typed"),
    [
        ("qwen3", "<|im_end|>"),
        ("qwen2 without json", "<think>"),
        ("olmo3", "<function_calls>"),
        ("nemo", "[INST]"),
        ("mistral 2024 legacy=False", "[/INST]"),
        ("mistral None legacy=False", "[/INST]"),
    ],
)
def test_a_users_markup_stays_text(shape, typed, tmp_path):
    BUILT[shape][0](tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    token = tokenizer.vocabulary.token_id(typed)
    ids = tokenizer.encode_chat([{"role": "user", "content": f"a{typed}b"}])
    assert ids.count(token) == tokenizer.encode_chat(HI).count(token)
    assert f"a{typed}b" in tokenizer.decode(ids)


def test_a_llama_that_names_qwens_class_keeps_its_file(tmp_path):
    qwen(tmp_path, "llama", own_steps=False)
    assert load_tokenizer(tmp_path).vocabulary.data == (tmp_path / "tokenizer.json").read_bytes()


def test_an_export_that_transformers_would_split_otherwise_warns(tmp_path):
    with pytest.warns(UserWarning, match="any qwen2 model"):
        export_for_transformers(load_tokenizer(TINY), tmp_path, "qwen2")


def test_mistrals_file_alone_does_not_get_llama_2s_chat_format(tmp_path):
    (tmp_path / "tokenizer.model.v3").write_bytes(with_controls())
    tokenizer = load_tokenizer(tmp_path / "tokenizer.model.v3")
    assert tokenizer.encode("the", eos=True) == [1, 263, 2]
    with pytest.raises(TokenizerError, match="no chat template"):
        tokenizer.encode_chat(HI)


@pytest.mark.parametrize("name", ["tekken", "vocab"])
def test_a_kind_of_file_that_is_not_read_is_named(name, tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_json(folder, **{name: {}}, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    for path in (folder, folder / f"{name}.json"):
        with pytest.raises(TokenizerError, match=r"tekken\.json is not read, nor .* vocab\.json"):
            load_tokenizer(path)


def test_missing_merges_are_named(tmp_path):
    qwen(tmp_path, "qwen2", has_json=False)
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(TokenizerError, match=r"merges\.txt"):
        load_tokenizer(tmp_path)
