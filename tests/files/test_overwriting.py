"""A kill at any step of an overwrite leaves the old or the new, and the next run keeps it."""

import dataclasses
import os
import shutil

import numpy as np
import pytest
from files.run_states import save, saved_step
from support import REFERENCE, TINY

import jaxllama
from convert import convert
from jaxllama.checkpoint import open_checkpoint, read_config
from jaxllama.checkpoint.fingerprint import fingerprint
from jaxllama.checkpoint.writers import hf_writer, orbax_writer
from jaxllama.checkpoint.writers.folder import staged_inside
from jaxllama.lora import folder as adapter_folder
from jaxllama.lora import peft_format
from jaxllama.lora.adapter import LowRank
from jaxllama.lora.peft_format import read_adapter, write_adapter
from jaxllama.training.run_folder import RunFolder
from jaxllama.utils import files

DATA = REFERENCE.parent
CONFIG = read_config(TINY)


@pytest.fixture(params=[True, False], ids=["exchange", "as on NFS"])
def can_exchange(request, monkeypatch, tmp_path_factory):
    if not request.param:
        monkeypatch.setattr(files, "_RENAME_EXCHANGE", 2**30)  # a flag that no file system takes
    elif not files.exchange(tmp_path_factory.mktemp("a"), tmp_path_factory.mktemp("b")):
        pytest.skip("this file system cannot exchange names")
    return request.param


def left_by_kills(root, write):
    """Copies of `root` as it is before and after each change of a name that `write` makes."""
    copies = []

    def keep():
        copies.append(shutil.copytree(root, root.with_name(f"kill {len(copies)}")))

    def watched(change):
        def call(*arguments, **options):
            keep()
            return change(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "link"):
            patch.setattr(os, name, watched(getattr(os, name)))
        for module in (files, adapter_folder):
            patch.setattr(module, "exchange", watched(module.exchange))
        write()
    keep()
    return copies


def fail(*_, **__):
    raise RuntimeError("stopped")


def assert_old_then_new(seen, old, new):
    assert set(seen) == {old, new}
    assert seen == sorted(seen, key=[old, new].index)


def model_in(folder):
    stored = open_checkpoint(folder)
    return fingerprint(stored.config, stored.tensors.items(), np.dtype("f4"))


def test_a_model(can_exchange, tmp_path, monkeypatch):
    output = shutil.copytree(DATA / "export-v2", tmp_path / "root" / "out")
    source, old = REFERENCE / "olmo-tied", model_in(output)
    kills = left_by_kills(output.parent, lambda: convert(source, output, to="hf", overwrite=True))
    seen = [model_in(root / "out") for root in kills]
    assert_old_then_new(seen, old, model_in(source))
    assert all((root / "out").exists() for root in kills) == can_exchange

    monkeypatch.setattr(hf_writer, "write_weights", fail)
    for root, model in zip(kills, seen, strict=True):
        unasked = shutil.copytree(root, tmp_path / f"{root.name} again") / "out"
        with pytest.raises(jaxllama.Error, match="Pass --overwrite"):
            convert(source, unasked, to="hf")
        with pytest.raises(RuntimeError, match="stopped"):
            convert(source, root / "out", to="hf", overwrite=True)
        assert model_in(unasked) == model_in(root / "out") == model
        assert os.listdir(root) == ["out"]  # noqa: PTH208


def adapters():
    """They differ in weights, alpha and whether they have a tokenizer."""
    old = read_adapter(DATA / "adapter-v1", CONFIG)
    loras = {name: LowRank(2 * x.a, x.b, 3 * x.scale) for name, x in old.loras.items()}
    new = dataclasses.replace(old, loras=loras)
    return dataclasses.replace(old, tokenizer=jaxllama.load_tokenizer(TINY)), new


def adapter_in(folder):
    adapter = read_adapter(folder, CONFIG)
    return adapter.digest(), (adapter.folder / "tokenizer.json").exists()


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "beside other files"])
def test_an_adapter(can_exchange, shared, tmp_path, monkeypatch):
    (old, new), output = adapters(), tmp_path / "root" / "out"
    write_adapter(old, CONFIG, output, None, overwrite=False)
    if shared:
        (output / "notes.txt").write_text("mine")
        (output / "generation_config.json").write_text("{}")
    kills = left_by_kills(output.parent, lambda: write_adapter(new, CONFIG, output, None, True))
    seen = [adapter_in(root / "out") for root in kills]
    assert_old_then_new(seen, (old.digest(), True), (new.digest(), False))
    # Where it is there, `read_adapter` has read what peft would.
    for_peft = all((root / "out" / "adapter_config.json").exists() for root in kills)
    assert for_peft == (can_exchange and not shared)
    assert len(list(output.parent.rglob("*"))) == 4 + 2 * shared
    for root in kills:
        inner = adapter_folder.current_folder(root / "out")
        assert (inner / "generation_config.json").exists() == shared

    monkeypatch.setattr(peft_format, "write_json", fail)
    for root, adapter in zip(kills, seen, strict=True):
        with pytest.raises(jaxllama.Error, match="overwrite=True"):
            write_adapter(old, CONFIG, root / "out", None, overwrite=False)
        with pytest.raises(RuntimeError, match="stopped"):
            write_adapter(old, CONFIG, root / "out", None, overwrite=True)
        assert adapter_in(root / "out") == adapter
        assert (root / "out" / "adapter_config.json").exists()
        assert (root / "out" / "notes.txt").exists() == shared
        assert (root / "out" / "generation_config.json").exists() == shared


@pytest.mark.parametrize("stored", [None, "adapter-v1", "adapter-v1-manifest"])
def test_a_users_own_tokenizer_files_are_neither_removed_nor_replaced(stored, tmp_path):
    with_tokenizer, plain = adapters()
    if stored:
        shutil.copytree(DATA / stored, tmp_path, dirs_exist_ok=True)
    names = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
    for name in (*names, "generation_config.json"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(jaxllama.Error, match=f"would replace {', '.join(names)} in"):
        write_adapter(with_tokenizer, CONFIG, tmp_path, None, overwrite=bool(stored))
    write_adapter(plain, CONFIG, tmp_path, None, overwrite=bool(stored))
    assert read_adapter(tmp_path, CONFIG).digest() == plain.digest()
    assert {(tmp_path / n).read_text() for n in (*names, "generation_config.json")} == {"mine"}


def test_a_file_is_ours_only_while_the_manifest_lists_it_as_it_is(tmp_path):
    old, new = adapters()
    for overwrite in (False, True):
        write_adapter(old, CONFIG, tmp_path, None, overwrite)
    ours = (tmp_path / "chat_template.jinja").read_text()
    (tmp_path / "chat_template.jinja").write_text("mine")
    write_adapter(new, CONFIG, tmp_path, None, overwrite=True)
    assert (tmp_path / "chat_template.jinja").read_text() == "mine"
    assert not (tmp_path / "tokenizer.json").exists()

    (tmp_path / "chat_template.jinja").write_text(ours)  # the same as ours, but the user's
    for adapter in (old, new):
        write_adapter(adapter, CONFIG, tmp_path, None, overwrite=True)
    assert (tmp_path / "chat_template.jinja").read_text() == ours


def test_an_adapter_that_is_replaced_as_it_is_read_is_not_mixed(tmp_path, monkeypatch):
    (old, new), read_tensors = adapters(), peft_format._read_tensors
    write_adapter(old, CONFIG, tmp_path / "out", None, overwrite=False)

    def replace_and_read(folder):
        write_adapter(new, CONFIG, folder, None, overwrite=True)
        return read_tensors(folder)

    monkeypatch.setattr(peft_format, "_read_tensors", replace_and_read)
    with pytest.raises(jaxllama.Error, match="replaced while"):
        read_adapter(tmp_path / "out", CONFIG)


def test_the_converter_does_not_overwrite_an_adapter(tmp_path):
    folder = shutil.copytree(DATA / "adapter-v1-manifest", tmp_path / "adapter")
    with pytest.raises(jaxllama.Error, match="the converter did not write"):
        convert(TINY, folder, overwrite=True)


@pytest.mark.slow
def test_a_runs_checkpoint(tmp_path):
    run = RunFolder(tmp_path / "root", resume=True)
    with run.claimed({}):
        save(run, 1)
    with pytest.MonkeyPatch.context() as patch:
        # Orbax's threads would change the folder as it is copied, so its work is done beforehand.
        orbax_writer.save_arrays(tmp_path / "arrays", {"w": np.ones((1, 1), np.float32)})
        copy = lambda path, _: shutil.copytree(tmp_path / "arrays", path)  # noqa: E731
        patch.setattr(orbax_writer, "save_arrays", copy)
        kills = left_by_kills(run.path, lambda: save(run, 2))
    assert_old_then_new([saved_step(RunFolder(root, resume=True)) for root in kills], 1, 2)


@pytest.mark.slow
def test_a_runs_model_appears_whole_beside_its_log(tmp_path):
    def write(root):
        with staged_inside(root) as new:
            shutil.copytree(DATA / "converted-v3", new, dirs_exist_ok=True)

    def is_whole(root):
        try:
            return bool(open_checkpoint(root))
        except jaxllama.Error as e:
            assert "unfinished run" in str(e)
            return False

    with RunFolder(tmp_path / "root", resume=True).claimed({}):
        kills = left_by_kills(tmp_path / "root", lambda: write(tmp_path / "root"))
    assert_old_then_new([is_whole(root) for root in kills], False, True)
    for root in kills:  # and the resumed run takes none of what is there for a user's
        write(root)
        assert is_whole(root)
