"""The interface that SentencePiece, tiktoken and tokenizer.json each implement."""

import abc
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxllama.errors import TokenizerError
from jaxllama.tokenizer.settings import AddedToken, TokenizerSettings
from jaxllama.utils.text import any_of

MID_TEXT = -1  # see `Vocabulary.token_bytes`

Literals = Mapping[int, str]  # names of tokens that must stay text, by their index in the text


class Vocabulary(abc.ABC):
    """One library's mapping between text and ids. Its arguments are already checked."""

    file_name: str
    size: int
    # The settings that hold when no other file lies beside this one.
    defaults: TokenizerSettings
    # Tokens that no text encodes to, by name, unless they are declared as added tokens.
    controls: Mapping[str, int]
    # Set by `configure`.
    added: "AddedTokens"
    # SentencePiece gives a U+FFFD for each byte of a broken character; the others, one in all.
    replaces_each_byte = False

    def __init__(self, data: bytes, path: Path) -> None:
        self.data = data
        self.path = path
        # What tokens have added between two whole characters. The libraries are slow to say.
        self.known_texts: dict[int, str] = {}

    def configure(self, settings: TokenizerSettings) -> None:
        """Takes on the added tokens. Called once, before any encoding."""
        self.added = AddedTokens(settings.added_tokens)
        self.size = max([self.size, *(i + 1 for i in self.added.by_id)])

    @abc.abstractmethod
    def encode(self, text: str, literals: Literals) -> list[int]:
        """Adds neither BOS nor an end token."""

    @abc.abstractmethod
    def token_bytes(self, token: int, before: int | None) -> bytes | None:
        """What `token` adds to the text, or None for a special token.

        Only at the start of a text does that depend on other tokens, because a leading space may
        be dropped there. So `before` is None for the first token, the previous token while the
        text is still empty, and MID_TEXT from then on.
        """

    @abc.abstractmethod
    def token_id(self, content: str) -> int | None: ...

    def built_in_tokens(self) -> Sequence[AddedToken]:
        """The added tokens that the file itself declares."""
        return ()

    def control_tokens(self) -> tuple[AddedToken, ...]:
        return tuple(AddedToken(id=i, content=name) for name, i in self.controls.items())

    def damaged(self, cause: object) -> TokenizerError:
        return TokenizerError(f"{self.path} is damaged or cut short ({cause}). Download it again.")


class AddedTokens:
    """Finds added tokens in text, for the libraries that cannot do so themselves."""

    def __init__(self, tokens: Sequence[AddedToken]) -> None:
        self.by_id = {token.id: token for token in tokens}
        self._by_content = {token.content: token for token in tokens}
        longest_first = sorted(tokens, key=lambda token: -len(token.content))
        each = "|".join(map(_token_pattern, longest_first))
        # The look-ahead is quick, and spares trying each token wherever one might begin.
        self._pattern = re.compile(f"(?={any_of(self._by_content).pattern})(?:{each})")

    def split(self, text: str, literals: Literals) -> Iterator[int | str]:
        """The ids of the added tokens, and the non-empty text around them."""
        start = 0
        for match in self._pattern.finditer(text):
            if match.start() in literals:
                continue
            token = self._by_content[match[0]]
            before = text[start : match.start()]
            if before := before.rstrip() if token.lstrip else before:
                yield before
            yield token.id
            start = match.end()
            while token.rstrip and text[start : start + 1].isspace():
                start += 1
        if text[start:]:
            yield text[start:]


def plausible_ends(named: Sequence[int], bos_id: int | None, own: Sequence[int]) -> list[int]:
    """The end tokens that a config names, less BOS where that stands in for the tokenizer's own.

    The first Llama uploads say that BOS is 0 and the end is 1, where they are 1 and 2.
    """
    if not own or set(named) & set(own):
        return list(named)
    return [token for token in named if token != bos_id]


def _token_pattern(token: AddedToken) -> str:
    literal = re.escape(token.content)
    return rf"(?<!\w){literal}(?!\w)" if token.single_word else literal
