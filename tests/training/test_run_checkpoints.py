"""A checkpoint holds the stored tensors, whichever mesh wrote it, and any mesh reads it."""

import contextlib

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from adapter_files import PATHS, write_peft
from expert_models import MIXED, NARROW, write_converted
from support import TINY, load, slow

from jaxllama.checkpoint import placement, read_config
from jaxllama.checkpoint.lazy import whole
from jaxllama.distributed import sharding
from jaxllama.distributed.mesh import make_mesh
from jaxllama.lora import attaching
from jaxllama.training import run_checkpoint
from jaxllama.training.options import TrainingOptions
from jaxllama.training.run_checkpoint import State, open_checkpoint
from jaxllama.training.trainer import Trainer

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


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ranks that differ", "experts"])
def test_an_adapter_on_stages_is_stored_without_padding(kind, tmp_path):
    if kind == "experts":
        llm = load(write_converted(tmp_path / "base", MIXED), mesh="stage=2,tensor=3")
        llm.add_adapter(2, targets="mlp,router")
    else:
        ranks = {"embed": 2, "blocks.0.mlp.up": 3, "blocks.1.mlp.up": 5, "blocks.1.attention.k": 4}
        pattern = {PATHS[module]: rank for module, rank in ranks.items()}
        write_peft(tmp_path / "adapter", ranks=ranks, rank_pattern=pattern)
        llm = load(adapter=tmp_path / "adapter", mesh="stage=2,tensor=4")
    loras = attaching.gather_adapter(llm.model).loras
    factors = {f"{name}.{x}": getattr(lora, x) for name, lora in loras.items() for x in "ab"}
    shapes = {name: factor.shape for name, factor in factors.items()}
    trainer = Trainer(llm.model, TrainingOptions(), 1, 8)
    state = State(trainer, attaching.factor_parameters(llm.model), shapes)
    state.save(tmp_path / "1", [0.1], {}, contextlib.nullcontext)
    stored = open_checkpoint(tmp_path / "1", shapes).tensors
    np.testing.assert_equal({name: whole(x)[0] for name, x in stored.items()}, factors)
