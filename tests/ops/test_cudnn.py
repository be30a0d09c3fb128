"""What is asked of cuDNN, with XLA's attention in its place, and the check that guards it."""

import jax
import jax.numpy as jnp
import pytest

from jaxllama.ops import cudnn


def check():
    return cudnn.agrees_with_twin.__wrapped__(
        jax.devices("cpu")[0], jnp.dtype("bfloat16"), 4, 2, 64
    )


def stand_in(q, k, v, **options):
    wide = (x.astype(jnp.float32) for x in (q, k, v))
    return jax.nn.dot_product_attention(*wide, **options).astype(q.dtype)


def test_each_form_is_right(monkeypatch):
    monkeypatch.setattr(cudnn, "_attention", stand_in)
    assert check()


def test_a_failure_falls_back_with_a_warning():
    with pytest.warns(UserWarning, match="cuDNN attention failed"):
        assert not check()


@pytest.mark.parametrize("ignored", ["mask", "key_value_seq_lengths", "is_causal"])
def test_a_wrong_result_falls_back_with_a_warning(monkeypatch, ignored):
    def faulty(*arrays, **options):
        return stand_in(*arrays, **{k: v for k, v in options.items() if k != ignored})

    monkeypatch.setattr(cudnn, "_attention", faulty)
    with pytest.warns(UserWarning, match="differs from plain attention"):
        assert not check()
