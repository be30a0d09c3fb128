"""The marks around what a model thinks, and the parser that keeps it apart from the answer."""

import dataclasses
import enum
import re
from collections.abc import Mapping
from typing import NamedTuple

from jaxllama.tokenizer.vocabulary import begun_length

# Under a constraint, white space can be part of the answer. So only this many line ends are not.
MOST_LINE_ENDS = 2
# A special token has no text. So a lone surrogate stands for it, which no decoded text has.
_OPENING_SIGN, _CLOSING_SIGN = "\ud800", "\ud801"
_WITHOUT_SIGNS = dict.fromkeys(map(ord, (_OPENING_SIGN, _CLOSING_SIGN)))


@dataclasses.dataclass(frozen=True)
class ReasoningMarks:
    opening: str
    closing: str
    padding: str = ""  # inside the two
    gap: str = ""  # before the answer
    answer_opening: str = ""
    answer_closing: str = ""
    switch: str = ""  # the template's variable without which the model is not asked to think

    @property
    def spellings(self) -> list[str]:
        marks = self.opening, self.closing, self.answer_opening, self.answer_closing
        return [mark for mark in marks if mark]

    def write(self, reasoning: str, answer: str, goes_on: bool = False) -> str:
        """A reply as its model writes it. One that `goes_on` stays open, in either part."""
        if goes_on and not answer:
            return f"{self.opening}{self.padding}{reasoning}"
        thought = self.padding.join([self.opening, reasoning.strip("\n"), self.closing])
        if answer:
            answer = self.answer_opening + answer + ("" if goes_on else self.answer_closing)
        return thought + self.gap + answer


_THINK = ReasoningMarks("<think>", "</think>", padding="\n", gap="\n\n")
_MISTRAL = ReasoningMarks("[THINK]", "[/THINK]")
_GRANITE = ReasoningMarks(
    "<think>",
    "</think>",
    answer_opening="<response>",
    answer_closing="</response>",
    switch="thinking",
)


def marks_of(template: str) -> ReasoningMarks | None:
    for marks in (_GRANITE, _THINK, _MISTRAL):
        is_spelled = marks.opening in template or marks.closing in template
        if is_spelled and marks.answer_opening in template:
            return marks
    return None


class Phase(enum.Enum):
    BEFORE = enum.auto()  # the reply may yet open its reasoning
    OPENED = enum.auto()
    INSIDE = enum.auto()
    CLOSED = enum.auto()
    ANSWER = enum.auto()


class ReasoningStart(NamedTuple):
    """Where a prompt leaves its reply."""

    marks: ReasoningMarks
    phase: Phase


def start_after(marks: ReasoningMarks, prompt_end: str, begun: str = "") -> ReasoningStart:
    """`begun` is the reply so far, with its marks, if the prompt ends with one."""
    begun, prompt_end = begun.lstrip(), prompt_end.rstrip()
    if begun.startswith(marks.opening) and marks.closing not in begun:
        phase = Phase.OPENED if begun.rstrip() == marks.opening else Phase.INSIDE
    elif begun or prompt_end.endswith(marks.closing):
        phase = Phase.ANSWER
    else:
        phase = Phase.OPENED if prompt_end.endswith(marks.opening) else Phase.BEFORE
    return ReasoningStart(marks, phase)


class ReasoningParser:
    """Divides a reply into its reasoning and its answer, as it is generated.

    Reasoning comes first, so a mark that the answer spells is text. The marks, and the white space
    beside them, belong to neither part. If the answer `is_constrained`, it is all that follows what
    `sampling.reasoning_grammar` lets come before it.
    """

    def __init__(
        self, start: ReasoningStart, specials: Mapping[str, int], is_constrained: bool = False
    ) -> None:
        self.n_tokens = 0  # of the reasoning, with its marks
        self._marks, self._phase = marks, _ = start
        signs = {marks.opening: _OPENING_SIGN, marks.closing: _CLOSING_SIGN}
        self._opening, self._closing = (s if m in specials else m for m, s in signs.items())
        self._signs = {specials[mark]: sign for mark, sign in signs.items() if mark in specials}
        self._special_ids = set(specials.values())
        self._is_constrained = is_constrained
        space = rf"\n{{0,{MOST_LINE_ENDS}}}" if is_constrained else r"\s*"
        tag = re.escape(marks.answer_opening)
        self._gap = re.compile(rf"{space}({tag}{space})?" if tag else f"{space}()")
        is_in_answer = self._phase is Phase.ANSWER
        self._answer_closing = marks.answer_closing if is_in_answer else ""
        self._has_answered = is_in_answer
        self._held, self._uncounted = "", 0

    @property
    def in_answer(self) -> bool:
        return self._phase is Phase.ANSWER

    def push(self, token: int, text: str, last: bool = False) -> tuple[str, str]:
        """Takes a token and the text that it added. Gives what is now certain of each part."""
        sign = self._signs.get(token, "")
        self._held += text + sign
        self._uncounted += 1
        # No mark that is spelled goes on past a special token.
        is_cut = last or (token in self._special_ids and not sign)
        reasoning = answer = ""
        if sign == _OPENING_SIGN and self._phase in (Phase.CLOSED, Phase.ANSWER):
            # Having no text, it cannot be a quotation.
            answer = self._answer(True) if self.in_answer else ""
            self._phase, self._held = Phase.INSIDE, "\n" if self.n_tokens else ""
        if self._phase is Phase.BEFORE:
            self._open(is_cut)
        if self._phase in (Phase.OPENED, Phase.INSIDE):
            reasoning = self._reasoning(last)
        if self._phase is Phase.CLOSED:
            self._skip_gap(is_cut)
        if self._phase is Phase.ANSWER:
            answer += self._answer(last, is_cut)
        if self._phase is not Phase.BEFORE:
            self._uncounted = 0
        return reasoning.translate(_WITHOUT_SIGNS), answer.translate(_WITHOUT_SIGNS)

    def _open(self, is_cut: bool) -> None:
        begun = self._held if self._is_constrained else self._held.lstrip()
        tag = "" if self._is_constrained else self._marks.answer_opening
        if begun.startswith(self._opening):
            self._phase, self._held = Phase.OPENED, begun.removeprefix(self._opening)
        elif tag and begun.startswith(tag):
            self._phase = Phase.CLOSED
        elif is_cut or not (self._opening.startswith(begun) or tag.startswith(begun)):
            self._phase = Phase.ANSWER

    def _reasoning(self, last: bool) -> str:
        self.n_tokens += self._uncounted
        if self._phase is Phase.OPENED:
            self._held = self._held.lstrip()
            self._phase = Phase.INSIDE if self._held else Phase.OPENED
        thought, closing, rest = self._held.partition(self._closing)
        if closing:
            self._phase, self._held = Phase.ANSWER if self._has_answered else Phase.CLOSED, rest
            return thought.rstrip()
        # A reply that is cut short keeps its last white space, so that it can go on.
        return self._take(len(thought) if last else self._before_any(self._closing))

    def _skip_gap(self, is_cut: bool) -> None:
        gap = self._gap.match(self._held)
        assert gap
        rest = self._held[gap.end() :]
        awaited = "" if gap[1] else self._marks.answer_opening
        if is_cut or not awaited.startswith(rest):
            self._answer_closing = self._marks.answer_closing if gap[1] else ""
            self._phase, self._held = Phase.ANSWER, rest

    def _answer(self, last: bool, is_cut: bool = True) -> str:
        self._has_answered = True
        closing = self._answer_closing
        if closing and self._held.rstrip().endswith(closing):  # which counts only at the very end
            end = self._held.rindex(closing)
            return self._take(end if self._is_constrained else len(self._held[:end].rstrip()))
        return self._take(
            len(self._held) if last or is_cut or not closing else self._before_any(closing)
        )

    def _before_any(self, mark: str) -> int:
        """Where the held text ends, but for a beginning of `mark` and the white space before it."""
        return len(self._held[: len(self._held) - begun_length(self._held, [mark])].rstrip())

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
