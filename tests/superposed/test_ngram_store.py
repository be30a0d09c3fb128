"""The n-gram store: its counts, and its file."""

import json
import os
import signal
import subprocess
import sys
import tracemalloc
from unittest import mock

import numpy as np
import plain_superposed as plain
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, TINY, run_command

from jaxllama import Error, NGrams
from jaxllama.superposed.ngrams import index as indexing
from jaxllama.superposed.ngrams import store as storage
from jaxllama.superposed.ngrams.store import fingerprint, index_for
from jaxllama.tokenizer import export_for_transformers, load_tokenizer

FIXTURE = ROOT / "tests" / "data" / "ngrams-v1"
DOCUMENTS = (FIXTURE / "corpus.txt").read_text(encoding="utf-8").splitlines()


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(TINY)


@pytest.fixture
def saved(tokenizer, tmp_path):
    NGrams.build(DOCUMENTS, tokenizer).save(tmp_path / "a.ngrams")
    return tmp_path / "a.ngrams"


def assert_counts(ngrams, documents):
    expected = plain.count_ngrams(documents, ngrams.max_order)
    # Joined, the documents also give the n-grams that cross from one to the next.
    joined = [token for document in documents * 2 for token in document]
    for ngram in plain.count_ngrams([joined, joined[::-1]], ngrams.max_order):
        assert ngrams.count(ngram) == expected[ngram], ngram


@st.composite
def corpora(draw):
    """Few distinct ids, so that long n-grams repeat. Some differ only above their 16th bit."""
    vocab_size = draw(st.sampled_from([3, 65_535, 65_536, 128_256, 300_000]))
    ids = [i for i in (0, 1, 65_534, 65_535, 65_536, 65_537, 262_145) if i < vocab_size]
    alphabet = draw(st.lists(st.sampled_from([*ids, vocab_size - 1]), min_size=1, max_size=4))
    document = st.lists(st.sampled_from(alphabet), max_size=40)
    return vocab_size, alphabet, draw(st.lists(document, max_size=6).filter(any))


@given(corpora(), st.integers(2, 6), st.sampled_from([1, 7, 2**15]))
def test_counts_and_probabilities_equal_a_counters(corpus, max_order, piece):
    vocab_size, alphabet, documents = corpus
    with mock.patch.object(indexing, "_CHUNK", piece):
        index = indexing.build_index(documents, vocab_size, max_order)
    assert_counts(index, documents)

    table, asked = plain.followers(documents, max_order), [*alphabet, vocab_size, vocab_size + 9]
    contexts = [d[:end] for d in documents[:2] for end in (1, 7, 40)] + [asked, asked[::-1]]
    expected = [plain.ngram_probabilities(table, c, plain.WEIGHTS) for c in contexts]
    got = index.probabilities(contexts, plain.WEIGHTS, asked)
    np.testing.assert_allclose(got, [[g.get(t, 0) for t in asked] for g in expected], rtol=1e-12)
    (whole,) = index.probabilities(contexts[1:2], plain.WEIGHTS)
    assert {t: whole[t] for t in np.flatnonzero(whole)} == pytest.approx(expected[1])


def test_a_vocabulary_above_65535_survives_the_file(tmp_path):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(66_000)}, unk_token="w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    documents = np.random.default_rng(0).choice([7, 65_543, 65_999], (20, 30)).tolist()
    texts = (" ".join(f"w{token}" for token in document) for document in documents)
    NGrams.build(texts, load_tokenizer(tmp_path)).save(tmp_path / "a.ngrams")
    assert_counts(NGrams.load(tmp_path / "a.ngrams"), documents)


@pytest.mark.parametrize("version", [1, 2])
def test_each_stored_version_loads_and_the_last_is_still_written(version, tokenizer, saved):
    ngrams = NGrams.load(FIXTURE.with_name(f"ngrams-v{version}") / "corpus.ngrams")
    documents = [tokenizer.encode(text, bos=False) for text in DOCUMENTS]
    assert_counts(ngrams, documents)
    assert (ngrams.n_documents, ngrams.n_tokens) == (len(documents), sum(map(len, documents)))
    assert index_for(ngrams, tokenizer).max_order == 6
    assert saved.read_bytes() == (FIXTURE.with_name("ngrams-v2") / "corpus.ngrams").read_bytes()


def test_a_flipped_bit_anywhere_is_refused(tmp_path):
    ids, path = np.random.default_rng(0).integers(0, 3, (4, 1000)), tmp_path / "a.ngrams"
    NGrams(indexing.build_index(ids, 3, 6), "0" * 64).save(path)
    data = path.read_bytes()
    for at in (*range(512), *range(512, len(data), 97)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(Error, match=r"a\.ngrams"):
            NGrams.load(path)


def test_opening_and_searching_copy_nothing_large(tmp_path):
    ids = np.random.default_rng(0).integers(0, 3, (100, 5000))
    NGrams(indexing.build_index(ids, 3, 6), "").save(tmp_path / "a.ngrams")
    tracemalloc.start()
    ngrams = NGrams.load(tmp_path / "a.ngrams")
    assert ngrams._index.probabilities([[0, 1, 2, 1, 0]], plain.WEIGHTS, [0, 1]).all()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "a.ngrams").stat().st_size / 20


def test_the_fingerprint_follows_the_ids_and_not_the_format(tokenizer, tmp_path):
    export_for_transformers(tokenizer, tmp_path)
    path = tmp_path / "tokenizer.json"
    assert fingerprint(load_tokenizer(path)) == fingerprint(tokenizer)

    file = json.loads(path.read_text(encoding="utf-8"))
    vocab = file["model"]["vocab"]
    vocab["a"], vocab["e"] = vocab["e"], vocab["a"]
    path.write_text(json.dumps(file))
    with pytest.raises(Error, match="another tokenizer"):
        index_for(NGrams.build(DOCUMENTS, tokenizer), load_tokenizer(path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\n", "damaged"),
        (lambda data: data[:-200] + bytes(200), "damaged"),
        (lambda data: data.replace(b'"max_order": 6', b'"max_order": 7'), "damaged"),
        (lambda data: data.replace(b'"rows"', b'"rown"'), "damaged"),
        (lambda data: data.replace(b"{", b"[", 1), "damaged"),
        (lambda data: data.replace(b'version": 2', b'version": 3'), "format_version 3.*Upgrade"),
        (lambda data: b"\x80\x04\x95 a pickle", "not an n-gram store"),
    ],
)
def test_a_bad_file_is_refused(saved, change, message):
    saved.write_bytes(change(saved.read_bytes()))
    with pytest.raises(Error, match=message):
        NGrams.load(saved)


def test_save_replaces_a_store_and_nothing_else(tokenizer, saved, tmp_path):
    old, new = NGrams.load(saved), NGrams.build(["a"], tokenizer)
    new.save(saved)
    assert NGrams.load(saved).n_documents == 1
    assert_counts(old, [tokenizer.encode(text, bos=False) for text in DOCUMENTS])

    (tmp_path / "notes.txt").write_text("mine")
    for name, message in [("notes.txt", "not an n-gram"), (".", "not a file"), ("a/b", "folder")]:
        with pytest.raises(Error, match=message):
            new.save(tmp_path / name)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_full_disk_keeps_the_old_store(tokenizer, saved, monkeypatch):
    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(Error, match="No space left"):
        NGrams.build(["a"], tokenizer).save(saved)
    assert list(saved.parent.iterdir()) == [saved]
    assert saved.read_bytes() == before


def test_what_a_killed_build_leaves_does_not_load_and_goes_with_the_next(tmp_path, capsys):
    # The system kills the process as the file passes this size, with no chance to clean up.
    script = f"""
import resource, signal, sys
from jaxllama.cli import main
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({(FIXTURE / "corpus.ngrams").stat().st_size - 1},) * 2)
main()
"""
    flags = [f"--model={TINY}", f"--input={FIXTURE / 'corpus.txt'}", f"--output={tmp_path}/a"]
    command = [sys.executable, "-c", script, "ngrams", *flags]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGXFSZ
    (left,) = tmp_path.glob("*.unfinished")
    assert not (tmp_path / "a").exists()
    assert left.stat().st_size > storage._HEADER_BYTES
    with pytest.raises(Error, match="not an n-gram store"):
        NGrams.load(left)

    assert run_command(capsys, "ngrams", *flags)[0] == 0
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_only_what_a_build_of_the_same_store_left_is_removed(tokenizer, tmp_path):
    others = {"b.jaxllama.unfinished", "a.unfinished", "a.partial"}
    for name in (*others, "a.jaxllama.unfinished"):
        (tmp_path / name).write_bytes(b"part" * 10_000)
    NGrams.build(["a"], tokenizer).save(tmp_path / "a")
    assert {path.name for path in tmp_path.iterdir()} == {"a", *others}
    assert NGrams.load(tmp_path / "a").n_documents == 1


def test_a_live_build_keeps_its_file_until_it_is_renamed(tokenizer, tmp_path, monkeypatch):
    def another_build(_):
        with pytest.raises(Error, match="Another build is writing"):
            NGrams.build(["a", "b"], tokenizer).save(tmp_path / "a")

    # The disk is flushed after the last write, and just before the rename.
    monkeypatch.setattr(os, "fsync", flush := mock.Mock(side_effect=another_build))
    NGrams.build(["a"], tokenizer).save(tmp_path / "a")
    assert flush.called
    assert NGrams.load(tmp_path / "a").n_documents == 1


def test_without_locks_a_build_works(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(37, "No locks available")))
    NGrams.build(["a"], tokenizer).save(tmp_path / "a")
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"documents": []}, "corpus is empty"),
        ({"documents": ["", ""]}, "corpus is empty"),
        ({"documents": "one string"}, "list or an iterator"),
        ({"documents": ["a", {"text": "b"}]}, "Document 1: .* string"),
        ({"max_order": 1}, "max_order .* 2 to 6"),
        ({"max_order": 7}, "max_order .* 2 to 6"),
        ({"tokenizer": None}, "llm.tokenizer"),
    ],
)
def test_bad_arguments_to_build(tokenizer, arguments, message):
    with pytest.raises(Error, match=message):
        NGrams.build(**{"documents": DOCUMENTS, "tokenizer": tokenizer} | arguments)


@pytest.mark.parametrize("tokens", [[], [1] * 7, "the cat", [1.5]])
def test_bad_arguments_to_count(saved, tokens):
    with pytest.raises(Error, match="ids"):
        NGrams.load(saved).count(tokens)
