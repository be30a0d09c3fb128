"""One writer at a time for a results file and a run's folder, with nothing left behind."""

import contextlib
import errno
import fcntl
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
from support import ROOT

from jaxllama.cli.results_file import ResultsFile
from jaxllama.errors import Error
from jaxllama.training.run_folder import RunFolder

RESULT = '{"index": 0, "sample": 0, "prompt_tokens": [1]}'


@contextlib.contextmanager
def results_file(path):
    with ResultsFile(path, resume=True, overwrite=False) as results:
        if not list(results.earlier()):
            results.write(RESULT)
        yield


def run_folder(path):
    return RunFolder(path, resume=True).claimed({"seed": 0})


each_writer = pytest.mark.parametrize(
    ("writing", "kept"),
    [(results_file, ["out"]), (run_folder, ["out/checkpoints/run.json"])],
    ids=["results", "run"],
)


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@each_writer
def test_a_second_writer_is_refused_and_changes_nothing(writing, kept, tmp_path):
    (tmp_path / "link").symlink_to("out")
    with writing(tmp_path / "out"):
        before = files(tmp_path)
        for name in ("out", "link"):
            with pytest.raises(Error, match="Another run is writing"), writing(tmp_path / name):
                pass
        assert files(tmp_path) == before
    with writing(tmp_path / "out"):
        pass
    assert files(tmp_path) == {name: before[name] for name in kept}


@pytest.mark.slow
@each_writer
def test_a_killed_writer_does_not_block_the_next(writing, kept, tmp_path):
    code = f"""
import os, pathlib, runpy, signal, sys
with runpy.run_path({__file__!r})[{writing.__name__!r}](pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    killed = subprocess.run([sys.executable, "-c", code, tmp_path / "out"], env=environment)
    assert killed.returncode == -signal.SIGKILL
    left = files(tmp_path)
    assert len(left) == len(kept) + 1
    with writing(tmp_path / "out"):
        pass
    assert files(tmp_path) == {name: left[name] for name in kept}


@each_writer
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_written_all_the_same(
    writing, kept, code, tmp_path, monkeypatch
):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(code, os.strerror(code))))
    with writing(tmp_path / "out"):
        assert fcntl.flock.called
    assert list(files(tmp_path)) == kept


def test_a_lock_alone_is_not_another_file_in_a_runs_folder(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints" / "run.lock").touch()
    RunFolder(tmp_path, resume=False).check({})
    (tmp_path / "mine.lock").touch()
    with pytest.raises(Error, match="holds other files"):
        RunFolder(tmp_path, resume=False).check({})
