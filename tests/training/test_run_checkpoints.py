"""A checkpoint holds the stored tensors, whichever mesh wrote it, and any mesh reads it."""

import contextlib

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from expert_models import MIXED, NARROW
from support import TINY, slow

from jaxllama.checkpoint import placement, read_config
from jaxllama.distributed import sharding
from jaxllama.distributed.mesh import make_mesh
from jaxllama.training import run_checkpoint
from jaxllama.training.run_checkpoint import State, open_checkpoint

KINDS = ("weights", "means", "variances")


class Placed:
    """In a trainer's place: the tensors, padded and sharded as `load` would."""

    def __init__(self, config, mesh, tensors):
        mesh = make_mesh(mesh)
        parameters = sharding.parameters(config, mesh)
        self.paths, self.arrays = list(parameters), {}
        for path, parameter in parameters.items():
            for i, kind in enumerate(KINDS):
                zeros = np.zeros(parameter.sizes, np.float32)
                stages = [tensors[name][i] if name else zeros for name in parameter.stored]
                self.arrays[kind, path] = placement.place_arrays(parameter, stages, "f4", mesh)
        self.state = State(self, parameters, config.tensor_shapes())

    def get(self, kind, path):
        return self.arrays[kind, path]

    def set(self, kind, path, array):
        self.arrays[kind, path] = array


@pytest.mark.parametrize(
    ("config", "writer", "reader"),
    [
        (MIXED, "stage=2,tensor=3", "data=2,tensor=4"),
        slow(NARROW, "data=2,tensor=3", "stage=2,tensor=4"),
        slow(read_config(TINY), "tensor=7", "stage=2,tensor=3"),
    ],
)
def test_another_mesh_and_orbax_read_it(config, writer, reader, tmp_path, monkeypatch):
    monkeypatch.setattr(run_checkpoint, "_CHUNK_VALUES", 1500)  # so that replicas share the writing
    rng, shapes, folder = np.random.default_rng(0), config.tensor_shapes(), tmp_path / "1"
    tensors = {name: rng.random((3, *shape), np.float32) for name, shape in shapes.items()}
    Placed(config, writer, tensors).state.save(folder, [0.1], {0: 0.2}, contextlib.nullcontext)
    with ocp.PyTreeCheckpointer() as checkpointer:
        np.testing.assert_equal(checkpointer.restore(folder), tensors)

    saved = open_checkpoint(folder, shapes)
    restored = Placed(config, reader, jax.tree.map(np.ones_like, tensors))
    restored.state.restore(saved.tensors)
    expected = Placed(config, reader, tensors)
    np.testing.assert_equal(jax.device_get(restored.arrays), jax.device_get(expected.arrays))
    assert (saved.losses, saved.held_out) == ([0.1], {0: 0.2})
