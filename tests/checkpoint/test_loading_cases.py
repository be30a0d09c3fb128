"""Faults of loading that users of other Llama engines have met."""

import os
import subprocess
import sys

import numpy as np
import pytest
from checkpoint_files import edit_json, random_meta_weights, write_meta
from support import REFERENCE, ROOT, TINY

import jaxllama
from convert import convert

IDS = list(range(3, 23))


def logits(source, mesh="tensor=1", ids=IDS):
    with jaxllama.load(source, dtype="float32", mesh=mesh) as llm:
        return np.asarray(llm.logits(ids))


def test_one_shard_and_two_give_the_same_logits(tmp_path):
    one, two = (write_meta(tmp_path / str(n), random_meta_weights(), n) for n in (1, 2))
    np.testing.assert_array_equal(logits(one), logits(two))


def test_ignoring_clip_qkv_would_miss_the_expected_logits(tmp_path):
    expected = np.load(REFERENCE / "olmo-clipped" / "expected.npz")
    folder = convert(REFERENCE / "olmo-clipped", tmp_path / "out", to="hf")

    def error():
        got = logits(folder, ids=expected["tokens"].tolist())[expected["positions"]]
        return np.abs(got - expected["logits"]).max()

    assert error() < 1e-4
    edit_json(folder / "config.json", clip_qkv=None)
    assert error() > 1e-2


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_an_end_token_from_either_file_stops_the_row(file, tmp_path):
    folder = convert(TINY, tmp_path / "out", to="hf")
    first = int(logits(folder)[-1].argmax())
    edit_json(folder / file, eos_token_id=first if file == "config.json" else [2, first])
    with jaxllama.load(folder, dtype="float32", mesh="tensor=1") as llm:
        completion = llm.generate(IDS, temperature=0, max_gen_len=4)
    assert (completion.tokens, completion.finish_reason) == ([first], "stop")


@pytest.mark.slow
def test_a_converted_folder_opens_on_any_number_of_devices(tmp_path):
    one_device = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=1"}
    command = [sys.executable, "-m", "convert", f"--input={TINY}", f"--output={tmp_path / 'one'}"]
    subprocess.run(command, cwd=ROOT, env=one_device, check=True)
    expected = logits(TINY)
    np.testing.assert_allclose(logits(tmp_path / "one", "tensor=4"), expected, atol=1e-4, rtol=0)
    np.testing.assert_array_equal(logits(convert(TINY, tmp_path / "many")), expected)


@pytest.mark.parametrize(
    ("path", "cause"), [(None, "not a path"), ("/" + "x" * 300, "not exist")], ids=["none", "long"]
)
def test_a_tokenizers_path_that_cannot_be_one_is_refused(path, cause):
    with pytest.raises(jaxllama.Error, match=cause):
        jaxllama.load_tokenizer(path)
