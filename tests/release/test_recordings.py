"""What the quick tests take for transformers' and peft's answers is what they give today."""

import subprocess
import sys

import numpy as np
import pytest
import recording
from support import ROOT, assert_close, users_environment


def flat(folder):
    return {
        (path.name, case, key): value
        for path in folder.iterdir()
        for case, answers in recording.read(path).items()
        for key, value in answers.items()
    }


@pytest.mark.slow
def test_the_script_makes_them_again(tmp_path):
    command = [sys.executable, ROOT / "tests" / "record.py", tmp_path]
    subprocess.run(command, env=users_environment(), check=True)
    made, kept = flat(tmp_path), flat(recording.FOLDER)
    assert made.keys() == kept.keys()
    for place, value in made.items():
        if isinstance(value, np.ndarray):
            # Each processor's float32 sums round in their own way.
            assert_close(kept[place], value, err_msg=str(place))
        else:
            assert kept[place] == value, place
