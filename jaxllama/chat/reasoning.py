"""The markers around a model's reasoning, and the reasoning parser."""

import dataclasses
import enum
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxllama.chat.messages import Message, content_text, reasoning_of
from jaxllama.utils.text import Placeholders, partial_match_length, without_placeholders

# A grammar may demand white space, so under one only this many line ends after the reasoning are
# left out of the answer.
MAX_LINE_ENDS = 2
SPACE = r"[ \t\r\n]"


@dataclasses.dataclass(frozen=True)
class ReasoningMarkers:
    opening: str
    closing: str
    padding: str = ""  # inside the two
    gap: str = ""  # before the answer
    answer_opening: str = ""
    answer_closing: str = ""
    switch: str = ""  # the template's variable without which the model is not asked to think

    @property
    def strings(self) -> list[str]:
        markers = self.opening, self.closing, self.answer_opening, self.answer_closing
        return [marker for marker in markers if marker]

    def write(self, reasoning: str, answer: str, continued: bool = False) -> str:
        """A reply as its model writes it. A `continued` one is left open, in either part."""
        if continued and not answer:
            return f"{self.opening}{self.padding}{reasoning}"
        thought = self.padding.join([self.opening, reasoning.strip("\n"), self.closing])
        if answer:
            answer = self.answer_opening + answer + ("" if continued else self.answer_closing)
        return thought + self.gap + answer

    def skipped(self, phase: "Phase") -> str:
        """What leaves the reasoning empty, after a prompt that ends in this phase."""
        opening = self.opening + self.padding if phase is Phase.BEFORE else ""
        return opening + self.padding + self.closing + self.gap

    def begun_reply(self, message: Message) -> str:
        """A message that is to be continued, as its model wrote it. Empty without reasoning."""
        text = content_text(message)
        if reasoning := reasoning_of(message):
            return self.write(reasoning, text, continued=True)
        return text.lstrip() if text.lstrip().startswith(self.opening) else ""

    def answer_start(self, reply: str) -> int:
        """Where the reasoning ends in a reply with its markers. 0 if the closing is only quoted."""
        before, closing, _ = reply.partition(self.closing)
        is_opened = before.lstrip().startswith(self.opening)
        is_quoted = self.opening in before or before.endswith((" ", "`", '"', "'", "("))
        return len(before + closing) if closing and (is_opened or not is_quoted) else 0


_THINK = ReasoningMarkers("<think>", "</think>", padding="\n", gap="\n\n")
_MISTRAL = ReasoningMarkers("[THINK]", "[/THINK]")
_GRANITE = ReasoningMarkers(
    "<think>",
    "</think>",
    answer_opening="<response>",
    answer_closing="</response>",
    switch="thinking",
)


def detect_reasoning_markers(template: str) -> ReasoningMarkers | None:
    if _THINK.opening in template or _THINK.closing in template:
        return _GRANITE if _GRANITE.answer_opening in template else _THINK
    return _MISTRAL if _MISTRAL.opening in template or _MISTRAL.closing in template else None


def effort_args(template: str, markers: ReasoningMarkers | None, effort: str) -> dict[str, Any]:
    """The variables by which this template learns of a `reasoning_effort`."""
    args: dict[str, Any] = {"reasoning_effort": effort}
    if markers:
        args[markers.switch or "enable_thinking"] = effort != "none"
    return {name: value for name, value in args.items() if re.search(rf"\b{name}\b", template)}


class Phase(enum.Enum):
    BEFORE = enum.auto()  # the reply may yet open its reasoning
    OPENED = enum.auto()  # the opening marker is written, and nothing after it
    INSIDE = enum.auto()
    CLOSED = enum.auto()  # the closing marker is written, and no answer yet
    ANSWER = enum.auto()


class ReasoningStart(NamedTuple):
    """The state in which a prompt leaves the reasoning parser."""

    markers: ReasoningMarkers
    phase: Phase
    # Set where a grammar constrains the whole answer. It says whether a text matches in full.
    fits: Callable[[str], bool] | None = None
    follows_result: bool = False  # of a tool


def start_after(markers: ReasoningMarkers, prompt_end: str, begun: str = "") -> ReasoningStart:
    """`begun` is the reply so far, with its markers, if the prompt ends with one."""
    begun, prompt_end = begun.lstrip(), prompt_end.rstrip()
    if begun.startswith(markers.opening) and markers.closing not in begun:
        phase = Phase.OPENED if begun.rstrip() == markers.opening else Phase.INSIDE
    elif begun.rstrip().endswith(markers.closing):
        phase = Phase.CLOSED
    elif begun or prompt_end.endswith(markers.closing):
        phase = Phase.ANSWER
    else:
        phase = Phase.OPENED if prompt_end.endswith(markers.opening) else Phase.BEFORE
    return ReasoningStart(markers, phase)


class ReasoningParser:
    """Divides a reply into its reasoning and its answer, as it is generated.

    Reasoning comes first, so a marker inside the answer is text. The markers, and the white space
    beside them, belong to neither part. `structured.request.after_reasoning` must agree on where
    the answer begins.
    """

    def __init__(self, start: ReasoningStart, special_ids: Mapping[str, int]) -> None:
        self.n_tokens = 0  # of the reasoning, with its markers
        self._markers, self.phase, self._fits = start.markers, start.phase, start.fits
        self._follows_result = start.follows_result
        markers = start.markers.opening, start.markers.closing
        self._placeholders = Placeholders(special_ids, markers)
        self._opening, self._closing = map(self._placeholders.substitute, markers)
        self._special_ids = set(special_ids.values())
        self._answer_closing = start.markers.answer_closing if self.in_answer else ""
        self._held = ""  # text that may yet become a marker
        self._uncounted = 0  # tokens that may yet turn out to be reasoning
        self.reasoning = self._answer = ""  # so far
        self._separator = ""  # between two stretches of reasoning

    @property
    def in_answer(self) -> bool:
        return self.phase is Phase.ANSWER

    @property
    def is_thinking(self) -> bool:
        return self.phase in (Phase.OPENED, Phase.INSIDE)

    @property
    def may_reason(self) -> bool:
        """Now or later. Only a special token can open the reasoning within the answer."""
        return not self.in_answer or self._opening != self._markers.opening

    @property
    def most_tokens(self) -> int:
        """`n_tokens`, if those that are still undecided turn out to open the reasoning."""
        return self.n_tokens + self._uncounted

    @property
    def closing_written(self) -> int:
        """How many characters of the closing marker the reasoning ends with."""
        return partial_match_length(self._held, [self._closing])

    @property
    def unclosed_answer(self) -> str:
        """The reasoning of a finished reply, if it is really the answer. After a tool's result,
        SmolLM3 often opens its reasoning, answers there, and never closes it."""
        is_unclosed = self.phase is Phase.INSIDE and not self._answer
        is_answer = is_unclosed and self._follows_result
        return self.reasoning.strip() if is_answer else ""

    def push(self, token: int, text: str, last: bool = False) -> str:
        """Takes a token and the text that it added. Returns the answer that is now certain."""
        n_answer, placeholder = len(self._answer), self._placeholders.of(token)
        self._held += text
        self._uncounted += 1
        if placeholder == self._opening and self.in_answer:  # a special token is no quotation
            self._read_answer(last=True)
            self._open()
        else:
            self._held += placeholder
        # A marker that is written in ordinary tokens cannot run across a special token.
        is_cut = last or (token in self._special_ids and not placeholder)
        advanced = True
        while advanced and not self.in_answer:
            advanced = self._read_reasoning(last) if self.is_thinking else self._read_marker(is_cut)
        if self.in_answer:
            self._read_answer(last, is_cut)
        if self.phase is not Phase.BEFORE:
            self._uncounted = 0
        return without_placeholders(self._answer[n_answer:])

    def _open(self) -> None:
        self.phase, self._separator = Phase.OPENED, "\n" if self.reasoning else ""

    def _read_marker(self, is_cut: bool) -> bool:
        """Before and after the reasoning. Like `_read_reasoning`, says whether to read on."""
        is_first, tag = self.phase is Phase.BEFORE, self._markers.answer_opening
        # Small models repeat a marker at times.
        gap, markers = f"{SPACE}*", [self._opening, self._closing, tag]
        if self._fits:
            gap = "" if is_first else f"\n{{0,{MAX_LINE_ENDS}}}"
            markers = [self._opening] if is_first else [] if self._answer_closing else [tag]
        rest = re.sub(f"^{gap}", "", self._held)
        if marker := next(filter(rest.startswith, filter(None, markers)), None):
            self.phase, self._held = Phase.CLOSED, rest.removeprefix(marker)
            if marker == self._opening:
                self._open()
            elif marker == tag:
                self._answer_closing = self._markers.answer_closing
            return True
        if is_cut or (rest and not any(marker.startswith(rest) for marker in markers)):
            self.phase, self._held = Phase.ANSWER, self._held if is_first else rest
        return False

    def _read_reasoning(self, last: bool) -> bool:
        self.n_tokens, self._uncounted = self.n_tokens + self._uncounted, 0
        if self.phase is Phase.OPENED:  # perhaps once more, after a prompt that opened it
            self._held = self._held.lstrip().removeprefix(self._opening).lstrip()
            if self._opening.startswith(self._held) and not last:
                return False
            self.phase = Phase.INSIDE
        thought, closing, rest = self._held.partition(self._closing)
        if closing:
            self.phase, self._held = Phase.ANSWER if self._answer else Phase.CLOSED, rest
            thought = thought.rstrip()
        else:  # A reply that is cut short keeps its last white space, so that it can go on.
            thought = self._take(len(thought) if last else self._before_any(self._closing))
        if thought := without_placeholders(thought):
            self.reasoning, self._separator = self.reasoning + self._separator + thought, ""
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

    def _before_any(self, marker: str) -> int:
        """The length of the held text, less a partial `marker` and the white space before it."""
        end = len(self._held) - partial_match_length(self._held, [marker])
        return len(self._held[:end].rstrip())

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken
