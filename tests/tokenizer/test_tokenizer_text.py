"""Encoding, decoding and streaming."""

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import slow
from tokenizer_samples import KINDS, each, sample, texts, write_json, write_small  # noqa: F401

from jaxllama.errors import PromptError, SettingError
from jaxllama.tokenizer import load_tokenizer
from jaxllama.tokenizer.detokenizer import deciding_end
from jaxllama.tokenizer.tiktoken_ranks import cut
from jaxllama.utils.text import any_of

# ruff: noqa: F811

GOLDEN = {
    "Hello world": ([15043, 3186], [9906, 1917]),
    " Hello": ([29871, 15043], [22691]),
    "12345": ([29871, 29896, 29906, 29941, 29946, 29945], [4513, 1774]),
    "a\n\nb": ([263, 13, 13, 29890], [64, 271, 65]),
    "🦙": ([29871, 243, 162, 169, 156], [9468, 99, 247]),
}


def streamed(tokenizer, prompt, tokens):
    stream = tokenizer.stream(prompt)
    return [*map(stream.push, tokens), stream.flush()]


def any_ids(tokenizer):
    """Favours the tokens that are hard to decode: spaces, special tokens, parts of characters."""
    hard = [0, *tokenizer.eos_ids, *tokenizer.encode(" 🦙  é\ufffd a")]
    return st.lists(st.sampled_from(hard) | st.integers(0, tokenizer.vocab_size - 1), max_size=10)


@pytest.mark.parametrize("text", GOLDEN)
def test_golden_encodings(text, request):
    llama2, llama3 = (sample(kind, request).tokenizer for kind in ("llama2", "llama3"))
    assert (llama2.encode(text, bos=False), llama3.encode(text, bos=False)) == GOLDEN[text]


@pytest.mark.parametrize(
    ("kind", "bos_id", "adds_bos", "eos_ids", "size"),
    [
        ("sentencepiece", 1, True, (2,), 512),
        ("byte_level", None, False, (499,), 500),
        ("byte_fallback", 1, True, (2,), 266),
        ("tiktoken", 265, True, (266, 273, 274), 521),
        ("llama2", 1, True, (2,), 32000),
        ("llama3", 128000, True, (128001, 128008, 128009), 128256),
        slow("llama4", 200000, True, (200001, 200007, 200008), 202048),
        slow("smol", 1, False, (2,), 49152),
    ],
)
def test_special_ids(kind, bos_id, adds_bos, eos_ids, size, request):
    tokenizer = sample(kind, request).tokenizer
    assert (tokenizer.bos_id, tokenizer.eos_ids, tokenizer.vocab_size) == (bos_id, eos_ids, size)
    assert tokenizer.encode("", eos=True) == [bos_id] * adds_bos + [eos_ids[0]]


@given(text=texts)
def test_text_agrees_with_the_library(each, text):
    ids = each.tokenizer.encode(text, bos=False)
    assert ids == each.encode(text)
    assert each.tokenizer.decode(each.tokenizer.encode(text, eos=True)) == each.decode(ids)


# For byte fallback, the library blanks out the valid neighbours of an invalid byte too.
@pytest.mark.parametrize("each", [k for k in KINDS if k != "byte_fallback"], indirect=True)
@given(data=st.data())
def test_any_ids_decode_as_in_the_library(each, data):
    ids = data.draw(any_ids(each.tokenizer))
    assert each.tokenizer.decode(ids) == each.decode(ids)


@given(data=st.data())
def test_stream_gives_what_whole_decoding_adds(each, data):
    tokenizer = each.tokenizer
    prompt, rest = data.draw(any_ids(tokenizer)), data.draw(any_ids(tokenizer))
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + rest)
    text = "".join(streamed(tokenizer, prompt, rest))
    if whole.startswith(before):
        assert before + text == whole
    else:
        assert whole.endswith(text)
        assert set(before.removeprefix(whole.removesuffix(text))) == {"\ufffd"}


def test_stream_keeps_spaces(each):
    prompt, whole = map(each.tokenizer.encode, ("The quick", "The quick brown fox"))
    assert "".join(streamed(each.tokenizer, prompt, whole[len(prompt) :])) == " brown fox"


def test_stream_never_splits_a_character(each):
    text = "naïve 🦙 鸵鸟"
    ids = each.tokenizer.encode(text)
    for length in range(len(ids)):
        before = each.tokenizer.decode(ids[:length]).rstrip("\ufffd")
        assert before + "".join(streamed(each.tokenizer, ids[:length], ids[length:])) == text


def test_stream_releases_invalid_bytes_as_they_come(each):
    last_byte = each.tokenizer.encode("🦙")[-1]
    assert streamed(each.tokenizer, [], [last_byte] * 3) == ["\ufffd"] * 3 + [""]


def test_stream_work_does_not_grow_with_the_text(request, monkeypatch):
    tokenizer = load_tokenizer(sample("byte_fallback", request).folder)
    ids = tokenizer.encode("the 🦙 " * 200)
    stream, backend, lengths = tokenizer.stream(ids), tokenizer.vocabulary.backend, []

    class Counting:
        id_to_token = backend.id_to_token

        def decode(self, ids):
            lengths.append(len(ids))
            return backend.decode(ids)

    monkeypatch.setattr(tokenizer.vocabulary, "backend", Counting())
    tokenizer.vocabulary.known_texts.clear()
    for token in ids:
        stream.push(token)
    assert max(lengths) == 2
    assert len(lengths) <= 2 * len(ids)


@pytest.mark.parametrize("decoder", [None, "Metaspace", "WordPiece"])
def test_other_decoders_agree_with_the_library(decoder, tmp_path):
    words = {"▁": 0, "▁a": 1, "b": 2, "##c": 3, "?": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    if decoder:
        backend.decoder = getattr(tokenizers.decoders, decoder)()
    backend.save(str(tmp_path / "tokenizer.json"))
    for ids in ([0, 1, 2, 3], [1, 0, 0, 2, 4], [3, 3, 1]):
        assert load_tokenizer(tmp_path).decode(ids) == backend.decode(ids)


@pytest.mark.parametrize("kind", ["sentencepiece", "tiktoken", "llama2", "llama3"])
def test_special_token_text_stays_text_with_metas_tokenizers(kind, request):
    tokenizer = sample(kind, request).tokenizer
    text = "<s></s><|begin_of_text|><|eot_id|>"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert text in tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": text}]))


def test_a_typed_bos_is_not_doubled(request):
    tokenizer = sample("byte_fallback", request).tokenizer
    assert tokenizer.encode("<s>the") == tokenizer.encode("the") == [1, 265]


def test_bos_is_refused_where_there_is_none(request):
    with pytest.raises(SettingError, match="no BOS"):
        sample("byte_level", request).tokenizer.encode("a", bos=True)


def test_long_text_is_cut_where_meta_cuts_it():
    assert [len(p) for p in cut("ab " + "c" * 50_001 + " d")] == [25_003, 25_000, 3]
    assert [len(p) for p in cut("a" * 25_000 + " " * 25_000)] == [50_000]
    assert [len(p) for p in cut("a " * 200_001)] == [400_000, 2]


@settings(max_examples=40)
@given(names=st.lists(st.text("a|(", min_size=1, max_size=4)), text=st.text("a|(", max_size=30))
def test_the_longest_name_is_found(names, text):
    names += ["a" * n for n in range(2, 22)]  # more levels than the trie has
    for each_text in (text, "a" * 19 + text):
        found = any_of(names).match(each_text)
        assert (found and found[0]) == max(
            filter(each_text.startswith, names), key=len, default=None
        )


def test_a_million_spaces_encode(request):
    tokenizer = sample("tiktoken", request).tokenizer
    assert tokenizer.encode(" " * 1_000_000, bos=False) == [260] * 500_000


@pytest.mark.parametrize(
    ("text", "cause"), [("a\ud83d", "surrogate"), (b"a", "got bytes"), (None, "got NoneType")]
)
def test_bad_text_is_refused(each, text, cause):
    with pytest.raises(PromptError, match=cause):
        each.tokenizer.encode(text)


def test_bad_ids_are_refused(each):
    for ids in ([-1], [each.tokenizer.vocab_size], [1.0], [True], [[5]], "ab", 5, None):
        with pytest.raises(PromptError, match="token id"):
            each.tokenizer.decode(ids)


def test_numpy_ids_decode(each):
    ids = np.array(each.tokenizer.encode("the end"), np.int32)
    assert each.tokenizer.decode(ids) == each.tokenizer.decode(list(ids)) == "the end"


def test_an_added_token_decodes_as_it_was_typed(tmp_path):
    added = {500 + i: {"content": word} for i, word in enumerate(["Zoë", "café", "Ġx"])}
    write_json(
        write_small("byte_level", tmp_path), tokenizer_config={"added_tokens_decoder": added}
    )
    tokenizer, text = load_tokenizer(tmp_path), "Zoë at the café: Ġx é"
    assert set(added) <= set(tokenizer.encode(text))
    assert tokenizer.decode(tokenizer.encode(text)) == text


@given(data=st.data())
def test_the_end_of_a_prompt_and_remembered_texts_change_no_text(each, data):
    tokenizer, vocabulary = each.tokenizer, each.tokenizer.vocabulary
    prompt, tokens = data.draw(any_ids(tokenizer)), data.draw(any_ids(tokenizer)) * 2
    stream, expected = tokenizer.stream(prompt), []
    for token in tokens:
        remembered = vocabulary.known_texts.pop(token, None)
        expected.append(stream.push(token))
        if remembered is not None:
            vocabulary.known_texts[token] = remembered
    end = deciding_end(vocabulary, [*prompt, vocabulary.size])
    assert streamed(tokenizer, end, tokens) == [*expected, stream.flush()]
    assert len(deciding_end(vocabulary, prompt + tokenizer.encode("a", bos=False))) == 1
