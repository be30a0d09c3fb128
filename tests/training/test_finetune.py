"""Whole runs on a tiny model: the updates, the folder, resuming and the command."""

import dataclasses
import datetime
import json
import operator
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from adapter_files import DATA, IDS, examples, read_tensors
from support import REFERENCE, ROOT, TINY, assert_close, load, run_command, slow
from training.runs import EXAMPLES, RUN, interrupt, mean_loss, read_log

import jaxllama
from convert import convert
from jaxllama.chat.template import dated
from jaxllama.loading import prepare
from jaxllama.training import examples as batches
from jaxllama.training import loop
from jaxllama.training.examples import Example
from jaxllama.training.options import TrainingOptions
from jaxllama.training.plan import make_plan


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, load().finetune(EXAMPLES, output=folder, **RUN)


def test_the_losses_cover_the_answers_and_the_model_then_carries_the_adapter(llm):
    held_out = examples(5, seed=50)
    first, held_before = mean_loss(llm, EXAMPLES[:4]), mean_loss(llm, held_out)
    record = llm.finetune(EXAMPLES[:4], **RUN | {"held_out": held_out})
    assert record.held_out_steps == [0, 3, 6]
    assert record.losses[0] == pytest.approx(first, abs=1e-4)
    assert record.losses == sorted(record.losses, reverse=True)
    assert_close(record.held_out_losses[::2], [held_before, mean_loss(llm, held_out)])

    trained = mean_loss(llm, EXAMPLES[:4])
    assert llm.finetune(EXAMPLES[:4]).losses == pytest.approx([trained], abs=1e-4)
    with pytest.raises(jaxllama.Error, match=r"rank=3 is not that of.*set_adapter\(None\)"):
        llm.finetune(EXAMPLES, rank=3)


@pytest.mark.parametrize("stored", [slow("run-v1"), "run-v2", "run-v3"])
def test_micro_batches_on_a_mesh_resume_a_stored_run_to_the_same_end(stored, unbroken, tmp_path):
    folder = shutil.copytree(DATA / stored, tmp_path / "run")
    llm = load(mesh="data=2,tensor=4")
    record = llm.finetune(EXAMPLES, output=folder, resume=True, micro_batch_size=2, **RUN)
    assert read_log(folder)[1]["seconds"] == read_log(DATA / stored)[1]["seconds"]
    assert_close(record.losses, unbroken[1].losses)
    assert_close(record.held_out_losses, unbroken[1].held_out_losses)
    for name, tensor in read_tensors(unbroken[0]).items():
        assert_close(read_tensors(folder)[name], tensor)
    # A run of version 1 has the whole fingerprint from now on.
    now, fresh = (
        json.loads((f / "checkpoints/run.json").read_text()) for f in (folder, unbroken[0])
    )
    assert (now["format_version"], now["model"]) == (3, fresh["model"])
    for path in filter(Path.is_file, folder.rglob("*")):
        assert not any(bytes(place) in path.read_bytes() for place in (tmp_path, ROOT)), path


@pytest.mark.parametrize(("stored", "module"), [("run-v2", "mlp.down"), ("run-v1", "attention.v")])
def test_a_run_is_not_resumed_on_a_model_that_was_edited_in_memory(stored, module, tmp_path):
    folder, llm = shutil.copytree(DATA / stored, tmp_path / "run"), load()
    for block in llm.model.blocks:
        operator.attrgetter(module)(block).weight[...] *= -1
    with pytest.raises(jaxllama.Error, match="differs in model"):
        llm.finetune(EXAMPLES, output=folder, resume=True, **RUN)


def test_a_run_that_cut_its_examples_resumes_without_max_length(tmp_path):
    prepared = prepare(TINY, mesh="tensor=1", max_seq_len=64)
    reader = prepared.input_processor
    given = [("Example 0", {"prompt": [1, 5], "completion": [7] * 99})]

    def plan(**options):
        options = TrainingOptions(output=tmp_path, **options)
        return make_plan(reader, prepared.backend, {}, None, options, given, None)

    with pytest.raises(jaxllama.Error, match="over max_seq_len"):
        plan(resume=True)
    with pytest.warns(match="truncated"):
        first = plan(max_length=reader.max_seq_len)
        with first.folder.claimed(first.identity()):
            assert plan(resume=True).identity() == first.identity()


@pytest.mark.parametrize(("window", "fits"), [(4096, True), (4, False)])
def test_a_run_that_ignored_a_window_resumes_if_its_examples_fit(
    window, fits, tmp_path, monkeypatch
):
    def stop(_):
        raise RuntimeError("reached")

    monkeypatch.setattr("jaxllama.training.loop._Run.restore", stop)
    config = convert(TINY, tmp_path / "base", to="hf") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"sliding_window": window}))
    folder = shutil.copytree(DATA / "run-v1", tmp_path / "run")
    refused = pytest.raises(jaxllama.Error, match="ignored the config's sliding_window")
    with pytest.raises(RuntimeError, match="reached") if fits else refused:
        load(config.parent).finetune(EXAMPLES, output=folder, resume=True, **RUN)


@pytest.mark.parametrize("after", [1, 5])
def test_a_resumed_run_ends_as_an_unbroken_one(llm, unbroken, tmp_path, monkeypatch, after):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, after)
        llm.finetune(EXAMPLES, output=tmp_path, **RUN)
    assert not llm.model.lora_weights()
    (tmp_path / "checkpoints" / "6.partial").mkdir()
    with (tmp_path / "log.jsonl").open("a") as log:
        log.write('{"step": 1, "lo')

    for _ in range(2):  # resuming a finished run changes nothing
        assert llm.finetune(EXAMPLES, output=tmp_path, resume=True, **RUN) == unbroken[1]
        np.testing.assert_equal(read_tensors(tmp_path), read_tensors(unbroken[0]))
        logs = [[r | {"seconds": 0} for r in read_log(f)] for f in (tmp_path, unbroken[0])]
        assert logs[0] == logs[1]
    assert [r["loss"] for r in logs[0] if "loss" in r] == unbroken[1].losses
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["6", "run.json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "holds a run. Pass resume"),
        ({"learning_rate": 0.01}, "differs in learning_rate"),
        ({"rank": 4}, "differs in rank"),
        ({"examples": EXAMPLES[::-1]}, "differs in data"),
        ({"model": "meta-llama31"}, "differs in (model|data)"),
        ({"cache_dtype": "int8"}, "differs in cache_dtype"),
        ({"version": 4}, "format_version is 4.*Upgrade"),
        ({"damage": "blocks.1.attention.v.a"}, "6 is damaged"),
    ],
)
def test_another_run_does_not_touch_the_folder(llm, unbroken, tmp_path, change, message):
    folder, options = (
        shutil.copytree(unbroken[0], tmp_path / "run"),
        RUN | {"resume": True} | change,
    )
    run = folder / "checkpoints" / "run.json"
    if "model" in options:
        llm = load(REFERENCE / options.pop("model"))
    if "cache_dtype" in options:
        llm = load(cache_dtype=options.pop("cache_dtype"))
    if "damage" in options:
        shutil.rmtree(folder / "checkpoints" / "6" / options.pop("damage"))
    if "version" in options:
        run.write_text(
            json.dumps(json.loads(run.read_text()) | {"format_version": options.pop("version")})
        )
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(jaxllama.Error, match=message):
        llm.finetune(options.pop("examples", EXAMPLES), output=folder, **options)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


def test_a_resumed_run_keeps_the_date_in_its_prompts(llm, tmp_path):
    llm.tokenizer.save(tmp_path)
    template = "{{ strftime_now('%d %b %Y') }}{% for m in messages %} {{ m.content }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    processor = prepare(TINY, tokenizer=tmp_path, mesh="tensor=1").input_processor
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    options = TrainingOptions(output=tmp_path / "run", resume=True)

    def planned():
        given = [("Example 0", {"messages": turns})]
        return make_plan(processor, llm.model.backend, llm.model, None, options, given, None)

    def text():
        return processor.tokenizer.decode(planned().examples[0].ids.tolist())

    plan = planned()
    assert text().startswith(time.strftime("%d %b %Y"))
    with dated("2024-03-05"):
        then = batches.encode_all(processor, [("Example 0", {"messages": turns})], None)
    identity = dataclasses.replace(plan, examples=then, date="2024-03-05").identity()
    with plan.folder.claimed(identity):
        assert text().startswith("05 Mar 2024")

    # An older run has only the time at which its file was written.
    run, noon = tmp_path / "run/checkpoints/run.json", datetime.datetime(2024, 3, 5, 12).timestamp()
    del identity["date"], identity["data_version"]
    run.write_text(json.dumps(identity | {"format_version": 2}))
    os.utime(run, (noon, noon))
    assert (planned().date, planned().data_version) == ("2024-03-05", 1)


@pytest.mark.slow
def test_resuming_knows_the_first_adapter_the_held_out_set_and_what_dropout_follows(llm, tmp_path):
    run = RUN | {"output": tmp_path, "resume": True, "steps": 1, "held_out": examples(2)}

    def start(seed=0, **changes):
        llm.set_adapter(None)
        llm.add_adapter(2, targets="v", dropout=0.1, seed=seed)
        return llm.finetune(EXAMPLES, **run | changes)

    assert start() == start()
    changes = {"adapter": {"seed": 1}, "held_out": {"held_out": examples(2, seed=9)}}
    for name, change in (changes | {"micro_batch_size": {"micro_batch_size": 2}}).items():
        with pytest.raises(jaxllama.Error, match=f"differs in {name}"):
            start(**change)


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(
    llm, unbroken, tmp_path, monkeypatch
):
    rates = loop.learning_rates(0.02, 0, 6).copy()
    rates[3] = 1e30  # so the state of step 4, which is due to be saved, is finite but useless
    with monkeypatch.context() as patch:
        patch.setattr(loop, "learning_rates", lambda *_: rates)
        with pytest.raises(
            jaxllama.Error, match=r"NaN.* after 4 steps.*step 2 is kept.*learning_rate"
        ):
            llm.finetune(EXAMPLES, output=tmp_path, **RUN)
    assert not llm.model.lora_weights()
    assert not (tmp_path / "adapter_config.json").exists()
    assert llm.finetune(EXAMPLES, output=tmp_path, resume=True, **RUN) == unbroken[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank must be"),
        ({"rank": 65}, "at most 64"),
        ({"targets": ["q", "norm"]}, "no matrix 'norm'"),
        ({"targets": []}, "targets has no matrix"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"batch_size": None}, "batch_size must be"),
        ({"learning_rat": 1}, "Did you mean learning_rate"),
        ({"held_out": 0.99}, "leaves none"),
        ({"held_out": 3}, "share from 0"),
        ({"held_out": [{}]}, "Held-out example 0"),
        ({"warmup_steps": 9}, "more than the 3 steps"),
        ({"max_length": 999}, "max_seq_len=256"),
        ({"resume": True}, "resume needs output"),
        ({"output": TINY}, "holds other files"),
    ],
)
def test_bad_settings_are_refused(llm, options, message):
    with pytest.raises(jaxllama.Error, match=message):
        llm.finetune(EXAMPLES, **options)


def test_each_pass_has_every_example_once_in_a_new_order():
    kept, held = batches.hold_out(list(range(12)), 2, seed=0)
    drawn = [i for at in range(5) for i in batches.examples_for_step(kept, at, 4, seed=0)]
    assert sorted(drawn[:10] + held) == sorted(drawn[10:] + held) == list(range(12))
    assert drawn[:10] != drawn[10:]
    assert drawn[:4] != batches.examples_for_step(kept, 0, 4, seed=1)


def test_short_examples_get_narrower_batches():
    some = [Example(np.arange(n), np.ones(n, bool)) for n in (5, 1001, 130, 251, 252)]
    assert [b.tokens.shape[1] for b in batches.padded(some, 1, 1001)] == [1000, 504, 256, 256, 256]


def command(capsys, *arguments):
    return run_command(capsys, *arguments, f"--model={TINY}", "--mesh=tensor=1", "--dtype=float32")


def test_the_command_reads_a_file_as_windows_saves_it(unbroken, tmp_path, capsys):
    lines = [json.dumps(example | {"id": 7, "text": None}) for example in EXAMPLES]
    (tmp_path / "data.JSONL").write_bytes("\r\n\r\n".join(lines).encode("utf-16"))
    flags = [f"--{name}={value}" for name, value in RUN.items() if name != "progress"]
    status, out, err = command(
        capsys, "finetune", f"--data={tmp_path}/data.JSONL", f"--output={tmp_path}/out", *flags
    )
    assert status == 0
    assert f"{unbroken[1].held_out_losses[-1]:.4g} at last" in out
    assert "6/6" in err
    np.testing.assert_equal(read_tensors(tmp_path / "out"), read_tensors(unbroken[0]))


@pytest.mark.slow
def test_a_killed_command_resumes_to_the_adapter_of_an_unbroken_one(tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, EXAMPLES)))
    flags = [f"--model={TINY}", "--mesh=tensor=1", f"--data={tmp_path}/data.jsonl", "--rank=2"]
    flags += ["--steps=90", "--save_every=9", "--dropout=0.1", "--learning_rate=0.01"]

    def start(name, *more):
        program = [sys.executable, "-m", "jaxllama", "finetune", f"--output={tmp_path / name}"]
        return subprocess.Popen([*program, *flags, *more], cwd=ROOT, stderr=subprocess.DEVNULL)

    killed = start("killed")
    while killed.poll() is None and not list(tmp_path.glob("killed/checkpoints/*[0-9]")):
        time.sleep(0.002)
    killed.kill()
    assert killed.wait() == -9
    assert not (tmp_path / "killed" / "adapter_config.json").exists()
    assert (start("killed", "--resume").wait(), start("unbroken").wait()) == (0, 0)
    np.testing.assert_equal(read_tensors(tmp_path / "killed"), read_tensors(tmp_path / "unbroken"))


def test_generate_takes_an_adapter(tmp_path, capsys):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": IDS}))
    flags = [f"--prompts_file={tmp_path}/in.jsonl", "--max_gen_len=1", "--temperature=0", "--json"]
    _, out, _ = command(capsys, "generate", f"--adapter={DATA}/adapter-v1", *flags)
    scores = [
        load(adapter=a).score(IDS, json.loads(out)["tokens"]) for a in (DATA / "adapter-v1", None)
    ]
    assert json.loads(out)["logprobs"][0] == pytest.approx(scores[0].total, abs=1e-4)
    assert abs(scores[0].total - scores[1].total) > 1e-3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a",}', "not JSON"),
        ('{"text": "a", "text": "b"}', "given twice"),
        ('{"prompt": "a", "response": "b"}', "Expected just one of"),
    ],
)
def test_a_broken_line_is_reported_before_the_model_loads(tmp_path, capsys, line, message):
    (tmp_path / "data.jsonl").write_text(f'{{"text": "Fine."}}\n\n{line}\n')
    status, _, err = command(
        capsys, "finetune", f"--data={tmp_path}/data.jsonl", f"--output={tmp_path}/out"
    )
    assert status == 1
    assert "data.jsonl, line 3: " in err
    assert message in err
    assert "Loaded" not in err
    assert not (tmp_path / "out").exists()
