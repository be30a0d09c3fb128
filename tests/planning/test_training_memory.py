"""What the estimate of training's memory refuses and decides, and how it compares with XLA's."""

import dataclasses

import jax.numpy as jnp
import pytest
from flax import nnx
from support import TINY, load, random_ids, run_command

import jaxllama
from jaxllama import ops
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.distributed.mesh import make_mesh
from jaxllama.model_loader.weights import Weights
from jaxllama.planner.memory import Workload
from jaxllama.planner.training_memory import Training
from jaxllama.training import loop, memory
from jaxllama.training.aot import lower_pass
from jaxllama.training.new_adapter import new_ranks
from jaxllama.training.options import TrainingOptions

SHORT, LONG = ({"prompt": random_ids(3), "completion": random_ids(n)} for n in (5, 252))


class Started(Exception):
    pass


@pytest.fixture
def starts(monkeypatch):
    """Whether a run gets as far as training, when each device has so many bytes free."""

    def train(*_):
        raise Started

    def starts(llm, free_bytes, examples=(SHORT,), **options):
        monkeypatch.setattr(ops, "free_bytes", lambda _: int(free_bytes))
        with pytest.raises((Started, jaxllama.Error)) as stop:
            llm.finetune(examples, **{"method": "full", "held_out": 0} | options)
        assert stop.type is Started or "Training does not fit" in str(stop.value)
        return stop.type is Started

    monkeypatch.setattr(loop, "train", train)
    return starts


@pytest.mark.parametrize(("mesh", "copies"), [("tensor=1", 4), ("data=2", 2.5), ("tensor=2", 2)])
def test_only_what_is_surely_needed_is_refused(starts, mesh, copies):
    # In float32, the state is four times the model. The end needs three of those and a copy.
    llm = load(mesh=mesh)
    assert starts(llm, 1.02 * copies * llm.model.nbytes)
    assert not starts(llm, 0.99 * copies * llm.model.nbytes)


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_long_rows_count_only_if_they_are_trained_on(starts):
    llm = load()
    free = 4 * llm.model.nbytes + 4 * 200 * llm.config.dim * (llm.config.n_layers - 1)
    assert not starts(llm, free, [LONG])
    assert starts(llm, free, [LONG], max_length=64, micro_batch_size=1)
    assert starts(llm, free, held_out=[LONG], micro_batch_size=1)
    assert starts(llm, free, [LONG], method="lora")


def test_an_edited_model_is_counted_as_it_is(starts):
    llm = load()
    whole = llm.model.nbytes
    llm.model.blocks[1] = llm.model.blocks[0]
    assert starts(llm, 3.99 * whole)
    llm.model.blocks[0].mlp = nnx.Linear(llm.config.dim, 4096, rngs=nnx.Rngs(0))
    assert not starts(llm, 4.1 * whole)


def test_the_command_refuses_before_it_reads_the_weights(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ops, "free_bytes", lambda _: 40 * 10**9)
    monkeypatch.setattr(Weights, "place", lambda *_: pytest.fail("the weights were read"))
    (tmp_path / "data.jsonl").write_text('{"prompt": [1, 2], "completion": [3, 4]}')
    flags = ["--model=7B", "--random_weights", "--dtype=bfloat16", "--mesh=tensor=1"]
    flags += [f"--data={tmp_path}/data.jsonl", f"--output={tmp_path}/out", "--method=full"]
    status, _, err = run_command(capsys, "finetune", *flags)
    assert status == 1 and not (tmp_path / "out").exists()
    for part in (
        "master weights 27.0 GB",
        "moments 53.9 GB",
        "has 40.0 GB",
        "method=lora",
        "data=",
    ):
        assert part in err


def test_the_room_that_is_asked_for_is_the_least_that_needs_no_checkpointing(monkeypatch):
    model = load(TINY).model
    wanted = memory.wanted_bytes(model, TrainingOptions(method="full"), 1, 256, False)
    for missing in (0, 1):
        free = wanted - model.nbytes - missing  # once the master weights are made
        monkeypatch.setattr(ops, "free_bytes", lambda _, free=free: free)
        assert memory.needs_checkpointing(model, 1, 256, "full") == bool(missing)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mesh", "method", "checkpointing"),
    [
        ("llama3-8b", "data=2,tensor=3", "full", True),
        ("llama3.2-1b", "stage=2", "lora", False),
        ("olmoe-1b-7b", "data=2", "full", True),
    ],
)
def test_the_compilers_figure_lies_between_the_least_and_the_estimate(
    model, mesh, method, checkpointing
):
    config, mesh = dataclasses.replace(PRESETS[model], n_layers=3), make_mesh(mesh)
    dtype = jnp.dtype("bfloat16")
    backend = ops.choose_backend(config, mesh, dtype, ops.format_names(config, {}), False, False)
    training = Training(
        model=Workload(config, {}, dtype, 1024, rows=2),
        ranks=new_ranks(config, TrainingOptions()) if method == "lora" else None,
        is_gpu=False,
        pass_tokens=backend.training_tokens,
        is_reference=backend.widens_for_gradient(jnp.zeros(1, dtype)),
    )
    estimate = training.on(mesh.shape, checkpointing)
    lowered, beside = lower_pass(training, estimate, backend)
    found = lowered.compile().memory_analysis()
    assert found.argument_size_in_bytes + beside == pytest.approx(estimate.resident_bytes, rel=1e-3)
    assert estimate.input_bytes <= found.temp_size_in_bytes <= estimate.working_bytes
    assert estimate.working_bytes <= 2.5 * found.temp_size_in_bytes
