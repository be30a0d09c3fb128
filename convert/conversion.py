"""One conversion, from the checks to the rename."""

import os
from pathlib import Path

from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.config_file import stated_sampling
from jaxllama.checkpoint.lazy import resize_vocabulary
from jaxllama.checkpoint.quantizer import check_quantize, quantize_checkpoint
from jaxllama.checkpoint.writers import folder as model_folder
from jaxllama.checkpoint.writers.folder import FORMATS, Contents
from jaxllama.errors import SettingError
from jaxllama.lora.adapter import merge
from jaxllama.lora.overrides import open_vocabulary, sampling_with
from jaxllama.lora.peft_format import read_adapter
from jaxllama.utils.files import PathLike, as_path

from . import verification
from .casting import DTYPES, cast_floats


def convert(
    source: PathLike,
    output: PathLike,
    *,
    to: str = "orbax",
    dtype: str | None = None,
    quantize: str | None = None,
    adapter: PathLike | None = None,
    tokenizer_path: PathLike | None = None,
    verify: bool = False,
    overwrite: bool = False,
    revision: str | None = None,
    cache_dir: PathLike | None = None,
) -> Path:
    """Writes `source` to the folder `output`, which appears whole or not at all."""
    if to not in FORMATS:
        raise SettingError(f"--to must be one of {', '.join(FORMATS)}, got {to!r}.")
    if dtype is not None and dtype not in DTYPES:
        raise SettingError(f"--dtype must be one of {', '.join(DTYPES)}, got {dtype!r}.")
    check_quantize(quantize)
    if quantize and to == "hf":
        raise SettingError(
            f"transformers cannot read what --quantize={quantize} writes, so it does not go with "
            "--to=hf. Leave one of them out."
        )
    output = _real_path(output)
    inputs = [_real_path(path) for path in (source, adapter, tokenizer_path, cache_dir) if path]
    # Checked once before any download, and again when the input's folder is known.
    model_folder.check_output(output, overwrite, filter(os.path.exists, inputs))
    checkpoint = open_checkpoint(source, revision=revision, cache_dir=cache_dir)
    model_folder.check_output(output, overwrite, _linked_from(checkpoint.folder, output))
    lora = None if adapter is None else read_adapter(adapter, checkpoint.config)
    config, tokenizer, _ = open_vocabulary(
        checkpoint.config, checkpoint.folder, tokenizer_path, lora
    )
    if lora:
        checkpoint = resize_vocabulary(checkpoint, config)
        checkpoint = merge(checkpoint, lora, DTYPES[dtype] if dtype else None)
    checkpoint = quantize_checkpoint(checkpoint, quantize)
    if dtype is not None:
        checkpoint = cast_floats(checkpoint, DTYPES[dtype])
    sampling = sampling_with(lora, stated_sampling(checkpoint.folder))
    contents = Contents(checkpoint, tokenizer, to, sampling)

    with model_folder.staged(output, contents.size, overwrite) as folder:
        if verify:
            verification.check_checklist(checkpoint.folder)
        contents.write(folder, "Converting")
        if verify:
            verification.compare(checkpoint, folder)
    return output


def _real_path(path: PathLike) -> Path:
    return Path(os.path.realpath(as_path(path)))


def _linked_from(folder: Path, output: Path) -> list[Path]:
    """A folder and whatever its links point to, which could be files inside the output."""
    links = (_real_path(path) for path in folder.iterdir() if path.is_symlink())
    return [folder, *(link for link in links if link != output)]
