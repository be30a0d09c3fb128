"""The converter's command line."""

import sys

from absl import flags

from jaxllama.cli.running import report_interruption, run
from jaxllama.errors import SettingError
from jaxllama.utils.interrupts import uninterrupted

USAGE = """Converts a checkpoint to an Orbax folder, or exports it for transformers.

    python -m convert --input=SOURCE --output=FOLDER [--to=hf] [--quantize=int4] [--verify]"""


def main(argv: list[str] | None = None) -> int:
    try:
        # Importing takes seconds, and NumPy would report a Ctrl-C as a broken installation.
        with uninterrupted():
            values = _define_flags()
    except KeyboardInterrupt:
        return report_interruption()
    return run(_convert, values, sys.argv[1:] if argv is None else argv, USAGE)


def _define_flags() -> flags.FlagValues:
    from jaxllama import quantization
    from jaxllama.checkpoint.writers.folder import FORMATS

    from .casting import DTYPES

    values = flags.FlagValues()
    for name, text in {
        "input": "A Meta, Hugging Face or converted folder, a hub id or a preset.",
        "output": "The folder to write.",
        "adapter": "A PEFT LoRA folder to merge into the weights.",
        "tokenizer_path": "By default, the tokenizer in the input folder or its parent.",
        "revision": "The branch, tag or commit of a hub id.",
        "cache_dir": "Where hub downloads are kept.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values=values)
    flags.DEFINE_enum("to", "orbax", FORMATS, "The format to write.", flag_values=values)
    flags.DEFINE_enum("dtype", None, list(DTYPES), "By default, the input's.", flag_values=values)
    names = list(quantization.FORMATS)
    flags.DEFINE_enum("quantize", None, names, "Packs the matrices.", flag_values=values)
    for name, text in {
        "verify": "Check the input's checklist.chk, then compare the output with the input.",
        "overwrite": "Replace the output of an earlier conversion.",
    }.items():
        flags.DEFINE_bool(name, False, text, flag_values=values)
    return values


def _convert(values: flags.FlagValues) -> None:
    from .conversion import convert

    for name in ("input", "output"):
        if not values[name].value:
            raise SettingError(f"--{name} is missing. Pass --input=SOURCE --output=FOLDER.")
    folder = convert(
        values.input,
        values.output,
        to=values.to,
        dtype=values.dtype,
        quantize=values.quantize,
        adapter=values.adapter,
        tokenizer_path=values.tokenizer_path,
        verify=values.verify,
        overwrite=values.overwrite,
        revision=values.revision,
        cache_dir=values.cache_dir,
    )
    print(f"Wrote{' and verified' if values.verify else ''} {folder}")
