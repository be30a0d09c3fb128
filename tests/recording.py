"""Answers of transformers and peft that are kept on disk, so that the quick tests need neither."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
from support import ROOT

FOLDER = ROOT / "tests" / "data" / "recorded"
RECORDINGS = {}


def recorded(name, cases):
    """Turns `ask(case, scratch_folder)` into `answers(case)`, which reads what it gave.

    `ask` gives a dict of arrays and of values that JSON can hold. Only record.py calls it.
    """

    def register(ask):
        RECORDINGS[name] = ask, list(cases)
        return lambda case: read(FOLDER / f"{name}.npz")[case]

    return register


@functools.cache
def read(path):
    answers = {}
    with np.load(path) as stored:
        for entry, value in stored.items():
            case, key = entry.split("/")
            is_json = value.dtype.kind == "U"
            answers.setdefault(case, {})[key] = json.loads(value.item()) if is_json else value
    return answers


def write(name, folder):
    (ask, cases), entries = RECORDINGS[name], {}
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            for key, value in ask(case, Path(scratch)).items():
                is_array = isinstance(value, np.ndarray)
                entries[f"{case}/{key}"] = value if is_array else np.array(json.dumps(value))
    np.savez_compressed(folder / f"{name}.npz", **entries)
