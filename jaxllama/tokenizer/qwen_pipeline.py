"""Qwen's splitting of text, as steps of a tokenizer.json.

transformers' class for Qwen takes only the tokens and the merges from the files, and builds these
steps around them. So it needs no tokenizer.json, and many fine-tunes were saved without one.
"""

import json
from pathlib import Path
from typing import Any

from jaxllama.errors import TokenizerError
from jaxllama.tokenizer.hf_settings import declared_space_prefix, names_qwens_class
from jaxllama.tokenizer.settings import MERGES_FILE
from jaxllama.tokenizer.tokenizer_json import TokenizerJson, steps_of
from jaxllama.tokenizer.vocabulary import Vocabulary
from jaxllama.utils.files import read_json, read_text

_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NFC = {"type": "NFC"}
_SPLIT = {"type": "Split", "pattern": {"Regex": _PATTERN}, "behavior": "Isolated", "invert": False}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}


def has_qwens_steps(backend: Any) -> bool:
    # Offsets do not change the ids, and uploads differ in them.
    splitting = [step | {"trim_offsets": True} for step in steps_of(backend.pre_tokenizer)]
    return (
        steps_of(backend.normalizer) == [_NFC]
        and splitting == [_SPLIT | {"trim_offsets": True}, _BYTES]
        and not getattr(backend.model, "ignore_merges", True)
    )


def with_qwens_steps(vocabulary: Vocabulary, folder: Path) -> Vocabulary:
    """The vocabulary with the steps that transformers gives it, where that rebuilds them."""
    if not (isinstance(vocabulary, TokenizerJson) and names_qwens_class(folder)):
        return vocabulary
    backend = vocabulary.backend
    # A file that is not byte-level is not Qwen's, whatever class its config names.
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps_of(backend.pre_tokenizer))
    if not is_byte_level or (has_qwens_steps(backend) and not _adds_space(folder)):
        return vocabulary
    return _built(json.loads(backend.to_str()), vocabulary.path)


def from_vocab_and_merges(path: Path) -> Vocabulary:
    lines = read_text(path.with_name(MERGES_FILE), TokenizerError).splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    model = {"type": "BPE", "vocab": read_json(path, TokenizerError), "merges": merges}
    return _built({"model": model}, path)


def _adds_space(folder: Path) -> bool:
    return declared_space_prefix(folder, adds_space=False) != "never"


def _built(file: dict[str, Any], path: Path) -> TokenizerJson:
    splitting = [_SPLIT, _BYTES | {"add_prefix_space": _adds_space(path.parent)}]
    steps = {
        "normalizer": _NFC,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitting},
        "model": file["model"] | {"ignore_merges": False},
        "decoder": _BYTES,
    }
    return TokenizerJson(json.dumps(file | steps, ensure_ascii=False).encode(), path)
