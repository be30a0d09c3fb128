"""A run's state with no model behind it, for the tests of its folder."""

import jax.numpy as jnp
import numpy as np

from jaxllama.distributed.sharding import Parameter, plain_split
from jaxllama.training.run_checkpoint import State

SIZE = 4096
SHAPES = {"w": (SIZE,)}
_PARAMETER = Parameter(("embed",), (SIZE,), (plain_split("embed", SIZE, 1),), ("w",))


class _Trainer:
    paths = ("w",)

    def __init__(self, step):
        self.step = step

    def get(self, kind, path):
        return jnp.asarray(np.full(SIZE, self.step, np.float32))


def save(run, step):
    run.save(State(_Trainer(step), {"w": _PARAMETER}, SHAPES), [1.0] * step, {})


def saved_step(run):
    saved = run.restore(SHAPES)
    assert (saved.tensors["w"][:, :] == len(saved.losses)).all()
    return len(saved.losses)
