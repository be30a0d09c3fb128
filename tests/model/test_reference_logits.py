"""Logits against those that the original code gave."""

import numpy as np
import pytest
from support import REFERENCE, assert_close, load, slow

from convert import convert


def check(name, source, mesh, **settings):
    expected = np.load(REFERENCE / name / "expected.npz")
    with load(source, mesh=mesh, **settings) as llm:
        logits = llm.logits(expected["tokens"])
    assert logits.dtype == np.float32
    assert_close(logits[expected["positions"]], expected["logits"])


@pytest.mark.parametrize("name", ["meta-llama1", "meta-llama2", "meta-llama31"])
def test_meta_directly_and_converted_on_any_number_of_devices(name, tmp_path):
    for source in (REFERENCE / name, convert(REFERENCE / name, tmp_path / "converted")):
        for devices in (1, 2, 4, 8):
            check(name, source, f"tensor={devices}")


@pytest.mark.parametrize("mesh", ["tensor=1", slow("stage=3,tensor=2"), slow("stage=2,tensor=3")])
def test_llama_4(mesh):
    # The folder has no tokenizer.
    check("meta-llama4", REFERENCE / "meta-llama4", mesh, tokenizer=REFERENCE / "olmo-tied")


@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize("name", ["olmo-tied", "olmo-clipped"])
def test_olmo(name, devices):
    check(name, REFERENCE / name, f"tensor={devices}")
