"""Collects the rules of a grammar that jaxllama writes, in llguidance's Lark."""

import re
from collections.abc import Mapping

from jaxllama.structured.constraints import literal
from jaxllama.utils.text import any_of


class Rules:
    """Each method that adds one gives its name. The same rule is added only once."""

    def __init__(self, specials: Mapping[str, int]) -> None:
        self.specials = specials
        self._special = re.compile(f"({any_of(specials).pattern})")
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def add(self, body: str, lazy: bool = False) -> str:
        """A `lazy` rule ends at its first match, and there wins over any that could go on."""
        return self._named("rule", "[lazy]" if lazy else "", body)

    def add_terminal(self, body: str) -> str:
        return self._named("TERMINAL", "", body)

    def reserve(self, kind: str = "rule") -> str:
        """A name for a rule that refers to itself."""
        self._count += 1
        return f"{kind}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def text(self, text: str) -> str:
        """With each special token that it spells as that token."""
        pieces = filter(None, self._special.split(text))
        return " ".join(
            f"<[{self.specials[p]}]>" if p in self.specials else literal(p) for p in pieces
        )

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _named(self, kind: str, attributes: str, body: str) -> str:
        if (key := (kind, attributes, body)) not in self._names:
            self._names[key] = self.reserve(kind)
            self.define(self._names[key] + attributes, body)
        return self._names[key]
