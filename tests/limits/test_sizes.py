"""The limits on sizes that Python calls take, and what lies just within them."""

import gzip
from unittest import mock

import jax
import pytest
from support import TINY, load

import jaxllama
from jaxllama import Error
from jaxllama.checkpoint import read_config
from jaxllama.frontend import stepping
from jaxllama.superposed.ngrams import corpus
from jaxllama.superposed.options import SuperposedOptions

EXAMPLES = [{"text": "The cat sat."}]


@pytest.fixture(scope="module")
def llm():
    return load()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 10**7 + 1}, "steps is over its limit of 10,000,000"),
        ({"batch_size": 2**16 + 1}, "batch_size is over its limit of 65,536"),
        ({"rank": 10**9}, f"at most {read_config(TINY).dim}"),
        ({"warmup_steps": 10**9}, "more than the 1 steps"),
        ({"max_length": 10**9}, "more than max_seq_len=256"),
    ],
)
def test_the_sizes_of_finetune(llm, options, message):
    with pytest.raises(Error, match=message):
        llm.finetune(EXAMPLES, **options)


def test_the_size_of_a_new_cache(llm, monkeypatch):
    with pytest.raises(Error, match="batch_size is over its limit of 65,536"):
        llm.new_cache(10**9)
    allocate = mock.Mock(side_effect=jax.errors.JaxRuntimeError("Out of memory allocating 9 bytes"))
    monkeypatch.setattr(stepping, "kv_cache_allocator", lambda *_: allocate)
    with pytest.raises(Error, match="batch_size=65536 rows of 256 tokens does not fit"):
        llm.new_cache(2**16)


def test_the_pairs_of_a_superposed_step():
    def candidates(n_drafts, vocab_size):
        given = {"n_drafts": n_drafts, "n_token_sample": 10**9}
        return SuperposedOptions.of(given).n_candidates(vocab_size)

    assert (candidates(1024, 32_000), candidates(256, 128_256)) == (32_000, 128_256)
    with pytest.raises(Error, match="limit of 33,554,432"):
        candidates(1024, 128_256)


def test_the_number_of_processes(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock(side_effect=AssertionError))
    with pytest.raises(Error, match="num_processes is over its limit of 65,536"):
        jaxllama.join_processes("127.0.0.1:1", 10**9, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_limit_of_a_corpus_is_on_each_line_and_not_on_the_file(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(corpus, "MAX_LINE_BYTES", 600_000)
    longest = "上" * 199_999
    text = f"{longest}\n" * 3 + longest * 2
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.encode(encoding), 1))
    documents = corpus.read_documents(tmp_path / "a.txt.gz")
    assert [next(documents) for _ in range(3)] == [longest] * 3
    with pytest.raises(Error, match=r"a.txt.gz, line 4 is over the limit of 600,000 bytes"):
        next(documents)
