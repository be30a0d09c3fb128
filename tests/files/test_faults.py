"""Ctrl-C and a full disk, for real: one line, nothing half-written and nothing earlier lost."""

import contextlib
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from files.run_states import save, saved_step
from jax.experimental.compilation_cache import compilation_cache
from support import ROOT, TINY, run_converter

from jaxllama import cli
from jaxllama.checkpoint import read_config
from jaxllama.checkpoint.writers.orbax_writer import save_arrays
from jaxllama.distributed.compilation_cache import use_compilation_cache
from jaxllama.errors import Error
from jaxllama.lora.peft_format import read_adapter, write_adapter
from jaxllama.training.run_folder import RunFolder
from jaxllama.utils.files import atomic_write

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@contextlib.contextmanager
def files_limited_to(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.fixture
def ctrl_c():
    """Presses it. A job in the background would otherwise ignore it."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler


@pytest.fixture
def ctrl_c_inside_orbax(ctrl_c, monkeypatch):
    serialize = ocp.type_handlers.NumpyHandler.serialize

    async def serialize_and_press(*arguments, **options):
        writes = await serialize(*arguments, **options)
        ctrl_c()
        return writes

    monkeypatch.setattr(ocp.type_handlers.NumpyHandler, "serialize", serialize_and_press)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def messages(capsys):
    lines = capsys.readouterr().err.splitlines()
    return [line for line in lines if line.strip() and "%|" not in line]


@pytest.mark.usefixtures("ctrl_c_inside_orbax")
def test_ctrl_c_during_a_conversion(tmp_path, capsys, monkeypatch, ctrl_c):
    def press_again(*arguments, remove=shutil.rmtree, **options):
        ctrl_c()
        remove(*arguments, **options)

    earlier = shutil.copytree(ROOT / "tests/data/converted-v1", tmp_path / "earlier")
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", press_again)
        for output in (earlier, tmp_path / "new" / "parent" / "out"):
            assert run_converter(f"--input={TINY}", f"--output={output}", "--overwrite") == 130
            assert messages(capsys) == ["Interrupted."]
            assert contents(tmp_path) == before


@pytest.mark.usefixtures("ctrl_c_inside_orbax")
def test_ctrl_c_waits_until_orbax_has_stopped_writing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        save_arrays(tmp_path / "out", {"a": np.arange(3, dtype=np.uint8)})
    assert (tmp_path / "out" / "a" / "0").read_bytes() == b"\0\1\2"


def test_a_ctrl_c_that_python_would_drop_still_ends_a_command(ctrl_c, capsys):
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def command():
        Garbage()
        for _ in range(3000):
            time.sleep(0.01)

    assert cli.run(command) == 130
    assert messages(capsys) == ["Interrupted."]


def test_ctrl_c_cannot_part_files_that_belong_together(tmp_path, monkeypatch, ctrl_c):
    def replace_and_press(path, target):
        path.rename(target)
        ctrl_c()

    monkeypatch.setattr(Path, "replace", replace_and_press)
    targets = [tmp_path / "weights", tmp_path / "config"]
    with pytest.raises(KeyboardInterrupt), atomic_write(*targets) as partials:
        for partial in partials:
            partial.write_text("new")
    assert contents(tmp_path) == dict.fromkeys(targets, b"new")


@pytest.mark.parametrize("to", ["orbax", "hf"])
@pytest.mark.parametrize("limit", [100, 50_000], ids=["at the tokenizer", "at the weights"])
def test_a_full_disk_during_a_conversion(limit, to, tmp_path, capsys):
    output = shutil.copytree(ROOT / "tests/data/converted-v1", tmp_path / "out")
    before = contents(tmp_path)
    with files_limited_to(limit):
        status = run_converter(f"--input={TINY}", f"--output={output}", f"--to={to}", "--overwrite")
    (line,) = messages(capsys)
    assert status == 1
    assert line.startswith(f"Error: Cannot write {output}: File too large. Free some space")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("limit", [100, 5000], ids=["at the metadata", "at the arrays"])
def test_a_full_disk_keeps_a_runs_last_checkpoint(limit, tmp_path):
    run = RunFolder(tmp_path, resume=True)
    with run.claimed({}):
        save(run, 1)
        before = contents(tmp_path)
        with pytest.raises(Error, match=r"File too large.*resume"), files_limited_to(limit):
            save(run, 2)
        assert contents(tmp_path) == before
        assert saved_step(run) == 1


def test_a_full_disk_keeps_the_earlier_adapter(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/adapter-v1", tmp_path / "adapter")
    config, before = read_config(TINY), contents(tmp_path)
    adapter = read_adapter(folder, config)
    with pytest.raises(Error, match="File too large"), files_limited_to(100):
        write_adapter(adapter, config, folder, None, overwrite=True)
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_no_half_of_a_line_in_the_log(tmp_path):
    run = RunFolder(tmp_path, resume=True)
    run.log(1, loss=2.0)
    with pytest.raises(Error, match="File too large"), files_limited_to(30):
        run.log(2, loss=1.0)
    assert (tmp_path / "log.jsonl").read_text() == '{"step": 1, "loss": 2.0}\n'


def test_a_run_that_cannot_begin_leaves_no_folder(tmp_path):
    run = RunFolder(tmp_path / "run", resume=False)
    with pytest.raises(Error, match="File too large"), files_limited_to(5), run.claimed({}):
        pass
    assert not any(tmp_path.iterdir())


@pytest.mark.usefixtures("ctrl_c_inside_orbax")
def test_ctrl_c_lets_a_runs_checkpoint_finish(tmp_path):
    run = RunFolder(tmp_path, resume=True)
    with pytest.raises(KeyboardInterrupt), run.claimed({}):
        save(run, 2)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "run.json"]
    assert saved_step(run) == 2


def test_a_flipped_bit_in_a_runs_checkpoint_is_not_resumed(tmp_path):
    run = RunFolder(tmp_path, resume=True)
    with run.claimed({}):
        save(run, 2)
    path = tmp_path / "checkpoints" / "2" / "w" / "0.0"
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(Error, match=r"2 is damaged \(w/0.0"):
        saved_step(run)


@pytest.fixture
def cache(tmp_path):
    usual = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()
    use_compilation_cache()
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", usual)
    compilation_cache.reset_cache()


def run_a_program():
    """As a new process would: the function is new, so only the disk can spare the compile."""
    assert jax.jit(lambda x: 3 * x)(np.float32(2)) == 6


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_compiled_program_that_was_cut_short_is_compiled_again(kept, cache):
    run_a_program()
    (entry,) = cache.glob("*lambda*-cache")
    os.truncate(entry, int(kept * entry.stat().st_size))
    with pytest.warns(UserWarning, match="Error reading persistent compilation cache"):
        run_a_program()
