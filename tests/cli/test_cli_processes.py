"""The commands as processes: killed, and typed at through a pseudo-terminal."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
import sys
import time

import pytest
from support import ROOT, TINY, load

pytestmark = pytest.mark.slow

MODEL = [f"--model={TINY}", "--mesh=tensor=1", "--dtype=float32", "--ignore_eos", "--seed=3"]
GENERATE = [sys.executable, str(ROOT / "run_generate.py"), *MODEL]
PATIENCE_S = 120


def test_resume_after_a_kill_loses_and_repeats_nothing(tmp_path):
    prompts, output = [f"Prompt {i}" for i in range(200)], tmp_path / "out.jsonl"
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    files = ["--prompts_file=in.txt", "--output_file=out.jsonl"]
    command = [*GENERATE, *files, "--max_seq_len=256", "--max_gen_len=40"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        while process.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert 0 < len(output.read_text().splitlines()) < len(prompts)

    subprocess.run([*command, "--resume"], cwd=tmp_path, check=True, timeout=PATIENCE_S)

    records = map(json.loads, output.read_text().splitlines())
    expected = load().generate(prompts, max_gen_len=40, ignore_eos=True, seed=3)
    assert sorted((r["index"], r["tokens"]) for r in records) == [
        (index, done.tokens) for index, done in enumerate(expected)
    ]


@contextlib.contextmanager
def terminal(command):
    """Gives `answer(keys, pattern)`, which types and then waits for output that matches."""
    ours, theirs = pty.openpty()
    # Only a process's controlling terminal turns Ctrl-C into a signal.
    login = (
        "import os, signal, sys; os.login_tty(0); signal.signal(signal.SIGINT, signal.SIG_DFL); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    process = subprocess.Popen([sys.executable, "-c", login, *command], stdin=theirs, cwd=ROOT)
    os.close(theirs)

    def answer(keys, pattern):
        os.write(ours, keys.encode())
        shown = ""
        while not re.search(pattern, shown, re.DOTALL):
            assert select.select([ours], [], [], PATIENCE_S)[0], shown
            shown += os.read(ours, 4096).decode(errors="replace")
        assert "Traceback" not in shown
        return shown

    try:
        yield answer
        os.write(ours, b"\x04")
        assert process.wait(PATIENCE_S) == 0
    finally:
        process.kill()
        os.close(ours)


def test_the_interactive_loop_outlives_errors_and_ctrl_c():
    with terminal([*GENERATE, "--max_seq_len=2048", "--max_gen_len=2000"]) as answer:
        answer("", "Enter a prompt.*> ")
        answer("🦙" * 600 + "\n", "Error: The prompt has.*> ")
        answer("Once\n", ".{100}")
        answer("\x03", r"Stopped\..*> ")
        answer("Twice\n", "then 2000 at.*Seed 3.*> ")


def test_ctrl_c_stops_a_reply_and_keeps_the_conversation_and_its_cache():
    chat = [sys.executable, "-m", "jaxllama", "chat", *MODEL]
    with terminal(
        [*chat, "--max_seq_len=2048", "--max_length=2000", "--max_gen_len=none"]
    ) as answer:
        answer("", "Ctrl-D leaves.*> ")
        answer("Tell me a long story\n", ".{100}")
        assert "forgotten" not in answer("\x03", r"Stopped.*> ")
        shown = answer("Go on\n", r"Seed 3\..*> ")
    assert int(re.search(r"(\d+) prompt tokens \(\d+ from the cache", shown)[1]) > 70
