"""Runs each page's `python` and `sh` blocks, and checks its links. `bash` blocks are not run."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, TINY, run_command, users_environment, with_devices

import jaxllama
from jaxllama.cli import COMMANDS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def run(command, folder, **variables):
    done = subprocess.run(
        command,
        cwd=folder,
        env=users_environment() | variables,
        input="Hello\n",
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def folder(tmp_path):
    """With the files that the examples expect their reader to have."""
    shutil.copytree(TINY, tmp_path / "llama-2-7b")
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hello", "max_gen_len": 4}\n')
    (tmp_path / "corpus.txt").write_text("Thank you for your order.\nThank you for coming.\n" * 9)
    (tmp_path / "train.jsonl").write_text('{"prompt": "Hi", "completion": " there"}\n' * 4)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if blocks(p, "(?:python|sh)")], ids=lambda page: page.stem
)
def test_a_pages_examples_run(page, folder):
    # The tiny model stands in for the real one on the command line, where each start compiles.
    script = re.sub(r"HuggingFaceTB/\S+", "llama-2-7b", "".join(blocks(page, "sh")))
    for command in (
        [sys.executable, "-c", "".join(blocks(page, "python"))],
        ["bash", "-ec", script],
    ):
        run(command, folder, XLA_FLAGS=with_devices(1))


@pytest.mark.slow
def test_the_readme_teaches_a_format_that_a_new_process_shows(folder):
    report = "import json; print(json.dumps(record.held_out_losses))"
    out = run([sys.executable, "-c", "".join([*blocks(PAGES[0], "python"), report])], folder)
    first, *_, last = json.loads(out.splitlines()[-1])
    assert "Paris" in out
    assert last <= first / 2
    answer = run(["bash", "-ec", "".join(blocks(PAGES[0], "sh"))], folder)
    assert re.search(r"<sum>\d+</sum>", answer)


def test_the_changelog_begins_with_this_release():
    assert re.findall(r"^## (.*)", CHANGELOG.read_text(), re.M)[0] == jaxllama.__version__


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.stem)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
    for name in re.findall(r"(?:^|`)make ([a-z0-9-]+)", text, re.M):
        assert f"\n{name}:" in (ROOT / "Makefile").read_text()


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs" / "python.md").read_text()
    methods = [name for name in vars(jaxllama.LLM) if not name.startswith("_")]
    assert [
        name for name in (*jaxllama.__all__, *methods) if not re.search(rf"`[\w.]*\b{name}\b", text)
    ] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_a_commands_own_flags_without_starting_jax(command):
    code = f"""
import atexit, sys
atexit.register(lambda: print(sorted({{"jax", "torch", "lm_eval"}} & sys.modules.keys())))
from jaxllama.cli import main
main([{command!r}, "--help"])
"""
    out = run([sys.executable, "-c", code], ROOT)
    assert out.endswith("[]\n")
    assert ("--save_every" in out) == (command == "finetune")
    assert "--logtostderr" not in out


@pytest.mark.parametrize("arguments", [["--help"], ["generate", "--help"]])
def test_help_ends_quietly_when_its_reader_has_gone(capsys, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert run_command(capsys, *arguments) == (141, "", "")


def test_version_and_info(capsys, monkeypatch):
    assert run_command(capsys, "--version")[:2] == (0, f"jaxllama {jaxllama.__version__}\n")
    monkeypatch.setenv("JAXLLAMA_CPU_KERNELS", "portable")
    status, out, _ = run_command(capsys, "info")
    assert (status, f"jaxllama {jaxllama.__version__}" in out) == (0, True)
    assert ("C++ (portable)" in out) == (" x cpu" in out)
