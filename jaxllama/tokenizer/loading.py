"""`load_tokenizer`: finds a model's tokenizer file, and detects its kind from its content."""

import dataclasses
import os
import re
from pathlib import Path

from jaxllama.errors import TokenizerError
from jaxllama.tokenizer.hf_settings import (
    from_vocab_and_merges,
    gather_settings,
    names_qwens_class,
    with_class_steps,
)
from jaxllama.tokenizer.sentencepiece_model import SentencePieceModel
from jaxllama.tokenizer.settings import SETTINGS_FILE, VOCAB_FILE, TokenizerSettings, read_settings
from jaxllama.tokenizer.tiktoken_ranks import TiktokenRanks
from jaxllama.tokenizer.tokenizer import Tokenizer
from jaxllama.tokenizer.tokenizer_json import TokenizerJson
from jaxllama.tokenizer.vocabulary import Vocabulary, plausible_ends
from jaxllama.utils.files import PathLike, as_path, decode_start

_FIX = "Give the path of a tokenizer.model or tokenizer.json as tokenizer= or --tokenizer_path."
_NOT_READ = "Mistral's tekken.json is not read, nor is any vocab.json but Qwen's."


def find_tokenizer(folder: PathLike) -> Path | None:
    """The tokenizer file in `folder`, else the one in its parent, where Meta puts Llama 2's."""
    # Not resolved at first: a link to a model's folder may have the tokenizer beside it.
    folder = Path(os.path.abspath(as_path(folder)))  # noqa: PTH100
    if not folder.is_dir():
        return None
    for place in (folder, folder.parent, folder.resolve().parent):
        # Only tokenizer.json has a fine-tune's added tokens, but Meta's code reads the other.
        names = ["tokenizer.json", "tokenizer.model"]
        if (folder / "params.json").exists() and not (folder / "config.json").exists():
            names.reverse()
        for name in names:
            # A dangling link counts, so that it is reported and not replaced by the parent's file.
            if os.path.lexists(place / name):
                return place / name
        if _is_qwens_vocab(place / VOCAB_FILE):
            return place / VOCAB_FILE
    return None


def _is_qwens_vocab(path: Path) -> bool:
    """Such a file does not say how text is split, so only one whose class is known will do."""
    return path.name == VOCAB_FILE and os.path.lexists(path) and names_qwens_class(path.parent)


def load_tokenizer(path: PathLike) -> Tokenizer:
    """Opens a tokenizer file, or a model's folder, with the settings that lie beside the file."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise TokenizerError(f"{path!r} is not a path. {_FIX}")
    try:
        given = as_path(path)
        file = find_tokenizer(given) if given.is_dir() else given
        if file is None:
            raise TokenizerError(
                f"There is no tokenizer in {given} or in its parent. {_NOT_READ} {_FIX}"
            )
        with file.open("rb") as opened:
            # The kind comes first, so that gigabytes of weights are not read only to be refused.
            start = opened.read(256)
            kind = _kind(start, file)
            data = start + opened.read()
    except (OSError, RuntimeError) as e:
        name, cause = getattr(e, "filename", path), getattr(e, "strerror", e)
        raise TokenizerError(f"Cannot read the tokenizer {name}: {cause}. {_FIX}") from None
    vocabulary = from_vocab_and_merges(file) if _is_qwens_vocab(file) else kind(data, file)
    folder = file.parent
    if (folder / SETTINGS_FILE).exists():
        return _open_saved(folder, vocabulary)
    if isinstance(vocabulary, TokenizerJson):
        vocabulary = with_class_steps(vocabulary, folder)
    return Tokenizer(vocabulary, gather_settings(folder, vocabulary))


def _open_saved(folder: Path, vocabulary: Vocabulary) -> Tokenizer:
    tokenizer = Tokenizer(vocabulary, _corrected(read_settings(folder), vocabulary.defaults))
    settings = tokenizer.settings
    ids_fit = max((settings.bos_id or 0, *settings.eos_ids)) < tokenizer.vocab_size
    if not ids_fit or settings.chat_format not in (None, vocabulary.defaults.chat_format):
        raise TokenizerError(
            f"{folder / SETTINGS_FILE} was written for another tokenizer than {vocabulary.path}. "
            "Convert the model again."
        )
    return tokenizer


def _corrected(saved: TokenizerSettings, own: TokenizerSettings) -> TokenizerSettings:
    """Earlier releases saved what an upload said, also where that is now corrected."""
    if (saved.chat_format, own.chat_format) == ("llama2", "codellama70b"):
        ends = tuple(dict.fromkeys((*saved.eos_ids, *own.eos_ids)))
        return dataclasses.replace(saved, chat_format=own.chat_format, eos_ids=ends)
    ends = tuple(plausible_ends(saved.eos_ids, saved.bos_id, own.eos_ids))
    return dataclasses.replace(saved, eos_ids=ends or own.eos_ids)


def _kind(start: bytes, path: Path) -> type[Vocabulary]:
    text = decode_start(start).lstrip()
    if not start:
        raise TokenizerError(f"{path} is empty. Download it again.")
    if text.startswith("version https://git-lfs"):
        raise TokenizerError(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch the file.")
    if text.startswith("{"):
        others = "tekken.json", VOCAB_FILE, "config.json", "params.json", "_map.json"
        if path.name.endswith(others) and not _is_qwens_vocab(path):
            raise TokenizerError(f"{path} is not a tokenizer that can be used. {_NOT_READ} {_FIX}")
        return TokenizerJson
    if re.match(r"[A-Za-z0-9+/]+=*[ \t]+0\s", text):
        return TiktokenRanks
    if start.startswith(b"\n"):
        return SentencePieceModel
    raise TokenizerError(f"{path} is not a SentencePiece, tiktoken or tokenizer.json file. {_FIX}")
