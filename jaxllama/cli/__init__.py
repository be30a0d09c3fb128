"""The `jaxllama` command. Each subcommand is a module with `define(flags)` and `main(flags)`."""

import importlib
import sys
from typing import NoReturn

from absl.flags import FlagValues

from jaxllama.cli.running import report, report_interruption, report_version, run

COMMANDS = {
    "generate": "Continues a prompt, or a file of prompts.",
    "chat": "Holds a conversation.",
    "serve": "Serves the model to OpenAI's clients.",
    "finetune": "Trains a LoRA adapter on a file of examples.",
    "evaluate": "Measures perplexity, or runs tasks of lm-evaluation-harness.",
    "bench": "Times prefill and decode.",
    "plan": "Lists the meshes on which a model fits.",
    "ngrams": "Builds an n-gram store for superposed decoding.",
    "convert": "Writes a checkpoint as an Orbax folder, or exports it for transformers.",
    "verify": "Compares a model's files with their stored checksums.",
    "info": "Shows versions, devices and the kernels in use.",
}


def main(argv: list[str] | None = None) -> NoReturn:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help"):
        listed = "\n".join(f"  {command:10}{summary}" for command, summary in COMMANDS.items())
        print(f"Usage: jaxllama COMMAND [--help] [--flag=value ...] | --version\n\n{listed}")
        sys.exit(0)
    if name == "--version":
        report_version()
        sys.exit(0)
    if name not in COMMANDS:
        report(f"Error: There is no command {name!r}. Use one of {', '.join(COMMANDS)}.")
        sys.exit(2)
    try:
        command, flags = importlib.import_module(f"jaxllama.cli.{name}"), FlagValues()
        command.define(flags)
    except KeyboardInterrupt:
        sys.exit(report_interruption())
    model = " --model=SOURCE" if "model" in flags else ""
    usage = f"Usage: jaxllama {name}{model} [--flag=value ...]\n\n{COMMANDS[name]}"
    sys.exit(run(command.main, flags, arguments, usage))
