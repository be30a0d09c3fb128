"""Whole runs of full training and of DPO: the result, the folder, resuming and the refusals."""

import json
import math
import shutil
import types

import numpy as np
import pytest
from adapter_files import DATA, IDS, examples
from flax import nnx
from support import TINY, assert_close, load, run_command, run_converter, slow
from training.runs import EXAMPLES, interrupt, mean_loss, read_log
from training.runs import RUN as LORA

import jaxllama
from convert import convert
from jaxllama.training import loop
from jaxllama.training.trainer import Trainer

RUN = {"steps": 6, "held_out": 0.2, "save_every": 2, "eval_every": 3, "progress": False}
FULL = RUN | {"method": "full", "learning_rate": 1e-3}
PAIRS = [
    {"prompt": one["prompt"], "chosen": one["completion"], "rejected": other["completion"]}
    for one, other in zip(examples(20), examples(21)[1:], strict=True)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = shutil.copytree(TINY, tmp_path_factory.mktemp("full") / "base")
    (folder / "generation_config.json").write_text('{"temperature": 0.25, "do_sample": true}')
    return folder


@pytest.fixture(scope="module")
def unbroken(base):
    llm, folder = load(base), base.with_name("run")
    llm.score(IDS, [5])  # which leaves a prefix in the cache
    record = llm.finetune(EXAMPLES, output=folder, **FULL)
    return types.SimpleNamespace(llm=llm, folder=folder, record=record)


def weights(llm):
    return {path: np.array(x[...]) for path, x in nnx.to_flat_state(nnx.state(llm.model))}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_model_and_its_folder_have_the_trained_weights(unbroken, llm, tmp_path):
    assert unbroken.record.held_out_steps == [0, 3, 6]
    trained, before = weights(unbroken.llm), weights(llm)
    assert all((trained[path] != before[path]).any() for path in before)
    assert mean_loss(unbroken.llm, EXAMPLES) < mean_loss(llm, EXAMPLES) - 0.5

    loaded = load(unbroken.folder)
    np.testing.assert_equal(weights(loaded), trained)
    assert_close(unbroken.llm.score(IDS, [5]).total, loaded.score(IDS, [5]).total)
    assert loaded.tokenizer.encode("Once upon") == llm.tokenizer.encode("Once upon")
    assert run_converter(f"--input={unbroken.folder}", f"--output={tmp_path}/hf", "--to=hf") == 0
    assert json.loads((tmp_path / "hf/generation_config.json").read_text())["temperature"] == 0.25
    unbroken.llm.save(tmp_path / "saved", to="hf")
    for folder in ("hf", "saved"):
        np.testing.assert_equal(weights(load(tmp_path / folder)), trained)
    with pytest.raises(jaxllama.Error, match="holds a whole model"):
        llm.set_adapter(unbroken.folder)


def test_a_cell_that_is_run_again_changes_nothing(unbroken, base, tmp_path):
    folder, trained = shutil.copytree(unbroken.folder, tmp_path / "run"), weights(unbroken.llm)
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    before = contents(folder)
    for llm in (unbroken.llm, load(base), load(folder)):
        assert llm.finetune(EXAMPLES, output=folder, resume=True, **FULL) == unbroken.record
        np.testing.assert_equal(weights(llm), trained)
    assert contents(folder) == before

    damaged = shutil.copytree(unbroken.folder, tmp_path / "damaged")
    shutil.rmtree(damaged / "weights")
    load(base).finetune(EXAMPLES, output=damaged, resume=True, **FULL)
    np.testing.assert_equal(weights(load(damaged)), trained)

    shutil.rmtree(folder / "checkpoints" / "6")  # so the run would begin again
    for llm, message in ((unbroken.llm, "differs in model"), (load(base), "would replace gener")):
        with pytest.raises(jaxllama.Error, match=message):
            llm.finetune(EXAMPLES, output=folder, resume=True, **FULL)


def test_a_run_that_has_ended_keeps_an_adapter_that_was_saved_over_its_own(tmp_path):
    llm, run = load(), LORA | {"output": tmp_path, "resume": True}
    llm.finetune(EXAMPLES, **run)
    llm.finetune(EXAMPLES, **LORA)
    llm.save_adapter(tmp_path, overwrite=True)
    before = contents(tmp_path)
    load().finetune(EXAMPLES, **run)
    assert contents(tmp_path) == before


def test_an_adapter_names_no_base_that_full_training_has_changed(base, tmp_path):
    def named(folder):
        llm.add_adapter(rank=2)
        llm.save_adapter(folder)
        llm.set_adapter(None)
        return json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]

    llm = load(base)
    llm._source = "owner/model"
    assert named(tmp_path / "before") == "owner/model"
    llm.finetune(EXAMPLES, **FULL)
    assert named(tmp_path / "after") is None


@pytest.mark.parametrize("fault", ["NaN", "a full disk at the model"])
def test_a_failure_leaves_the_model_and_a_checkpoint(fault, unbroken, base, tmp_path, monkeypatch):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    llm, rates = load(base), loop.learning_rates(1e-3, 0, 6).copy()
    before, rates[3] = weights(llm), 1e30
    with monkeypatch.context() as patch:
        if fault == "NaN":
            patch.setattr(loop, "learning_rates", lambda *_: rates)
        else:
            patch.setattr("jaxllama.checkpoint.writers.orbax_writer.write_weights", fill_disk)
        with pytest.raises(
            jaxllama.Error, match="step 2 is kept" if fault == "NaN" else "No space"
        ):
            llm.finetune(EXAMPLES, output=tmp_path, **FULL)
    np.testing.assert_equal(weights(llm), before)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoints", "log.jsonl"]
    with pytest.raises(jaxllama.Error, match="unfinished run"):
        load(tmp_path)
    assert llm.finetune(EXAMPLES, output=tmp_path, resume=True, **FULL) == unbroken.record
    np.testing.assert_equal(weights(load(tmp_path)), weights(unbroken.llm))


def test_a_disk_without_room_for_two_checkpoints_is_refused(llm, tmp_path, monkeypatch):
    free = types.SimpleNamespace(free=2 * 12 * llm.config.n_params - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    with pytest.raises(jaxllama.Error, match=r"run needs .* GB, and its disk has"):
        llm.finetune(EXAMPLES, output=tmp_path / "run", **FULL)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["lora", slow("full")])
def test_dpo_starts_at_ln_2_and_resumes_exactly(method, tmp_path, monkeypatch):
    def start():
        return load(adapter=DATA / "adapter-v1") if method == "lora" else load()

    def margins(llm):
        prompts = [pair["prompt"] for pair in held_out]
        chosen, rejected = (
            np.array([s.total for s in llm.score(prompts, [[*p[side], 2] for p in held_out])])
            for side in ("chosen", "rejected")
        )
        return chosen - rejected

    rows, row_logprobs, llm, held_out = [], Trainer.row_logprobs, start(), PAIRS[-3:]
    monkeypatch.setattr(
        Trainer,
        "row_logprobs",
        lambda own, batch: rows.append((batch.tokens[:, 0] >= 0).sum()) or row_logprobs(own, batch),
    )
    run = RUN | {"method": method, "steps": 5, "batch_size": 2, "held_out": held_out, "beta": 0.3}
    run |= {"learning_rate": 1e-3, "resume": True}
    reference, record = margins(llm), llm.finetune(PAIRS, output=tmp_path / "unbroken", **run)
    assert sum(rows) == 2 * (5 * 2 + len(held_out))  # and not all the pairs
    assert_close([record.losses[0], record.held_out_losses[0]], math.log(2), 1e-5)
    expected = np.logaddexp(0, -0.3 * (margins(llm) - reference)).mean()
    assert abs(expected - math.log(2)) > 1e-3
    assert_close(record.held_out_losses[-1], expected)
    assert llm.finetune(PAIRS, output=tmp_path / "unbroken", **run) == record

    llm = start()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, 3)
        llm.finetune(PAIRS, output=tmp_path / "run", **run)
    swapped = [pair | {"rejected": [9, 9]} for pair in PAIRS]
    for pairs, change, name in ((PAIRS, {"beta": None}, "beta"), (swapped, {}, "data")):
        with pytest.raises(jaxllama.Error, match=f"differs in {name}"):
            llm.finetune(pairs, output=tmp_path / "run", **run | change)
    assert llm.finetune(PAIRS, output=tmp_path / "run", **run) == record


class Scaled(nnx.Module):
    def __init__(self, inner):
        self.inner, self.gain = inner, nnx.Param(np.ones(64, np.float32))

    def __call__(self, x):
        return self.inner(x) * self.gain[...]


@pytest.mark.slow
def test_own_modules_and_repeated_blocks_are_trained_in_memory():
    llm = load()
    block = llm.model.blocks[0]
    block.mlp = Scaled(block.mlp)
    llm.model.blocks[1] = block
    first = mean_loss(llm, EXAMPLES[:4])
    record = llm.finetune(EXAMPLES[:4], **FULL | {"held_out": EXAMPLES[:4]})
    assert llm.model.blocks[1] is block and (block.mlp.gain[...] != 1).all()
    assert_close(record.held_out_losses[::2], [first, mean_loss(llm, EXAMPLES[:4])])


@pytest.mark.slow
def test_a_block_that_is_used_twice_is_saved_and_resumed(tmp_path, monkeypatch):
    llm = load()
    llm.model.blocks[1] = llm.model.blocks[0]
    run = FULL | {"output": tmp_path, "resume": True, "held_out": EXAMPLES[:4]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, 3)
        llm.finetune(EXAMPLES, **run)
    untied = load()
    untied.model.blocks[1] = nnx.clone(untied.model.blocks[0])
    with pytest.raises(jaxllama.Error, match="differs in shared_weights"):
        untied.finetune(EXAMPLES, **run)
    record = llm.finetune(EXAMPLES, **run)
    assert_close(record.held_out_losses[-1], mean_loss(load(tmp_path), EXAMPLES[:4]))


def test_own_modules_that_training_cannot_serve_are_refused_by_name():
    llm = load()
    mlp = llm.model.blocks[0].mlp = Scaled(llm.model.blocks[0].mlp)
    mlp.gain = nnx.Param({"a": np.ones(64, np.float32)})
    with pytest.raises(jaxllama.Error, match=r"blocks\.0\.mlp\.gain holds a dict"):
        llm.finetune(EXAMPLES, **FULL)
    mlp.dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    with pytest.raises(jaxllama.Error, match=r"blocks\.0\.mlp\.dropout is an nnx\.Dropout"):
        llm.finetune(EXAMPLES, targets="q")


def test_lora_refuses_repeated_blocks_before_training():
    llm = load()
    llm.model.blocks[1] = llm.model.blocks[0]
    with pytest.raises(jaxllama.Error, match=r"blocks\.0 and blocks\.1 are one module"):
        llm.finetune(EXAMPLES)
    llm.model.blocks.append(llm.model.blocks[0])
    with pytest.raises(jaxllama.Error, match="3 blocks"):
        llm.finetune(EXAMPLES)


@pytest.mark.parametrize("edit", ["module", "padding"])
def test_a_model_that_no_folder_could_hold_is_refused_before_training(edit, tmp_path):
    llm = load(mesh="tensor=3")
    if edit == "module":
        llm.model.blocks[0].mlp = Scaled(llm.model.blocks[0].mlp)
    else:
        llm.model.blocks[0].attention.out.weight[...] += 1
    with pytest.raises(jaxllama.Error, match=r"could not be written.*blocks\.0\..*in memory"):
        llm.finetune(EXAMPLES, output=tmp_path / "run", **FULL)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "given", "options", "message"),
    [
        ({}, EXAMPLES, {"method": "all"}, "method must be lora or full"),
        ({}, EXAMPLES, {"rank": 2}, "rank is an adapter's"),
        ({}, EXAMPLES, {"dropout": 0}, "dropout is an adapter's"),
        ({}, EXAMPLES, {"beta": 0.1}, "beta is DPO's"),
        ({}, EXAMPLES, {"output": TINY}, "holds other files"),
        ({}, EXAMPLES, {"held_out": PAIRS}, "pairs .* in held_out, and none in examples"),
        ({}, PAIRS, {"held_out": EXAMPLES}, "pairs .* in examples, and none in held_out"),
        ({}, PAIRS + EXAMPLES, {}, "Example 20"),
        ({"quantize": "int8"}, EXAMPLES, {}, "quantised model"),
        ({"dtype": "float16"}, EXAMPLES, {}, "float16 model"),
        ({"adapter": DATA / "adapter-v1"}, EXAMPLES, {}, r"llm\.save.*set_adapter\(None\)"),
    ],
)
def test_refusals_come_before_anything_compiles(settings, given, options, message, llm, compiles):
    llm = load(**settings) if settings else llm
    compiles.clear()
    with pytest.raises(jaxllama.Error, match=message):
        llm.finetune(given, **FULL | options)
    assert not compiles


def command(capsys, tmp_path, *flags):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, EXAMPLES)))
    files = f"--data={tmp_path}/data.jsonl", f"--output={tmp_path}/out"
    return run_command(capsys, "finetune", "--method=full", "--mesh=tensor=1", *files, *flags)


def test_the_command_trains_at_the_methods_own_rate(unbroken, tmp_path, capsys):
    flags = f"--model={TINY}", "--dtype=float32", "--steps=1", "--warmup_steps=1", "--held_out=0.2"
    status, _, errors = command(capsys, tmp_path, *flags, "--noprogress")
    assert (status, "%|" in errors) == (0, False)
    assert f"Training {unbroken.llm.config.n_params:,} parameters on 8 examples" in errors
    step = read_log(tmp_path / "out")[1]
    assert (step["loss"], step["learning_rate"]) == (unbroken.record.losses[0], pytest.approx(2e-5))
    assert load(tmp_path / "out").config == unbroken.llm.config


def test_the_command_refuses_before_the_weights_load(tmp_path, capsys):
    stored = convert(TINY, tmp_path / "int8", quantize="int8")
    for flags, message in (
        ([f"--model={stored}"], "quantised model"),
        (["--model=nowhere", "--quantize=int4"], "quantised model"),
        (["--model=nowhere", f"--adapter={DATA}/adapter-v1"], "carries an adapter"),
        ([f"--model={TINY}", "--dtype=float16"], "float16 model"),
    ):
        status, _, errors = command(capsys, tmp_path, *flags)
        assert (status, message in errors, "Loaded" in errors) == (1, True, False)
    assert not (tmp_path / "out").exists()
