"""Tokenizes training examples, marks the tokens that the loss covers, and makes padded batches."""

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxllama.chat.chat_format import ChatFormat
from jaxllama.chat.messages import (
    ROLES,
    TOOL_ROLES,
    Message,
    check_messages,
    check_roles,
    checked_tools,
    content_text,
    reasoning_of,
    with_checked_calls,
)
from jaxllama.chat.tool_formats import PLAIN, as_json
from jaxllama.chat.turns import with_prefix, with_results_as_user_text, with_tools_as_text
from jaxllama.data.dataset_formats import (
    EXAMPLE_FORMS,
    MOST_RECORDS,
    SIDES,
    Record,
    as_example,
    is_alpaca,
    without_chat,
)
from jaxllama.errors import PromptError, error_context
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.tokenizer.replies import Row, learnt_turns, rows_with_whole_replies
from jaxllama.utils.arithmetic import ceil_div, round_up
from jaxllama.utils.checks import brief

_NARROWEST = 128  # below this, compiling another width costs more than the padding
# Of the way in which conversations become rows. A run keeps the one that it began with.
DATA_VERSION = 3


@dataclasses.dataclass(frozen=True)
class Example:
    """A row of tokens, or a preference pair: the chosen row, which holds the rejected one."""

    ids: np.ndarray
    loss_mask: np.ndarray  # for each id, whether the loss covers it
    rejected: "Example | None" = None
    reference: float = 0.0  # in a pair, this row's summed log-probability under the reference

    @property
    def rows(self) -> tuple["Example", ...]:
        return (self, self.rejected) if self.rejected else (self,)

    @property
    def length(self) -> int:
        """The tokens of the longest row."""
        return max(len(row.ids) for row in self.rows)


def numbered(examples: Any, noun: str) -> list[tuple[str, Any]]:
    """Each example with a label for errors, such as "Example 3"."""
    if isinstance(examples, str | bytes | os.PathLike | Mapping) or not isinstance(
        examples, Iterable
    ):
        raise PromptError(
            f"{noun}s must come as a list of {EXAMPLE_FORMS}, got {brief(examples)}. "
            "For a file, use `jaxllama finetune --data`."
        )
    examples = list(itertools.islice(examples, MOST_RECORDS + 1))  # an iterator may never end
    if len(examples) > MOST_RECORDS:
        raise PromptError(f"{noun}s are over their limit of {MOST_RECORDS:,}. Give fewer.")
    return [(f"{noun} {i}", example) for i, example in enumerate(examples)]


def encode_all(
    processor: InputProcessor,
    given: list[tuple[str, Any]],
    max_length: int | None,
    version: int = DATA_VERSION,
) -> list[Example]:
    """Tokenizes labelled examples. One is truncated only if `max_length` is given.

    A conversation becomes several if no one row holds all its replies whole.
    """
    longest = max_length or processor.max_seq_len
    examples, kinds = [], dict[str, str]()
    cut, altered, alike, total = [], [], [], 0
    for place, value in given:
        with error_context(place):
            record = as_example(value)
            if is_alpaca(value) and not processor.can_chat:
                record = without_chat(record)
            _check_kind(record, place, kinds)
            encoded, turns = _encode(processor, record, version)
            if (length := max(each.length for each in encoded)) > longest and max_length is None:
                raise PromptError(
                    f"It has {length} tokens, over max_seq_len={longest}. Raise that, or "
                    f"set max_length={longest} to cut such examples short."
                )
        total += len(encoded)
        if _prefers_neither(encoded[0]):
            alike.append(place)
            continue
        altered += [f"{place}, {turn}" for turn in turns]
        for example in encoded:
            if example.length > longest:
                cut.append(place)
            if (kept := _truncated(example, longest)) and not _prefers_neither(kept):
                examples.append(kept)
    if not given:
        raise PromptError(f"There are no examples. Give some, each as {EXAMPLE_FORMS}.")
    if not examples:
        raise PromptError(
            f"No answer begins within {longest} tokens. Raise max_length and max_seq_len."
            if cut
            else "In every pair, chosen and rejected are the same. Give pairs that differ."
        )
    notes = []
    if altered:
        notes.append(
            f"The chat template leaves out a part of {len(altered)} replies or of their prompts, "
            f"such as the system message or the tools (first: {altered[0]}). They are learnt "
            "without it. To learn a reply as it is generated, end an example with it."
        )
    if alike:
        notes.append(
            f"{len(alike)} of {len(given)} pairs were left out, because chosen and rejected are "
            f"the same (first: {alike[0]})."
        )
    if cut:
        lost = total - len(alike) - len(examples)
        notes.append(
            f"{len(cut)} of {total} examples were truncated to {longest} tokens (first: "
            f"{cut[0]})"
            + (f", and {lost} of them left out with nothing to learn" * bool(lost))
            + ". To keep them whole, raise max_length and max_seq_len."
        )
    for note in notes:
        warnings.warn(note, stacklevel=5)
    return examples


def _check_kind(record: Record, place: str, kinds: dict[str, str]) -> None:
    """`kinds` has the first place of each kind so far. Pairs have a loss of their own, and a gap
    in a column of system messages would leave some of them without the chat template."""
    kind = "no preference pair"
    if "chosen" in record:
        kind = f"a pair of {'conversations' if 'messages' in record['chosen'] else 'plain texts'}"
    kinds.setdefault(kind, place)
    if (first := next(iter(kinds))) != kind:
        raise PromptError(
            f"It is {kind}, but {kinds[first]} is {first}. Give all in one form, or train on each "
            "kind in a run of its own."
        )


def _prefers_neither(example: Example) -> bool:
    return example.rejected is not None and np.array_equal(example.ids, example.rejected.ids)


def _truncated(example: Example, longest: int) -> Example | None:
    """Each row ends with its last target within `longest` tokens. None if one has none."""
    rows = []
    for row in example.rows:
        if not len(targets := np.flatnonzero(row.loss_mask[:longest])):
            return None
        rows.append((row.ids[: targets[-1] + 1], row.loss_mask[: targets[-1] + 1]))
    return Example(*rows[0], rejected=Example(*rows[1]) if example.rejected else None)


class _Encoded(NamedTuple):
    ids: list[int]
    spans: list[range]  # of the ids that the loss covers
    altered: list[int]  # the replies that the template writes otherwise than they are generated


def _encode(
    processor: InputProcessor, record: Record, version: int
) -> tuple[list[Example], list[str]]:
    """With the names of its altered replies."""
    if "chosen" not in record:
        rows = _encode_rows(processor, record, version)
        altered = [f"messages[{i}]" for row in rows for i in row.altered]
        return [_row(ids, spans) for ids, spans, _ in rows], altered
    sides = {}
    for side in SIDES:
        with error_context(side):
            sides[side], *others = _encode_rows(processor, record[side], version)
            if others:
                raise PromptError(
                    "The chat template drops the reasoning of a reply before the last, so that "
                    "cannot be scored. End the pair with that reply, or remove its reasoning."
                )
    if "messages" not in record["chosen"]:
        # As in TRL, a token of the prompt that joins either side is scored in both.
        start = min(spans[0].start for _, spans, _ in sides.values())
        for ids, spans, _ in sides.values():
            spans[0] = range(start, len(ids))
    chosen, rejected = (_row(ids, spans) for ids, spans, _ in sides.values())
    altered = [f"{side}, messages[{i}]" for side in SIDES for i in sides[side].altered]
    return [dataclasses.replace(chosen, rejected=rejected)], altered


def _row(ids: list[int], spans: list[range]) -> Example:
    loss_mask = np.zeros(len(ids), bool)
    for span in spans:
        loss_mask[max(span.start, 1) : span.stop] = True
    if not loss_mask.any():
        raise PromptError("There is nothing to learn: no token follows the first.")
    return Example(np.array(ids, np.int32), loss_mask)


def _encode_rows(processor: InputProcessor, record: Record, version: int) -> list[_Encoded]:
    if "messages" not in record:
        ids, first = _encode_text(processor, record)
        return [_ended(processor, _Encoded(ids, [range(first, len(ids))], []))]

    def find(messages: Any) -> Row:
        if version < 3 and not chat.shows_tools:
            return _in_version_2(processor, record, messages)
        return processor.find_replies(record | {"messages": messages})

    messages, chat = _up_to_last_reply(record["messages"]), processor.need_tokenizer().chat_format
    rows = (
        rows_with_whole_replies(find, messages)
        if version > 1
        else [find(_in_version_1(chat, messages))]
    )
    encoded = []
    for ids, replies in rows:
        spans = [reply.span for reply in replies.values()]
        altered = [i for i, reply in replies.items() if reply.lacks_part or reply.is_moved]
        row = _Encoded(ids[: spans[-1].stop], spans, altered)
        encoded.append(row if row.ids[-1] in chat.call_end_ids else _ended(processor, row))
    return encoded


def _in_version_2(processor: InputProcessor, record: Record, messages: Sequence[Message]) -> Row:
    """A format that knows no tools lists them in the user's last turn before each call."""
    toolset = checked_tools(record.get("tools"), record.get("tool_choice"))
    if not toolset or not toolset.shown:
        return processor.find_replies(record | {"messages": messages})
    listed = "\n".join(map(as_json, toolset.allowed.values()))
    request = (
        f"You can call these functions:\n{listed}\n"
        'Reply with one call, as JSON: {"name": its name, "arguments": an object}.'
    )
    turns = with_results_as_user_text(messages)
    users = [i for i, turn in enumerate(turns) if turn["role"] == "user"]
    calls = [i for i, turn in enumerate(turns) if turn.get("tool_calls")]
    asked = {max((i for i in users if i < call), default=None) for call in calls}
    turns = [with_prefix(request, turn) if i in asked else turn for i, turn in enumerate(turns)]
    ids, replies = processor.find_replies(record | {"messages": turns, "tool_choice": "none"})
    return Row(ids, dict(zip(learnt_turns(messages), replies.values(), strict=True)))


def _in_version_1(chat: ChatFormat, messages: Sequence[Message]) -> list[Message]:
    """Plain JSON follows the text beside it. The last reply is written as a past turn, unless it
    is a reasoning model's and has reasoning or no call."""
    turns = list(messages)
    for i, turn in enumerate(turns if chat.tool_formats == (PLAIN,) else ()):
        if turn.get("tool_calls") and (text := content_text(turn)) and not chat.shows_tools:
            (calls,) = with_tools_as_text([with_checked_calls({**turn, "content": ""}, i)], None)
            turns[i] = {**calls, "content": f"{text}\n{calls['content']}"}
    has_calls = turns[-1].get("tool_calls")
    if chat.reasoning and (reasoning_of(turns[-1]) or not has_calls):
        return turns
    role = "tool" if has_calls and chat.is_mistral else "user"
    return [*turns, {"role": role, "content": "?"}]


def _ended(processor: InputProcessor, row: _Encoded) -> _Encoded:
    """With an EOS token to learn."""
    if row.ids[-1] in processor.eos_ids:
        return row
    ids, (*spans, last) = [*row.ids, *processor.eos_ids[:1]], row.spans
    return row._replace(ids=ids, spans=[*spans, range(last.start, len(ids))])


def _encode_text(processor: InputProcessor, record: Record) -> tuple[list[int], int]:
    """The ids, and the index of the first to learn."""
    if "text" in record:
        if not isinstance(text := record["text"], str) or not text.strip():
            raise PromptError(f"text must be a string that is not empty, got {brief(text)}.")
        return processor.encode(text), 1
    for key in ("prompt", "completion"):
        if not isinstance(record[key], str | list | tuple):
            raise PromptError(
                f"{key} must be a string, token ids or messages, got {brief(record[key])}."
            )
    if not len(record["completion"]):
        raise PromptError("The completion is empty. Write one, or remove the example.")
    return processor.join(record["prompt"], record["completion"])


def _up_to_last_reply(messages: Any) -> Any:
    """Later turns teach nothing, and would make some templates drop that reply's reasoning."""
    check_messages(messages, is_finished=True)
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise PromptError("messages has no reply to learn. Add a turn with the role assistant.")
    if not (turns := learnt_turns(messages)):
        raise PromptError("Every reply has weight 0. Give one weight 1, or remove the example.")
    last = turns[-1]
    # No template sees the later turns, so none would notice a misspelt role there.
    check_roles(messages[last:], (*ROLES, *TOOL_ROLES), first=last)
    if not (messages[last].get("tool_calls") or content_text(messages[last]).strip()):
        raise PromptError(f"messages[{last}] is an empty reply. Write one, or remove it.")
    return messages[: last + 1]


class Batch(NamedTuple):
    """-1 is padding in `tokens`, and no loss in `targets`.

    With a `reference`, rows 2i and 2i + 1 are the chosen and the rejected row of pair i.
    """

    tokens: np.ndarray
    targets: np.ndarray
    reference: np.ndarray | None = None  # for each row, as in `Example`


def hold_out(examples: list[Example], count: int, seed: int) -> tuple[list[Example], list[Example]]:
    """Those to train on, and `count` others."""
    held = set(_shuffled(len(examples), seed, 0)[:count].tolist())
    kept = [example for i, example in enumerate(examples) if i not in held]
    return kept, [examples[i] for i in sorted(held)]


def examples_for_step(examples: list[Example], step: int, size: int, seed: int) -> list[Example]:
    """Each pass has its own order, and a batch may span two. `step` counts from 0."""
    places = (divmod(i, len(examples)) for i in range(step * size, (step + 1) * size))
    return [examples[_shuffled(len(examples), seed, 1 + epoch)[i]] for epoch, i in places]


def padded(examples: Sequence[Example], rows: int, longest: int) -> Iterator[Batch]:
    """Batches of `rows` examples, so of twice as many rows for pairs. The longest come first.

    Widths are `longest`, its half, its quarter, etc., so few compile.
    """
    ordered = [examples[i] for i in _longest_first(examples)]
    for group in (ordered[i : i + rows] for i in range(0, len(ordered), rows)):
        height = rows * len(group[0].rows)
        tokens, targets = np.full((2, height, width_for(group[0].length, longest)), -1, np.int32)
        reference = np.zeros(height, np.float32)
        for i, row in enumerate(row for example in group for row in example.rows):
            end = len(row.ids) - 1
            tokens[i, :end] = row.ids[:-1]
            targets[i, :end] = np.where(row.loss_mask, row.ids, -1)[1:]
            reference[i] = row.reference
        yield Batch(tokens, targets, reference if group[0].rejected else None)


def with_references(pairs: Sequence[Example], logprobs: np.ndarray) -> list[Example]:
    """`logprobs` has a value for each row of `padded(pairs, ...)`, batch after batch."""
    scored = list(pairs)
    # The values beyond the last pair are those of padding.
    for i, values in zip(_longest_first(pairs), logprobs.reshape(-1, 2).tolist(), strict=False):
        chosen, rejected = (
            dataclasses.replace(row, reference=value)
            for row, value in zip(pairs[i].rows, values, strict=True)
        )
        scored[i] = dataclasses.replace(chosen, rejected=rejected)
    return scored


def _longest_first(examples: Sequence[Example]) -> list[int]:
    return sorted(range(len(examples)), key=lambda i: -examples[i].length)


def width_for(length: int, longest: int) -> int:
    width = longest - 1
    while ceil_div(width, 2) >= max(length - 1, _NARROWEST):
        width = ceil_div(width, 2)
    return round_up(width, 8)


def count_targets(examples: Sequence[Example]) -> int:
    """What the summed loss is divided by: the target tokens, or the pairs."""
    return sum(1 if example.rejected else int(example.loss_mask.sum()) for example in examples)


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, stream: int) -> np.ndarray:
    # NumPy keeps the raw bits the same from release to release, but not its shuffles.
    return np.argsort(np.random.PCG64([seed, stream]).random_raw(count), kind="stable")
