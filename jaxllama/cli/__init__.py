"""The `jaxllama` command. Each subcommand is a module with `define(flags)` and `main(flags)`.

This one parses the flags, runs it, and turns a user's mistake into one line and an exit status.
"""

import errno
import importlib
import os
import re
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from absl import flags as absl_flags

import jaxllama
from jaxllama.cli.terminal import report
from jaxllama.distributed import hosts
from jaxllama.errors import Error
from jaxllama.utils.interrupts import repeat_lost_interrupts, uninterrupted

COMMANDS = {
    "generate": "Continues a prompt, or a file of prompts.",
    "chat": "Holds a conversation.",
    "serve": "Serves the model to OpenAI's clients.",
    "finetune": "Trains a LoRA adapter, or every weight, on a file of examples.",
    "evaluate": "Measures perplexity, or runs tasks of lm-evaluation-harness.",
    "bench": "Times prefill and decode, or the throughput and latency of many requests.",
    "plan": "Lists the meshes on which a model fits.",
    "ngrams": "Builds an n-gram store for superposed decoding.",
    "convert": "Writes a checkpoint as an Orbax folder, or exports it for transformers.",
    "verify": "Compares a model's files with their stored checksums.",
    "info": "Shows versions, devices and the kernels in use.",
}
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: list[str] | None = None) -> NoReturn:
    arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    sys.exit(run(lambda: _dispatch(*arguments)))


def _dispatch(name: str, *arguments: str) -> None:
    if name in ("-h", "--help", "help"):
        listed = "\n".join(f"  {command:10}{summary}" for command, summary in COMMANDS.items())
        print(f"Usage: jaxllama COMMAND [--help] [--flag=value ...] | --version\n\n{listed}")
        return
    if "--version" in (name, *arguments):
        print(f"jaxllama {jaxllama.__version__}")
        return
    if name not in COMMANDS:
        raise absl_flags.Error(f"There is no command {name!r}. Use one of {', '.join(COMMANDS)}")
    # NumPy would report a Ctrl-C during its import as a broken installation.
    with uninterrupted():
        command, flags = importlib.import_module(f"jaxllama.cli.{name}"), absl_flags.FlagValues()
        command.define(flags)
    if {"-h", "--help", "--helpshort", "--helpfull"} & set(arguments):
        model = " --model=SOURCE" if "model" in flags else ""
        usage = f"Usage: jaxllama {name}{model} [--flag=value ...]"
        print(usage, COMMANDS[name], _describe(flags), sep="\n\n")
        return
    _, *strays = flags([name, *arguments])
    if strays:
        raise absl_flags.Error(f"Unexpected argument {strays[0]!r}: write --name=value")
    command.main(flags)


def run(work: Callable[[], None]) -> int:
    """Calls `work`, reports its warnings and errors, and returns the status to exit with."""
    try:
        with repeat_lost_interrupts(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: report(f"Warning: {message}")
            # Each turn of a conversation that is cut short should say so, not just the first.
            warnings.filterwarnings("always", "The output was cut short")
            work()
        sys.stdout.flush()
    except absl_flags.Error as e:
        return _fail(f"Error: {str(e).rstrip('.')}. See --help.", 2)
    except BrokenPipeError:
        _drop_unwritable_output()  # the reader has gone, as `head` does
        return _fail(None, 141)
    except OSError as e:
        _drop_unwritable_output()
        if e.errno in _NO_ROOM and e.filename is None:  # the writers of files name their own
            advice = "Make room for it, or send it elsewhere."
            return _fail(f"Error: Cannot write the output: {e.strerror}. {advice}", 1)
        return _fail(f"Error: {e}", 1)
    except Error as e:
        return _fail(f"Error: {e}", 1)
    except Exception as e:
        if hosts.count() == 1:
            raise
        if re.search(r"gloo|nccl|UNAVAILABLE|CANCELLED|coordination service", str(e), re.I):
            cause = str(e).partition("\n")[0]
            return _fail(f"Error: Lost contact with another process. See its log. ({cause})", 1)
        return _fail(traceback.format_exc(), 1)
    except KeyboardInterrupt:
        # A terminal has just shown ^C, and has not ended that line.
        report("\nInterrupted." if sys.stderr.isatty() else "Interrupted.")
        return 130
    return 0


def _drop_unwritable_output() -> None:
    """Or Python would complain again when it flushes at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str | None, status: int) -> int:
    if hosts.count() == 1:
        if message:
            report(message)
        return status
    if message:
        print(f"Process {hosts.index()}: {message}", file=sys.__stderr__, flush=True)
    # The others get a moment to give their own account before they lose their coordinator. An
    # ordinary exit would wait for them, while they wait for this process.
    time.sleep(1)
    os._exit(status)


def _describe(flags: absl_flags.FlagValues) -> str:
    lines = []
    for name in flags:
        flag = flags[name]
        default = "" if flag.default in (None, []) else f" (default: {flag.default_as_str})"
        text = flag.help.replace(";\n    repeat this option to specify a list of values", "")
        lines += [f"  --{name}", absl_flags.text_wrap(text + default, 100, indent=" " * 6)]
    return "\n".join(lines)
