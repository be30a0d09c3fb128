"""What an adapter's folder overrides in its base: the vocabulary, tokenizer and generation config.

These are fixed when a model is loaded, so an adapter that is set later must agree with them.
"""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllama.checkpoint.config_file import GENERATION_CONFIG, read_generation_config
from jaxllama.checkpoint.readers.base import Reader
from jaxllama.checkpoint.sources import (
    load_checked_tokenizer,
    open_tokenizer,
    written_without_tokenizer,
)
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError, SettingError, TokenizerError
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.folder import CONFIG
from jaxllama.model.lora import LoadedTokens
from jaxllama.tokenizer import Tokenizer, load_tokenizer
from jaxllama.tokenizer.hf_settings import gather_settings
from jaxllama.tokenizer.settings import (
    SETTINGS_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    read_template_file,
)
from jaxllama.tokenizer.vocabulary import MID_TEXT
from jaxllama.utils.files import PathLike, as_path, read_json

_COMPARED_TOKENS = 1000
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")
_EOS_FILES = ("tokenizer_config.json", "special_tokens_map.json", GENERATION_CONFIG)
_SETTINGS_FILES = (*_EOS_FILES, TEMPLATE_FILE, TOOL_TEMPLATE_FILE)


# What a model runs with, once its adapter's overrides are applied.
Vocabulary = tuple[ModelConfig, Tokenizer | None, LoadedTokens]


@dataclasses.dataclass(frozen=True)
class _Overridden(LoadedTokens):
    """For a model that has its adapter's tokenizer or generation config."""

    base: Tokenizer | None = None  # the tokenizer without the adapter's settings
    has_new_tokens: bool = False
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    is_given: bool = False  # the user passed `base` in place of the adapter's tokenizer


def open_vocabulary(
    base: ModelConfig, reader: Reader | None, given: PathLike | None, adapter: Adapter | None
) -> Vocabulary:
    """The base's, from `reader`, unless the adapter changes it. A `given` tokenizer always wins."""
    if given is not None or (reader and written_without_tokenizer(reader.path)):
        reader = None
    if adapter and adapter.vocab_size not in (None, base.vocab_size):
        return _with_new_tokens(base, reader, given, adapter)
    tokenizer = _open(reader.path if reader else given, base)
    count = min(tokenizer.vocab_size, base.vocab_size) if tokenizer else base.vocab_size
    own, loaded = None, LoadedTokens(base.vocab_size, count)
    if adapter and given is None:
        if _fills_spare_rows(adapter, count, base):
            return _with_new_tokens(base, reader, given, adapter)
        if own := _tokenizer_if_changed(adapter, tokenizer, base):
            _check_extends(own, tokenizer, adapter.name)
    sampling = sampling_with(adapter, {})
    is_given = given is not None and _replaces_adapters_tokenizer(given, adapter)
    if own or sampling or is_given:
        loaded = _Overridden(base.vocab_size, count, own, tokenizer, False, sampling, is_given)
    return base, own or tokenizer, loaded


def sampling_with(adapter: Adapter | None, base: Mapping[str, Any]) -> dict[str, Any]:
    """The base's generation config, overridden by the adapter's."""
    own = read_generation_config(adapter.folder) if adapter and adapter.folder else {}
    # The base's `"do_sample": false` would cancel the adapter's temperature.
    return {
        key: x for key, x in base.items() if key != "do_sample" or "temperature" not in own
    } | own


def overrides_to_save(loaded: LoadedTokens) -> tuple[Tokenizer | None, dict[str, Any]]:
    """The tokenizer and the generation config that a saved adapter's folder must hold."""
    if not isinstance(loaded, _Overridden):
        return None, {}
    tokenizer = loaded.base if loaded.is_given else loaded.tokenizer
    ends = tokenizer.eos_ids if tokenizer else ()  # a tokenizer's own files can name only one
    return tokenizer, {**loaded.sampling, **({"eos_token_id": list(ends)} if ends[1:] else {})}


def check_compatible(
    config: ModelConfig, tokenizer: Tokenizer | None, loaded: LoadedTokens, adapter: Adapter | None
) -> None:
    """Refuses to give a loaded model an adapter, or none, that needs other rows or tokens.

    Nor may the chat template or the end tokens change, since running calls share them.
    """
    is_resized = loaded.base_rows != config.vocab_size
    if isinstance(loaded, _Overridden) and loaded.has_new_tokens:
        rows = (config.vocab_size,) if is_resized else (config.vocab_size, None)
        if not (adapter and adapter.vocab_size in rows and _same_tokens(adapter, loaded.tokenizer)):
            raise SettingError(
                "This model has the vocabulary of the adapter that it was loaded with, and takes "
                f"only adapters with the same tokens. Load it again with {_argument(adapter)}."
            )
    elif adapter and (
        adapter.vocab_size not in (config.vocab_size, None)
        or _fills_spare_rows(adapter, loaded.count, config)
    ):
        raise SettingError(
            f"{adapter.name} changes the vocabulary, which a loaded model cannot. "
            f"Load the model again with {_argument(adapter)}."
        )
    base = loaded.base if isinstance(loaded, _Overridden) else tokenizer
    wanted = (adapter and _tokenizer_if_changed(adapter, base, config)) or base
    if wanted and tokenizer:
        # Both ways round, since the adapter may also lack something that the model has.
        change = _difference(adapter, wanted, tokenizer) or _difference(None, tokenizer, wanted)
        if change:
            raise needs_reload(adapter, change)


def needs_reload(adapter: Adapter | None, change: str) -> SettingError:
    return SettingError(
        f"{adapter.name if adapter else 'The base'} has another {change} than the model was "
        f"loaded with, and that cannot change. Load it again with {_argument(adapter)}."
    )


def _argument(adapter: Adapter | None) -> str:
    return f"adapter={adapter.name!r}" if adapter else "no adapter"


def _with_new_tokens(
    base: ModelConfig, reader: Reader | None, given: PathLike | None, adapter: Adapter
) -> Vocabulary:
    rows = adapter.vocab_size or base.vocab_size
    config = dataclasses.replace(base, vocab_size=rows, n_tokens=None)
    original = reader.read_tokenizer() if reader and reader.has_tokenizer() else None
    own = _open(given, config) or _tokenizer_with(adapter, original, config)
    if own and original and _has_vocabulary(adapter):
        _check_extends(own, original, adapter.name)
    elif own and original and own.vocab_size <= base.vocab_size < rows:
        # The new tokens could never be sampled, though one of them may be what ends a reply.
        raise CheckpointError(
            f"{adapter.name} has {rows} rows for the base's {base.vocab_size}, but no tokenizer. "
            "Pass the tokenizer that it was trained with: the base's, if the new rows only pad."
        )
    own = own or _open(reader.path if reader else None, config)  # which says that the base has none
    changed, sampling = None if own is original else own, sampling_with(adapter, {})
    return config, own, _Overridden(base.vocab_size, rows, changed, original or own, True, sampling)


def _open(path: PathLike | None, config: ModelConfig) -> Tokenizer | None:
    return None if path is None else open_tokenizer(path, config)


def _tokenizer_with(
    adapter: Adapter, base: Tokenizer | None, config: ModelConfig
) -> Tokenizer | None:
    """The adapter's own, or the base's with the settings that the adapter's folder states."""
    if (folder := adapter.folder) is None:
        return base
    if _has_vocabulary(adapter):
        own = open_tokenizer(folder, config)
        # Without such a file, nothing states its BOS and EOS tokens.
        is_whole = _holds(folder, "tokenizer_config.json", SETTINGS_FILE)
        if not base or is_whole or own.vocab_size != base.vocab_size or _renames(own, base):
            if not base or own.settings.chat_template or not base.settings.chat_template:
                return own
            return _with_settings(own, base.settings.chat_template, base.settings.tool_template)
    if base and _holds(folder, *_SETTINGS_FILES):
        return _overlaid(load_checked_tokenizer(base.vocabulary.path), folder)
    return base


def _tokenizer_if_changed(
    adapter: Adapter, base: Tokenizer | None, config: ModelConfig
) -> Tokenizer | None:
    """None if the base's would do. Trainers save an unchanged tokenizer with an adapter too."""
    own = _tokenizer_with(adapter, base, config)
    return own if own and (not base or _difference(adapter, own, base)) else None


def _difference(adapter: Adapter | None, own: Tokenizer, other: Tokenizer) -> str | None:
    """What a model would see or do differently with `own` in place of `other`."""
    for name in ("chat_template", "tool_template"):
        ours, theirs = (getattr(each.settings, name) for each in (own, other))
        if ours and ours.strip() != (theirs or "").strip():
            return "chat template"
    # A saved copy of the base's tokenizer names only the first of its EOS tokens.
    if own.eos_ids[:1] not in ((), other.eos_ids[:1]) or set(own.eos_ids) - set(other.eos_ids):
        return "end token"
    if own.encode("") != other.encode(""):
        return "BOS token"
    if adapter and _trains_tokens(adapter) and _renames(own, other):
        return "name for a token"
    return None


def _overlaid(base: Tokenizer, folder: Path) -> Tokenizer:
    """`base` with the templates, end tokens and added tokens that the folder states."""
    stated, old = gather_settings(folder, base.vocabulary), base.settings
    files = [read_json(folder / n, TokenizerError) for n in _EOS_FILES if _holds(folder, n)]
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
    return _with_settings(
        base,
        stated.chat_template or old.chat_template,
        tools or (None if stated.chat_template else old.tool_template),
        eos_ids=tuple(dict.fromkeys(ends)),
        named_tokens=named,
        added_tokens=tuple(added[i] for i in sorted(added)),
    )


def _with_settings(
    tokenizer: Tokenizer, template: str | None, for_tools: str | None, **changes: Any
) -> Tokenizer:
    """The result takes over the vocabulary of `tokenizer`, which must not be used again."""
    settings = dataclasses.replace(
        tokenizer.settings, chat_template=template, tool_template=for_tools, **changes
    )
    return Tokenizer(tokenizer.vocabulary, settings)


def _check_extends(own: Tokenizer, base: Tokenizer | None, name: str) -> None:
    """Models of other families can have layers of the same shapes. A few tokens may be renamed."""
    if base is None:
        return
    count = min(own.vocab_size, base.vocab_size)
    same = [
        own.vocabulary.token_bytes(token, MID_TEXT) == base.vocabulary.token_bytes(token, MID_TEXT)
        for token in range(0, count, 1 + count // _COMPARED_TOKENS)
    ]
    if sum(same) < 0.9 * len(same):
        raise CheckpointError(
            f"{name} has another model's tokenizer: its ids mean other tokens than the base's. "
            "Load the model that it was trained on."
        )


def _renames(own: Tokenizer, base: Tokenizer) -> bool:
    """Fine-tunes of Llama 3 give its reserved tokens new names, and so add no row."""
    return any(
        token.id != base.special_ids.get(token.content, base.vocabulary.token_id(token.content))
        for token in own.vocabulary.added.by_id.values()
        # Meta's file and Hugging Face's number the reserved tokens differently.
        if token.id < base.vocab_size and "reserved" not in token.content
    )


def _fills_spare_rows(adapter: Adapter, count: int, config: ModelConfig) -> bool:
    """A padded embedding takes new tokens without growing. Untrained, they are only padding."""
    if not _trains_tokens(adapter) or count == config.vocab_size:
        return False
    return (own := _own_vocabulary(adapter)) is not None and own.vocab_size > count


def _same_tokens(adapter: Adapter, tokenizer: Tokenizer | None) -> bool:
    def tokens(each: Tokenizer) -> tuple[object, ...]:
        return each.vocab_size, {token.id: token.content for token in each.settings.added_tokens}

    if (own := _own_vocabulary(adapter)) is None:
        return adapter.vocab_size is not None
    return tokenizer is not None and tokens(own) == tokens(tokenizer)


def _own_vocabulary(adapter: Adapter) -> Tokenizer | None:
    return load_tokenizer(adapter.folder) if adapter.folder and _has_vocabulary(adapter) else None


def _has_vocabulary(adapter: Adapter) -> bool:
    """A tokenizer in its folder's parent could be anything's."""
    return _holds(adapter.folder, *_VOCABULARY_FILES)


def _replaces_adapters_tokenizer(given: PathLike, adapter: Adapter | None) -> bool:
    """Whether a tokenizer that the user passed is in an adapter's folder, or replaces one's."""
    path, folder = as_path(given), adapter.folder if adapter else None
    is_beside_one = _holds(path.parent if path.is_file() else path, CONFIG)
    return is_beside_one or _holds(folder, *_SETTINGS_FILES, *_VOCABULARY_FILES)


def _trains_tokens(adapter: Adapter) -> bool:
    return any(name.startswith(("embed", "unembed")) for name in (*adapter.loras, *adapter.saved))


def _holds(folder: Path | None, *names: str) -> bool:
    return folder is not None and any(os.path.lexists(folder / name) for name in names)
