"""A reply's three parts: its reasoning, its text and its calls."""

import collections
from collections.abc import Callable

from jaxllama.chat.notations import ToolCall
from jaxllama.chat.reasoning import ReasoningParser
from jaxllama.chat.tool_calls import CallParser

NO_TOKEN = -1
# Takes a token, its text and whether it is the last, as `StopFilter.push` does.
Filter = Callable[[int, str, bool], str]


class ReplyParser:
    """Calls are read, and stop strings sought, only in what follows the reasoning."""

    def __init__(
        self,
        reasoning: ReasoningParser | None,
        calls: CallParser | None,
        stops: Filter | None = None,
    ) -> None:
        self.thoughts: list[str] = []  # what each push added to the reasoning
        self._reasoning, self._calls, self._stops = reasoning, calls, stops
        self._n_given = self._n_passed = 0  # characters, to the filter and by it
        self._signs: collections.deque[tuple[int, str]] = collections.deque()

    @property
    def reasoning(self) -> str:
        return "".join(self.thoughts)

    @property
    def reasoning_tokens(self) -> int:
        return self._reasoning.n_tokens if self._reasoning else 0

    @property
    def calls(self) -> list[ToolCall]:
        return self._calls.calls if self._calls else []

    def push(self, token: int, text: str, last: bool = False) -> str:
        """Takes a token and the text that it added. Gives the content that is now certain."""
        thought = ""
        if self._reasoning:
            thought, text = self._reasoning.push(token, text, last)
            token = token if self._reasoning.in_answer else NO_TOKEN
        self.thoughts.append(thought)
        self._n_given += len(text)
        if self._calls and (sign := self._calls.sign(token)):
            self._signs.append((self._n_given, sign))
        text = self._stops(token, text, last) if self._stops else text
        return self._calls.push(self._with_signs(text)) if self._calls else text

    def _with_signs(self, passed: str) -> str:
        """A special token keeps its place, though the filter may hold the text before it."""
        signed = ""
        while self._signs and self._signs[0][0] <= self._n_passed + len(passed):
            place, sign = self._signs.popleft()
            signed += passed[: place - self._n_passed] + sign
            passed, self._n_passed = passed[place - self._n_passed :], place
        self._n_passed += len(passed)
        return signed + passed

    def end_turn(self) -> str:
        """After the last push, if the model ended its turn: any answer that it left in its
        reasoning. No call is read from that."""
        text = self._reasoning.answer_inside if self._reasoning else ""
        return self._stops(NO_TOKEN, text, True) if text and self._stops else text

    def finish(self) -> str:
        """The rest of the content. After it, `reasoning` and `calls` are complete."""
        return self.push(NO_TOKEN, "", last=True) + self.end_calls()

    def end_calls(self) -> str:
        """`finish`, for a reply of which nothing more may show."""
        return self._calls.finish() if self._calls else ""
