"""`make record`: asks transformers and peft again for all that tests/data/recorded holds.

python tests/record.py [FOLDER]
"""

import importlib
import sys
from pathlib import Path

import recording


def record(folder):
    for path in sorted(Path(__file__).parent.rglob("test_*.py")):
        if "@recorded(" in path.read_text():
            sys.path.append(str(path.parent))  # as pytest does
            importlib.import_module(path.stem)
    folder.mkdir(exist_ok=True)
    for name in recording.RECORDINGS:
        recording.write(name, folder)


if __name__ == "__main__":
    record(Path(sys.argv[1]) if sys.argv[1:] else recording.FOLDER)
