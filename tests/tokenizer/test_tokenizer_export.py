"""The export, and agreement with transformers."""

import io

import pytest
import sentencepiece
from hypothesis import given
from tokenizer_samples import (  # noqa: F401
    CONVERSATION,
    HI,
    each,
    smol_folder,
    texts,
    write_json,
    write_small,
)

from jaxllama.errors import TokenizerError
from jaxllama.tokenizer import export_for_transformers, load_tokenizer

# ruff: noqa: F811

TEXTS = ["", "Hello world", " the", "a" + " " * 37 + "b\n\n\tnaïve 🦙 12345 it's "]


@pytest.fixture(scope="module")
def exported(each, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export_for_transformers(each.tokenizer, folder)
    write_json(
        folder,
        config={"model_type": "olmo" if each.tokenizer.bos_id is None else "llama"},
        generation_config={"eos_token_id": each.tokenizer.eos_ids},
    )
    return folder, load_tokenizer(folder)


def conversation_for(tokenizer):
    """Meta's code for Llama 4 keeps a message's first line end apart from those of its header,
    which no tokenizer.json can."""
    if tokenizer.settings.chat_format != "llama4":
        return CONVERSATION
    return [turn | {"content": turn["content"].lstrip("\n")} for turn in CONVERSATION]


def assert_transformers_agrees(tokenizer, folder, samples=TEXTS):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    for text in samples:
        assert theirs.encode(text) == tokenizer.encode(text)
    assert len(theirs) == tokenizer.vocab_size
    if tokenizer.settings.chat_format or tokenizer.settings.chat_template:
        turns = conversation_for(tokenizer)
        for messages in (HI, turns, turns[1:]):
            ids = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert ids == tokenizer.encode_chat(messages)


def train(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat"] * 9),
        model_writer=model,
        vocab_size=30,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return load_tokenizer(folder)


@given(text=texts)
def test_the_export_gives_the_same_ids(each, exported, text):
    _, again = exported
    ids = each.tokenizer.encode(text, eos=True)
    assert again.encode(text, eos=True) == ids
    assert again.decode(ids) == each.tokenizer.decode(ids)


def test_the_export_has_the_same_special_tokens(each, exported):
    _, again = exported
    for name in ("bos_id", "eos_ids", "vocab_size"):
        assert getattr(again, name) == getattr(each.tokenizer, name)
    if each.tokenizer.settings.chat_format:
        turns = conversation_for(each.tokenizer)
        assert again.encode_chat(turns) == each.tokenizer.encode_chat(turns)


def test_user_defined_symbols_are_exported(tmp_path):
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    tokenizer = train(tmp_path, model_type="bpe", user_defined_symbols=["<m>", "▁<p>"], **plain)
    export_for_transformers(tokenizer, tmp_path / "out")
    for text in ("the<m>cat <p> sat", "<p>the", "<m><m>"):
        assert load_tokenizer(tmp_path / "out").encode(text) == tokenizer.encode(text)


def test_a_model_that_would_give_other_ids_is_refused(tmp_path):
    with pytest.raises(TokenizerError, match="model_type"):
        export_for_transformers(train(tmp_path, model_type="unigram"), tmp_path / "out")


@pytest.mark.slow
def test_transformers_loads_the_export(each, exported):
    assert_transformers_agrees(each.tokenizer, exported[0])


@pytest.mark.slow
def test_smollm2_agrees_with_transformers():
    assert_transformers_agrees(load_tokenizer(smol_folder()), smol_folder())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_sentencepiece_with_a_config_agrees_with_transformers(options, tmp_path):
    added = {512: {"content": "<end>", "special": True, "rstrip": True}, 513: {"content": "<b>"}}
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "added_tokens_decoder": added,
        "chat_template": "{% for m in messages %}<s>{{ m.role }}{{ m.content }}<end>{% endfor %}",
    }
    write_json(write_small("sentencepiece", tmp_path), tokenizer_config=config | options)
    tokenizer = load_tokenizer(tmp_path)
    samples = ["the end", "the<end> in<b>the</s>the"]
    assert_transformers_agrees(tokenizer, tmp_path, samples)
    export_for_transformers(tokenizer, tmp_path / "out")
    assert_transformers_agrees(tokenizer, tmp_path / "out", samples + TEXTS)
