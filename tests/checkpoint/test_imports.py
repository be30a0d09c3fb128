"""What opening a model's files does without."""

import subprocess
import sys

from support import ROOT, TINY


def imported_by(code):
    command = [sys.executable, "-c", f"import sys; {code}; print(*sys.modules)", TINY]
    return set(subprocess.check_output(command, cwd=ROOT, text=True).split())


def test_reading_a_tokenizer_and_a_config_needs_no_jax():
    modules = imported_by(
        "from jaxllama.checkpoint import read_config, read_tokenizer;"
        "read_config(sys.argv[1]); read_tokenizer(sys.argv[1]).encode('a')"
    )
    assert "sentencepiece" in modules
    assert "jax" not in modules


def test_the_converters_help_needs_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "convert", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--quantize" in done.stdout
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "absl.flags" in modules
    assert "jax" not in modules
