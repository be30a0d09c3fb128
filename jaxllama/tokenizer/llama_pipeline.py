"""SentencePiece's handling of spaces, as steps of a tokenizer.json.

Files from 2023 put the leading space in with a normalizer. That also changes the spelling of each
added token marked `normalized`, so that `</s>` is found only after a space, and a comma is decoded
with one. transformers therefore ignores those steps, and builds its own from the config.
"""

import json
from pathlib import Path
from typing import Any

from jaxllama.tokenizer.hf_settings import declared_space_prefix, names_llamas_class
from jaxllama.tokenizer.settings import SpacePrefix
from jaxllama.tokenizer.tokenizer_json import PREPEND_SPACE, TokenizerJson, steps_of
from jaxllama.tokenizer.vocabulary import Vocabulary

_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def metaspace(prefix: SpacePrefix) -> Any:
    from tokenizers import pre_tokenizers

    scheme = "always" if prefix == "where_missing" else prefix
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def sentencepiece_decoder(prefix: SpacePrefix) -> Any:
    from tokenizers import decoders

    strip = [] if prefix == "never" else [decoders.Strip(" ", 1)]
    return decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )


def mend_published(vocabulary: Vocabulary, folder: Path) -> Vocabulary:
    """The vocabulary with the steps that transformers gives it, where that rebuilds them."""
    if not (isinstance(vocabulary, TokenizerJson) and _only_handles_spaces(vocabulary)):
        return vocabulary
    if not names_llamas_class(folder):
        return vocabulary
    adds_space = any(
        step == PREPEND_SPACE or step.get("prepend_scheme") in ("always", "first")
        for step in _space_steps(vocabulary)
    )
    return _rebuilt(vocabulary, declared_space_prefix(folder, adds_space))


def _space_steps(vocabulary: TokenizerJson) -> list[dict[str, Any]]:
    return steps_of(vocabulary.backend.normalizer) + steps_of(vocabulary.backend.pre_tokenizer)


def _only_handles_spaces(vocabulary: TokenizerJson) -> bool:
    """A file with any other step is not Llama's, whatever class its config names."""
    steps = _space_steps(vocabulary)
    return bool(steps) and all(
        step in (PREPEND_SPACE, _REPLACE) or step["type"] == "Metaspace" for step in steps
    )


def _rebuilt(vocabulary: TokenizerJson, prefix: SpacePrefix) -> TokenizerJson:
    steps = {
        "normalizer": None,
        "pre_tokenizer": json.loads(metaspace(prefix).__getstate__()),
        "decoder": json.loads(sentencepiece_decoder(prefix).__getstate__()),
    }
    # Through the text of the file, so that the added tokens are spelled anew, and it saves as is.
    file = json.loads(vocabulary.backend.to_str())
    if all(file[name] == step for name, step in steps.items()):
        return vocabulary
    return TokenizerJson(json.dumps(file | steps, ensure_ascii=False).encode(), vocabulary.path)
