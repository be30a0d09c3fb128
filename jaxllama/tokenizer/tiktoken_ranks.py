"""Llama 3's tiktoken file, which holds neither the split pattern nor the special tokens."""

import binascii
import re
from collections.abc import Iterator
from pathlib import Path

from jaxllama.errors import TokenizerError
from jaxllama.tokenizer.settings import TokenizerSettings
from jaxllama.tokenizer.vocabulary import Literals, Vocabulary
from jaxllama.utils.files import decode_text

SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_RANKS = 128_000
_LLAMA3_FIRST_MERGES = [b"  ", b"    ", b"in", b" t", b" " * 8, b"er"]
_SPECIAL_COUNT = 256
_SPECIAL_NAMES = {
    0: "begin_of_text",
    1: "end_of_text",
    4: "finetune_right_pad_id",
    6: "start_header_id",
    7: "end_header_id",
    8: "eom_id",
    9: "eot_id",
    10: "python_tag",
}
_MAX_CHUNK = 400_000
_MAX_RUN = 25_000
_RUN = re.compile(r"\s+|\S+")


class TiktokenRanks(Vocabulary):
    file_name = "tokenizer.model"

    def __init__(self, data: bytes, path: Path) -> None:
        import tiktoken

        super().__init__(data, path)
        self.tokens = self._parse()
        self.ranks = {token: rank for rank, token in enumerate(self.tokens)}
        self._check()
        self._encoding = tiktoken.Encoding(
            path.name, pat_str=SPLIT_PATTERN, mergeable_ranks=self.ranks, special_tokens={}
        )
        self.size = len(self.tokens) + _SPECIAL_COUNT
        self.controls = {name: len(self.tokens) + i for i, name in enumerate(_special_names())}
        stops = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
        self.defaults = TokenizerSettings(
            bos_id=self.controls["<|begin_of_text|>"],
            add_bos=True,
            eos_ids=tuple(self.controls[name] for name in stops),
            chat_format="llama3",
            named_tokens={"bos_token": "<|begin_of_text|>", "eos_token": stops[0]},
        )

    def _parse(self) -> list[bytes]:
        fields = decode_text(self.data, str(self.path), TokenizerError).split()
        if fields[1::2] != list(map(str, range((len(fields) + 1) // 2))):
            raise self.damaged("its ranks do not count up from 0, one to a line")
        try:
            return [binascii.a2b_base64(field, strict_mode=True) for field in fields[::2]]
        except ValueError:
            raise self.damaged("a token is not base64") from None

    def _check(self) -> None:
        count = len(self.tokens)
        if len(self.ranks) < count or any(bytes([b]) not in self.ranks for b in range(256)):
            raise self.damaged("a token is repeated or a byte has none")
        # Special ids follow the last rank, so a file cut at a line's end would shift them all.
        starts_as_llama3 = self.tokens[256:262] == _LLAMA3_FIRST_MERGES
        if count > _LLAMA3_RANKS or (count < _LLAMA3_RANKS and starts_as_llama3):
            raise TokenizerError(
                f"{self.path} has {count} tokens, but Llama 3's has {_LLAMA3_RANKS}: it is cut "
                "short or belongs to another model. Download it again, or use a tokenizer.json."
            )

    def encode(self, text: str, literals: Literals) -> list[int]:
        ids: list[int] = []
        for part in self.added.split(text, literals):
            if isinstance(part, int):
                ids.append(part)
            else:
                for piece in cut(part):
                    ids += self._encoding.encode_ordinary(piece)
        return ids

    def token_bytes(self, token: int, before: int | None) -> bytes | None:
        if added := self.added.by_id.get(token):
            return None if added.special else added.content.encode()
        return self.tokens[token] if token < len(self.tokens) else None

    def token_id(self, content: str) -> int | None:
        return self.ranks.get(content.encode())


def _special_names() -> Iterator[str]:
    reserved = (f"reserved_special_token_{n}" for n in range(_SPECIAL_COUNT))
    for offset in range(_SPECIAL_COUNT):
        yield f"<|{_SPECIAL_NAMES.get(offset) or next(reserved)}|>"


def cut(text: str) -> Iterator[str]:
    """Cuts long text where Meta does. Uncut, a long run overflows tiktoken's regex engine."""
    for offset in range(0, len(text), _MAX_CHUNK):
        chunk, start = text[offset : offset + _MAX_CHUNK], 0
        if len(chunk) > _MAX_RUN:
            for run in _RUN.finditer(chunk):
                for end in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                    yield chunk[start:end]
                    start = end
        yield chunk[start:]
