"""Collects the rules and terminals of a Lark grammar that is being written."""

import re
from collections.abc import Iterable

from jaxllama.errors import SettingError
from jaxllama.structured.compiling import compiled_for_bytes, is_dead_end
from jaxllama.structured.grammar_limits import MOST_GRAMMAR_CHARACTERS, MOST_RULE_LEVELS
from jaxllama.utils.cancellation import check_cancelled

_NAME = re.compile(r"\b[rT]\d+\b")
_STEP_CHARACTERS = 10  # that take about as long to write as a step that writes none


def repeated(item: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"{item}{{{least},{'' if most is None else most}}}"


class LarkWriter:
    """Equal bodies share a name. A terminal is one automaton, and only a rule can recurse."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._spent = 0

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def new_rule(self) -> str:
        """One that `define` fills in later."""
        self._bodies[name := f"r{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, body: str) -> None:
        self.spend(len(body))
        self._bodies[name] = body

    def spend(self, characters: int = _STEP_CHARACTERS) -> None:
        """Bounds the work, since options that are combined multiply."""
        check_cancelled()
        self._spent += characters
        if self._spent > MOST_GRAMMAR_CHARACTERS:
            raise SettingError(
                f"Its grammar is over the limit of {MOST_GRAMMAR_CHARACTERS:,} characters. Combine "
                "fewer options, or shorten it."
            )

    def text(self, start: str) -> str:
        """With the definitions that `start` needs, in the order in which llguidance reads them."""
        lines, path = {"start": start}, [iter(_NAME.findall(start))]
        while path:
            if (name := next(path[-1], None)) is None:
                path.pop()
            elif name not in lines:
                lines[name] = self._bodies[name]
                path.append(iter(_NAME.findall(lines[name])))
            if len(path) > MOST_RULE_LEVELS:
                raise SettingError(
                    f"Its grammar nests past the limit of {MOST_RULE_LEVELS:,} rules. Flatten it."
                )
        return "".join(f"{name}: {body}\n" for name, body in lines.items())

    def can_match(self, terminal: str) -> bool:
        self.spend(len(lark := self.text(terminal)) // 8)
        return not is_dead_end(lark)

    def matching(self, terminal: str, texts: Iterable[str]) -> set[str]:
        start, found = compiled_for_bytes(self.text(terminal)), set()
        for text in texts:
            self.spend()
            state = start.deep_copy()
            if state.consume_tokens(list(text.encode())) and state.is_accepting():
                found.add(text)
        return found

    def _named(self, kind: str, body: str) -> str:
        self.spend()
        if (kind, body) not in self._names:
            self._names[kind, body] = name = f"{kind}{len(self._bodies)}"
            self.define(name, body)
        return self._names[kind, body]
