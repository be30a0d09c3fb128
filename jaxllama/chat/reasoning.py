"""The marks around what a model thinks, and the parser that keeps it apart from the answer."""

import dataclasses
import enum
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxllama.utils.text import Placeholders, partial_match_length, without_placeholders

# Under a constraint, white space can be part of the answer. So only this many line ends are not.
MAX_LINE_ENDS = 2
SPACE = r"[ \t\r\n]"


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

    def answer_start(self, reply: str) -> int:
        """Where the reasoning ends in a reply with its marks. 0 if the closing is only quoted."""
        before, closing, _ = reply.partition(self.closing)
        is_opened = before.lstrip().startswith(self.opening)
        is_quoted = self.opening in before or before.endswith((" ", "`", '"', "'", "("))
        return len(before + closing) if closing and (is_opened or not is_quoted) else 0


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
    for marks in (_THINK, _MISTRAL):
        if marks.opening in template or marks.closing in template:
            return _GRANITE if marks is _THINK and _GRANITE.answer_opening in template else marks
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
    # Set where a constraint holds all of the answer. It says whether a text is a whole one.
    fits: Callable[[str], bool] | None = None
    follows_result: bool = False  # of a tool


def start_after(marks: ReasoningMarks, prompt_end: str, begun: str = "") -> ReasoningStart:
    """`begun` is the reply so far, with its marks, if the prompt ends with one."""
    begun, prompt_end = begun.lstrip(), prompt_end.rstrip()
    if begun.startswith(marks.opening) and marks.closing not in begun:
        phase = Phase.OPENED if begun.rstrip() == marks.opening else Phase.INSIDE
    elif begun.rstrip().endswith(marks.closing):
        phase = Phase.CLOSED
    elif begun or prompt_end.endswith(marks.closing):
        phase = Phase.ANSWER
    else:
        phase = Phase.OPENED if prompt_end.endswith(marks.opening) else Phase.BEFORE
    return ReasoningStart(marks, phase)


class ReasoningParser:
    """Divides a reply into its reasoning and its answer, as it is generated.

    Reasoning comes first, so a mark that the answer spells is text. The marks, and the white space
    beside them, belong to neither part. `sampling.reasoning_grammar` must agree on where the answer
    begins.
    """

    def __init__(self, start: ReasoningStart, specials: Mapping[str, int]) -> None:
        self.n_tokens = 0  # of the reasoning, with its marks
        self._marks, self._phase, self._fits = start.marks, start.phase, start.fits
        self._follows_result = start.follows_result
        markers = start.marks.opening, start.marks.closing
        self._placeholders = Placeholders(specials, markers)
        self._opening, self._closing = map(self._placeholders.substitute, markers)
        self._special_ids = set(specials.values())
        self._answer_closing = start.marks.answer_closing if self.in_answer else ""
        self._held, self._uncounted = "", 0
        self.reasoning = self._answer = ""  # so far
        self._joint = ""  # between two stretches of reasoning

    @property
    def in_answer(self) -> bool:
        return self._phase is Phase.ANSWER

    @property
    def unclosed_answer(self) -> str:
        """For a turn that its model has ended. After a tool's result, SmolLM3 often opens its
        reasoning, gives the answer there, and never closes it."""
        is_unclosed = self._phase is Phase.INSIDE and not self._answer
        is_answer = is_unclosed and self._follows_result
        return self.reasoning.strip() if is_answer else ""

    def push(self, token: int, text: str, last: bool = False) -> str:
        """Takes a token and the text that it added. Returns the answer that is now certain."""
        n_answer, sign = len(self._answer), self._placeholders.of(token)
        self._held += text
        self._uncounted += 1
        if sign == self._opening and self.in_answer:  # having no text, it is no quotation
            self._read_answer(last=True)
            self._open()
        else:
            self._held += sign
        # No mark that is spelled goes on past a special token.
        is_cut = last or (token in self._special_ids and not sign)
        goes_on = True
        while goes_on and not self.in_answer:
            is_thinking = self._phase in (Phase.OPENED, Phase.INSIDE)
            goes_on = self._read_reasoning(last) if is_thinking else self._read_mark(is_cut)
        if self.in_answer:
            self._read_answer(last, is_cut)
        if self._phase is not Phase.BEFORE:
            self._uncounted = 0
        return without_placeholders(self._answer[n_answer:])

    def _open(self) -> None:
        self._phase, self._joint = Phase.OPENED, "\n" if self.reasoning else ""

    def _read_mark(self, is_cut: bool) -> bool:
        """Before and after the reasoning. Like `_read_reasoning`, it says whether it got on."""
        is_first, tag = self._phase is Phase.BEFORE, self._marks.answer_opening
        # Small models repeat a mark at times.
        gap, marks = f"{SPACE}*", [self._opening, self._closing, tag]
        if self._fits:
            gap = "" if is_first else f"\n{{0,{MAX_LINE_ENDS}}}"
            marks = [self._opening] if is_first else [] if self._answer_closing else [tag]
        rest = re.sub(f"^{gap}", "", self._held)
        if mark := next((mark for mark in marks if mark and rest.startswith(mark)), None):
            self._phase, self._held = Phase.CLOSED, rest.removeprefix(mark)
            if mark == self._opening:
                self._open()
            elif mark == tag:
                self._answer_closing = self._marks.answer_closing
            return True
        if is_cut or (rest and not any(mark.startswith(rest) for mark in marks)):
            self._phase, self._held = Phase.ANSWER, self._held if is_first else rest
        return False

    def _read_reasoning(self, last: bool) -> bool:
        self.n_tokens, self._uncounted = self.n_tokens + self._uncounted, 0
        if self._phase is Phase.OPENED:  # perhaps once more, after a prompt that opened it
            self._held = self._held.lstrip().removeprefix(self._opening).lstrip()
            if self._opening.startswith(self._held) and not last:
                return False
            self._phase = Phase.INSIDE
        thought, closing, rest = self._held.partition(self._closing)
        if closing:
            self._phase, self._held = Phase.ANSWER if self._answer else Phase.CLOSED, rest
            thought = thought.rstrip()
        else:  # A reply that is cut short keeps its last white space, so that it can go on.
            thought = self._take(len(thought) if last else self._before_any(self._closing))
        if thought := without_placeholders(thought):
            self.reasoning, self._joint = self.reasoning + self._joint + thought, ""
        return bool(closing)

    def _read_answer(self, last: bool, is_cut: bool = True) -> None:
        closing, end = self._answer_closing, len(self._held)
        if closing and self._held.rstrip().endswith(closing):  # which counts only at the very end
            before = self._held[: self._held.rindex(closing)]
            if not self._fits:
                end = len(before.rstrip())
            elif not last or self._fits(self._answer + before):
                end = len(before)
        elif closing and not is_cut:
            end = self._before_any(closing)
        self._answer += self._take(end)

    def _before_any(self, mark: str) -> int:
        """Where the held text ends, but for a beginning of `mark` and the white space before it."""
        return len(
            self._held[: len(self._held) - partial_match_length(self._held, [mark])].rstrip()
        )

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
