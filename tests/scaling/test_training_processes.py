"""Training in two real processes with two devices each. One launch serves most of the tests."""

import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from small_models import COLUMNS, IDS
from support import ROOT, assert_close, load
from test_several_processes import PATIENCE_S, environment, finish, free_address, two_processes
from training.adapter_files import DATA
from training.runs import EXAMPLES, RUN, interrupt, read_log
from training.test_full_training import finetune_case, load_case, torchs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    root, address, processes = tmp_path_factory.mktemp("processes"), free_address(), []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, 7)
        llm = load_case("full", root / "model")
        finetune_case(llm, "full", save_every=7, output=root / "killed")
    program = Path(__file__).with_name("train_in_two_processes.py")
    paths = os.pathsep.join(str(ROOT / name) for name in ("", "tests"))
    try:
        for rank in "01":
            (root / rank).mkdir()
            processes.append(
                subprocess.Popen(
                    [sys.executable, program, address, rank, root],
                    env=environment() | {"PYTHONPATH": paths},
                    cwd=root / rank,
                    text=True,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
            )
        outputs = [process.communicate(timeout=PATIENCE_S)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    results = [{}, {}]
    for own, output in zip(results, outputs, strict=True):
        for line in output.splitlines():
            own |= json.loads(line.partition("Result ")[2] or "{}")
        assert "full dpo" in own, output
    assert -9 in [process.returncode for process in processes]
    return types.SimpleNamespace(root=root, results=results)


def assert_is_torchs(llm, case):
    assert_close(llm.model(np.array([IDS]))[0, -4:][COLUMNS], torchs(case)["logits"], 1e-3)


@pytest.mark.parametrize("part", ["full", "full dpo"])
def test_ten_steps_follow_torch_in_both(launched, part):
    for own in launched.results:
        assert_close(own[part], torchs(part)["losses"])


def test_their_folder_ends_as_a_model_with_one_log(launched):
    root = launched.root
    assert_is_torchs(load(root / "full", max_seq_len=64), "full")
    assert [line["loss"] for line in read_log(root / "full")] == launched.results[0]["full"]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("data", "The processes differ in data"),
        ("option", "The processes differ in save_every"),
        ("example", "Example 3"),
        ("folder", "Not every process sees output=own"),
        ("full disk 0", "File too large"),
        ("full disk 1", "File too large"),
    ],
)
def test_an_error_is_raised_in_both(launched, part, message):
    assert all(message in own[part] for own in launched.results)
    assert not list(launched.root.glob("[01]/own"))


def test_a_full_disk_keeps_the_last_checkpoint(launched):
    assert launched.results[0]["kept"] == ["2", "run.json"]


def test_a_killed_run_resumes_on_another_mesh(launched, tmp_path):
    """One device took seven steps, the two processes took two, and six devices take the last."""
    folder, llm = launched.root / "killed", load_case("full", tmp_path, mesh="stage=2,tensor=3")
    assert {"9", "10.partial"} <= {path.name for path in (folder / "checkpoints").iterdir()}
    log = read_log(folder)
    record = finetune_case(llm, "full", output=folder, resume=True)
    assert read_log(folder)[:9] == log[:9]
    assert_close(record.losses, torchs("full")["losses"])
    assert_is_torchs(llm, "full")


def test_the_command_resumes_an_older_run_and_only_the_first_reads_and_prints(tmp_path):
    folder = shutil.copytree(DATA / "run-v2", tmp_path / "run")
    (tmp_path / "0").mkdir()
    (tmp_path / "0/data.jsonl").write_text("\n".join(map(json.dumps, EXAMPLES)))
    flags = [f"--{name}={value}" for name, value in RUN.items() if name != "progress"]
    flags += ["--data=data.jsonl", f"--output={folder}", "--resume", "--mesh=tensor=4"]
    with two_processes(tmp_path, *flags, command="finetune") as processes:
        (status, out, errors), second = finish(processes)
    assert (status, second) == (0, (0, "", "")), errors
    assert f"{load().finetune(EXAMPLES, **RUN).held_out_losses[-1]:.4g} at last" in out
    assert "6/6" in errors
