"""What an adapter's folder overrides in its base: the vocabulary, tokenizer and generation config.

These are fixed when a model is loaded, so an adapter that is set later must agree with them.
"""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxllama.checkpoint import open_tokenizer
from jaxllama.checkpoint.config_file import GENERATION_CONFIG, stated_sampling
from jaxllama.checkpoint.sources import written_without_tokenizer
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError, SettingError, TokenizerError
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.folder import CONFIG
from jaxllama.model.lora import LoadedTokens
from jaxllama.sampling.defaults import Defaults
from jaxllama.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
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

_TOKENIZER_CONFIG = "tokenizer_config.json"
_NAME_ENDS = (_TOKENIZER_CONFIG, "special_tokens_map.json", GENERATION_CONFIG)


class Vocabulary(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer | None
    loaded: LoadedTokens


@dataclasses.dataclass(frozen=True)
class _Brought(LoadedTokens):
    """For a model that has its adapter's tokenizer or sampling."""

    base: Tokenizer | None = None
    has_new_tokens: bool = False
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    is_given: bool = False  # `base` was passed as the tokenizer, and stands for an adapter's


def saved_tokenizer(loaded: LoadedTokens) -> Tokenizer | None:
    """The one that goes into the adapter's folder, since the base's would not do."""
    return loaded.base if isinstance(loaded, _Brought) and loaded.is_given else loaded.tokenizer


def generation_config(loaded: LoadedTokens) -> dict[str, Any]:
    """What the adapter's folder must state again. A tokenizer's own files name only one end."""
    ends = tokenizer.eos_ids if (tokenizer := saved_tokenizer(loaded)) else ()
    stated = dict(loaded.sampling) if isinstance(loaded, _Brought) else {}
    return stated | ({"eos_token_id": list(ends)} if len(ends) > 1 else {})


def open_vocabulary(
    base: ModelConfig, folder: Path | None, given: PathLike | None, adapter: Adapter | None
) -> Vocabulary:
    """The base's, from `folder`, unless the adapter changes it. A `given` tokenizer always wins."""
    if folder and given is None and written_without_tokenizer(folder):
        folder = None
    if adapter and adapter.vocab_size not in (None, base.vocab_size):
        return _resized(base, folder, given, adapter)
    tokenizer = _open(folder if given is None else given, base)
    count = min(tokenizer.vocab_size, base.vocab_size) if tokenizer else base.vocab_size
    sampling = sampling_with(adapter, {})
    own, loaded = None, LoadedTokens(base.vocab_size, count)
    if adapter and given is None:
        if _fills_spare_rows(adapter, count, base):
            return _resized(base, folder, given, adapter)
        own = tokenizer_with(adapter, tokenizer, base)
        if own and (not tokenizer or difference(adapter, own, tokenizer)):
            _check_extends(own, tokenizer, adapter.name)
        else:
            own = None
    is_given = given is not None and stands_for_an_adapters(given, adapter)
    if own or sampling or is_given:
        loaded = _Brought(base.vocab_size, count, own, tokenizer, False, sampling, is_given)
    return Vocabulary(base, own or tokenizer, loaded)


def check_swap(config: ModelConfig, loaded: LoadedTokens, adapter: Adapter | None) -> None:
    """A loaded model's rows and tokens cannot change, so the next adapter must suit them."""
    if adapter and adapter.folder is None:  # made for this very model
        return
    is_resized = loaded.base_rows != config.vocab_size
    if is_resized or (isinstance(loaded, _Brought) and loaded.has_new_tokens):
        rows = (config.vocab_size,) if is_resized else (config.vocab_size, None)
        if not (adapter and adapter.vocab_size in rows and _agrees(adapter, loaded.tokenizer)):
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
            f"Load the model again with adapter={adapter.name!r}."
        )


def check_settings(
    current: Vocabulary,
    defaults: Defaults,
    base_sampling: Mapping[str, Any],
    adapter: Adapter | None,
) -> None:
    """Nor can its chat template, its end tokens or its defaults, which running calls share."""
    config, tokenizer, loaded = current
    check_swap(config, loaded, adapter)
    wanted = loaded.base if isinstance(loaded, _Brought) else tokenizer
    if adapter and (own := tokenizer_with(adapter, wanted, config)):
        wanted = own if not wanted or difference(adapter, own, wanted) else wanted
    found = None
    if wanted and tokenizer:
        found = difference(adapter, wanted, tokenizer)
        found = found or difference(None, tokenizer, wanted)
    stated, now = sampling_with(adapter, base_sampling), defaults.effect()
    if not found and Defaults.of(stated, config.vocab_size, defaults.eos_ids).effect() != now:
        found = "generation_config.json"
    if found:
        raise SettingError(
            f"{adapter.name if adapter else 'The base'} has another {found} than the model was "
            f"loaded with, and that cannot change. Load it again with {_argument(adapter)}."
        )


def _argument(adapter: Adapter | None) -> str:
    return f"adapter={adapter.name!r}" if adapter else "no adapter"


def _resized(
    base: ModelConfig, folder: Path | None, given: PathLike | None, adapter: Adapter
) -> Vocabulary:
    rows = adapter.vocab_size or base.vocab_size
    config = dataclasses.replace(base, vocab_size=rows, n_tokens=None)
    bases = load_tokenizer(folder) if given is None and folder and find_tokenizer(folder) else None
    own = _open(given, config) or tokenizer_with(adapter, bases, config)
    if own and bases and has_vocabulary(adapter):
        _check_extends(own, bases, adapter.name)
    elif own and bases and own.vocab_size <= base.vocab_size < rows:
        # The new tokens could never be sampled, though one of them may be what ends a reply.
        raise CheckpointError(
            f"{adapter.name} has {rows} rows for the base's {base.vocab_size}, but no tokenizer. "
            "Pass the tokenizer that it was trained with: the base's, if the new rows only pad."
        )
    own = own or _open(folder, config)  # which says that the base has none
    brought = None if own is bases else own
    sampling = sampling_with(adapter, {})
    return Vocabulary(
        config, own, _Brought(base.vocab_size, rows, brought, bases or own, True, sampling)
    )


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


def _open(path: PathLike | None, config: ModelConfig) -> Tokenizer | None:
    return None if path is None else open_tokenizer(Path(), config, path)


def _tokens_of(adapter: Adapter) -> Tokenizer | None:
    folder = adapter.folder if has_vocabulary(adapter) else None
    return load_tokenizer(folder) if folder else None


def _fills_spare_rows(adapter: Adapter, count: int, config: ModelConfig) -> bool:
    """A padded embedding takes new tokens without growing. Untrained, they are only padding."""
    if not trains_tokens(adapter) or count == config.vocab_size:
        return False
    return (own := _tokens_of(adapter)) is not None and own.vocab_size > count


def _agrees(adapter: Adapter, tokenizer: Tokenizer | None) -> bool:
    def tokens(each: Tokenizer) -> tuple[object, ...]:
        return each.vocab_size, {token.id: token.content for token in each.settings.added_tokens}

    if (own := _tokens_of(adapter)) is None:
        return adapter.vocab_size is not None
    return tokenizer is not None and tokens(own) == tokens(tokenizer)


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
