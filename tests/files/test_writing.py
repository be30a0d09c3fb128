"""Files and folders appear whole or not at all."""

import errno
import os
from pathlib import Path
from unittest import mock

import pytest

from jaxllama.utils.files import atomic_write

FULL = OSError(errno.ENOSPC, "No space left on device")


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_text()
        for path in folder.rglob("*")
    }


def test_no_file_is_replaced_until_all_are_on_the_disk(tmp_path, monkeypatch):
    def write_both():
        with atomic_write(tmp_path / "a", tmp_path / "b") as partials:
            for partial in partials:
                partial.write_text("new")

    (tmp_path / "a").write_text("old")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", mock.Mock(side_effect=[None, FULL]))
        write_both()
    assert contents(tmp_path) == {"a": "old"}
    write_both()
    assert contents(tmp_path) == {"a": "new", "b": "new"}


def write_folder(target, name):
    with atomic_write(target) as (partial,):
        partial.mkdir()
        (partial / name).write_text(name)


def test_a_folder_replaces_one_that_holds_files(tmp_path):
    write_folder(tmp_path / "out", "first")
    write_folder(tmp_path / "out", "second")
    assert contents(tmp_path) == {"out": False, "out/second": "second"}


def test_the_old_folder_comes_back_if_the_new_one_cannot_take_its_name(tmp_path, monkeypatch):
    def rename(path, target):
        if path.name == "out.partial":
            raise FULL
        path.replace(target)

    write_folder(tmp_path / "out", "first")
    monkeypatch.setattr("jaxllama.utils.files.exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(OSError, match="No space"):
        write_folder(tmp_path / "out", "second")
    assert contents(tmp_path) == {"out": False, "out/first": "first"}


def test_a_file_does_not_replace_a_folder(tmp_path):
    write_folder(tmp_path / "out", "mine")
    with pytest.raises(IsADirectoryError), atomic_write(tmp_path / "out") as (partial,):
        partial.write_text("new")
    assert contents(tmp_path) == {"out": False, "out/mine": "mine"}
