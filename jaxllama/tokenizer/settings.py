"""A tokenizer's settings (BOS, end tokens, added tokens, chat template), and their saved form."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, get_args

from jaxllama.errors import TokenizerError
from jaxllama.utils.files import read_json, read_text, write_json

SETTINGS_FILE = "jaxllama_tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"  # where transformers keeps it
VOCAB_FILE, MERGES_FILE = "vocab.json", "merges.txt"
FORMAT_VERSION = 3  # 2 added the values "codellama70b" and "where_missing", and 3 "llama4"

MetaFormat = Literal["llama2", "llama3", "llama4", "codellama70b"]
SpacePrefix = Literal["always", "where_missing", "first", "never"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AddedToken:
    """A token that is recognised by its content, before the vocabulary sees the text."""

    id: int
    content: str
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False

    def __post_init__(self) -> None:
        if not (is_id(self.id) and isinstance(self.content, str) and self.content):
            raise TypeError(f"an added token has id {self.id!r} and content {self.content!r}")
        if not all(isinstance(flag, bool) for flag in self.flags().values()):
            raise TypeError(f"the options of added token {self.id} must be true or false")

    def flags(self) -> dict[str, bool]:
        return {name: getattr(self, name) for name in TOKEN_FLAGS}


TOKEN_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerSettings:
    """The field names are the keys of a stored format: add to them, never rename them."""

    bos_id: int | None = None
    add_bos: bool = False
    eos_ids: tuple[int, ...] = ()
    chat_format: MetaFormat | None = None
    chat_template: str | None = None
    tool_template: str | None = None  # takes its place in a chat with tools
    # The strings that a template sees as `bos_token`, `eos_token` and so on.
    named_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)
    added_tokens: tuple[AddedToken, ...] = ()
    # Which stretches of text between added tokens get SentencePiece's leading space. Only
    # "always" gives one to a stretch that starts with a space already.
    space_prefix: SpacePrefix = "always"

    def __post_init__(self) -> None:
        valid = {
            "bos_id": is_id(self.bos_id) or (self.bos_id is None and not self.add_bos),
            "add_bos": isinstance(self.add_bos, bool),
            "eos_ids": all(map(is_id, self.eos_ids)) and (self.eos_ids or not self.chat_format),
            "chat_format": self.chat_format in (None, *get_args(MetaFormat)),
            "named_tokens": all(isinstance(text, str) for text in self.named_tokens.values()),
            "space_prefix": self.space_prefix in get_args(SpacePrefix),
        }
        for name, is_valid in valid.items():
            if not is_valid:
                raise TypeError(f"{name} cannot be {getattr(self, name)!r}")


def is_id(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


def read_template_file(folder: Path, name: str = TEMPLATE_FILE) -> str | None:
    path = folder / name
    return read_text(path, TokenizerError) if path.exists() else None


def read_settings(folder: Path) -> TokenizerSettings:
    path = folder / SETTINGS_FILE
    stored = read_json(path, TokenizerError)
    template = read_template_file(folder)
    tool_template = read_template_file(folder, TOOL_TEMPLATE_FILE)
    version = stored.pop("format_version", None)
    if is_id(version) and version > FORMAT_VERSION:
        raise TokenizerError(
            f"{path} has format_version {version}, and this jaxllama reads up to "
            f"{FORMAT_VERSION}. Upgrade jaxllama."
        )
    try:
        stored["eos_ids"] = tuple(stored["eos_ids"])
        stored["added_tokens"] = tuple(AddedToken(**token) for token in stored["added_tokens"])
        return TokenizerSettings(**stored, chat_template=template, tool_template=tool_template)
    except (AttributeError, KeyError, TypeError) as e:
        raise TokenizerError(f"{path} is damaged ({e}). Convert the model again.") from None


def write_settings(settings: TokenizerSettings, folder: Path) -> None:
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(settings)}
    write_template_file(stored.pop("chat_template"), folder)
    write_template_file(stored.pop("tool_template"), folder, TOOL_TEMPLATE_FILE)
    write_json(folder / SETTINGS_FILE, stored)


def write_template_file(template: str | None, folder: Path, name: str = TEMPLATE_FILE) -> None:
    if template is not None:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(template.encode())


def prepare_folder(folder: Path) -> None:
    """Makes the folder. Another tokenizer's files in it would silently override the new ones."""
    folder.mkdir(parents=True, exist_ok=True)
    vocabularies = "tokenizer.json", "tokenizer.model"
    for name in (*vocabularies, SETTINGS_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE):
        if (folder / name).exists():
            raise TokenizerError(f"{folder} already holds {name}. Write to another folder.")
