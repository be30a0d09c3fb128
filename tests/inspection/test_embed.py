"""`llm.embed`, against the last norm computed in NumPy from the last block's output."""

import numpy as np
import pytest
from support import TINY, assert_close, load, random_ids

import jaxllama
from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.lazy import whole


@pytest.fixture(scope="module")
def llm():
    with load() as model:
        yield model


def test_each_text_is_pooled_alone_whatever_it_shares_with_the_others(llm):
    texts = ["Once upon a time", "Once upon", random_ids(90), "Once upon", ""]
    gain = whole(open_checkpoint(TINY).tensors["norm.weight"]).astype("f8")
    last_blocks = [llm.hidden_states(text)[-1].astype("f8") for text in texts]
    eps = llm.config.norm_eps
    normed = [x / np.sqrt((x * x).mean(1, keepdims=True) + eps) * gain for x in last_blocks]
    means = np.array([x.mean(0) for x in normed])
    vectors = llm.embed(texts)
    assert vectors.dtype == np.float32
    assert_close(vectors, means / np.linalg.norm(means, axis=1, keepdims=True), 1e-5)
    assert_close(llm.embed(texts, "last", False), [x[-1] for x in normed])
    assert_close(llm.embed(texts[0], normalize=False), means[0])
    assert llm.embed([]).shape == (0, llm.config.dim)


def test_bad_arguments_and_bad_values_are_refused(llm):
    for arguments, message in [
        ({"pooling": "cls"}, "'mean' or 'last', got 'cls'"),
        ({"normalize": "no"}, "normalize"),
        ({"texts": [[1], [1] * 257]}, "Prompt 1: The prompt has 257 tokens"),
        ({"hooks": {"norm": lambda x: x / 0}}, "NaN or infinite"),
    ]:
        with pytest.raises(jaxllama.Error, match=message):
            llm.embed(**{"texts": "Once"} | arguments)
