"""What an adapter's folder says of chats, end tokens and sampling. It wins over the base's."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllama.checkpoint import open_tokenizer
from jaxllama.checkpoint.generation_config import GENERATION_CONFIG, stated_sampling
from jaxllama.config import ModelConfig
from jaxllama.errors import TokenizerError
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.folder import CONFIG
from jaxllama.tokenizer import Tokenizer, load_tokenizer
from jaxllama.tokenizer.hf_settings import gather_settings
from jaxllama.tokenizer.settings import (
    SETTINGS_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    read_template_file,
)
from jaxllama.utils.files import PathLike, as_path, read_json

_TOKENIZER_CONFIG = "tokenizer_config.json"
_NAME_ENDS = (_TOKENIZER_CONFIG, "special_tokens_map.json", GENERATION_CONFIG)


def sampling_with(adapter: Adapter | None, base: Mapping[str, Any]) -> dict[str, Any]:
    own = stated_sampling(adapter.folder) if adapter and adapter.folder else {}
    # The base's `"do_sample": false` would cancel the adapter's temperature.
    return {
        key: x for key, x in base.items() if key != "do_sample" or "temperature" not in own
    } | own


def tokenizer_with(
    adapter: Adapter, base: Tokenizer | None, config: ModelConfig
) -> Tokenizer | None:
    """The adapter's own, or the base's with the settings that the adapter's folder states."""
    if (folder := adapter.folder) is None:
        return base
    if has_vocabulary(adapter):
        own = open_tokenizer(folder, config)
        # Without such a file, its BOS and its end are only guesses.
        is_whole = _holds(folder, _TOKENIZER_CONFIG, SETTINGS_FILE)
        if not base or is_whole or own.vocab_size != base.vocab_size or _renames(own, base):
            if not base or own.settings.chat_template or not base.settings.chat_template:
                return own
            return _changed(own, base.settings.chat_template, base.settings.tool_template)
    if base and _holds(folder, *_NAME_ENDS, TEMPLATE_FILE, TOOL_TEMPLATE_FILE):
        return _overlaid(load_tokenizer(base.vocabulary.path), folder)
    return base


def difference(adapter: Adapter | None, own: Tokenizer, other: Tokenizer) -> str | None:
    """What a model would see or do differently. Trainers save an unchanged tokenizer too."""
    for name in ("chat_template", "tool_template"):
        ours, theirs = (getattr(each.settings, name) for each in (own, other))
        if ours and ours.strip() != (theirs or "").strip():
            return "chat template"
    # A copy of the base's names only the first of its ends.
    if own.eos_ids[:1] not in ((), other.eos_ids[:1]) or set(own.eos_ids) - set(other.eos_ids):
        return "end token"
    if own.encode("") != other.encode(""):
        return "BOS token"
    if adapter and trains_tokens(adapter) and _renames(own, other):
        return "spelling of a token"
    return None


def has_vocabulary(adapter: Adapter) -> bool:
    """A tokenizer in its folder's parent could be anything's."""
    return bool(adapter.folder and _holds(adapter.folder, "tokenizer.json", "tokenizer.model"))


def stands_for_an_adapters(given: PathLike, adapter: Adapter | None) -> bool:
    """Whether a tokenizer that the user passed is in an adapter's folder, or replaces one's."""
    path = as_path(given)
    if _holds(path.parent if path.is_file() else path, CONFIG):
        return True
    names = (*_NAME_ENDS, TEMPLATE_FILE, TOOL_TEMPLATE_FILE, "tokenizer.json", "tokenizer.model")
    return bool(adapter and adapter.folder and _holds(adapter.folder, *names))


def trains_tokens(adapter: Adapter) -> bool:
    return any(name.startswith(("embed", "unembed")) for name in (*adapter.loras, *adapter.saved))


def _holds(folder: Path, *names: str) -> bool:
    return any(os.path.lexists(folder / name) for name in names)


def _renames(own: Tokenizer, base: Tokenizer) -> bool:
    """Fine-tunes of Llama 3 give its reserved tokens new spellings, and so add no row."""
    return any(
        token.id != base.special_ids.get(token.content, base.vocabulary.token_id(token.content))
        for token in own.vocabulary.added.by_id.values()
        # Meta's file and Hugging Face's number the reserved tokens differently.
        if token.id < base.vocab_size and "reserved" not in token.content
    )


def _overlaid(base: Tokenizer, folder: Path) -> Tokenizer:
    stated, old = gather_settings(folder, base.vocabulary), base.settings
    files = [read_json(folder / n, TokenizerError) for n in _NAME_ENDS if _holds(folder, n)]
    ends, named = old.eos_ids, old.named_tokens
    if any(values.get("eos_token") for values in files):
        named = {**named, **{k: x for k, x in stated.named_tokens.items() if k == "eos_token"}}
        ends = (*stated.eos_ids, *ends)
    elif any(values.get("eos_token_id") is not None for values in files):
        guessed = base.vocabulary.defaults.eos_ids
        ends = (*ends, *(token for token in stated.eos_ids if token not in guessed))
    # Meta's chat formats write their control tokens as ids, and recognise none in text.
    keeps_format = old.chat_format and not stated.chat_template
    added = {t.id: t for t in (*(() if keeps_format else stated.added_tokens), *old.added_tokens)}
    tools = stated.tool_template or read_template_file(folder, TOOL_TEMPLATE_FILE)
    return _changed(
        base,
        stated.chat_template or old.chat_template,
        tools or (None if stated.chat_template else old.tool_template),
        eos_ids=tuple(dict.fromkeys(ends)),
        named_tokens=named,
        added_tokens=tuple(added[i] for i in sorted(added)),
    )


def _changed(
    tokenizer: Tokenizer, template: str | None, for_tools: str | None, **changes: Any
) -> Tokenizer:
    """It takes over the vocabulary of `tokenizer`, which must not be used again."""
    settings = dataclasses.replace(
        tokenizer.settings, chat_template=template, tool_template=for_tools, **changes
    )
    if template and settings.chat_format:
        # A template spells out control tokens, so they must be recognised.
        added = settings.added_tokens or tokenizer.vocabulary.control_tokens()
        settings = dataclasses.replace(settings, chat_format=None, added_tokens=added)
    return Tokenizer(tokenizer.vocabulary, settings)
