"""Tokenizes training examples, marks the tokens that the loss covers, and makes padded batches."""

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxllama.data.dataset_formats import (
    EXAMPLE_FORMS,
    MOST_RECORDS,
    as_example,
    is_alpaca,
    without_chat,
)
from jaxllama.errors import PromptError, error_context
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.training.conversations import Encoded, encode_conversation
from jaxllama.utils.arithmetic import ceil_div, round_up
from jaxllama.utils.checks import brief

_NARROWEST = 128  # below this, compiling another width costs more than the padding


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
    processor: InputProcessor, given: list[tuple[str, Any]], max_length: int | None
) -> list[Example]:
    """Tokenizes labelled examples. One is truncated only if `max_length` is given."""
    longest = max_length or processor.max_seq_len
    examples, cut, shortened = [], [], []
    for place, value in given:
        with error_context(place):
            example = as_example(value)
            if is_alpaca(value) and not processor.can_chat:
                example = without_chat(example)
            ids, spans, replies = _encode(processor, example)
            loss_mask = np.zeros(len(ids), bool)
            for span in spans:
                loss_mask[max(span.start, 1) : span.stop] = True
            if not loss_mask.any():
                raise PromptError("There is nothing to learn: no token follows the first.")
            if max_length is None and loss_mask[longest:].any():
                raise PromptError(
                    f"It has {len(ids)} tokens, over max_seq_len={longest}. Raise that, or set "
                    f"max_length={longest} to cut such examples short."
                )
        shortened += [f"{place}, messages[{i}]" for i in replies]
        if loss_mask[longest:].any():
            cut.append(place)
        if loss_mask[:longest].any():
            end = np.flatnonzero(loss_mask[:longest])[-1] + 1
            examples.append(Example(np.array(ids[:end], np.int32), loss_mask[:end]))
    if not examples:
        raise PromptError(
            f"No answer begins within {longest} tokens. Raise max_length and max_seq_len."
            if given
            else f"There are no examples. Give some, each as {EXAMPLE_FORMS}."
        )
    if shortened:
        warnings.warn(
            f"The chat template leaves out a part of {len(shortened)} replies, such as a <think> "
            f"block (first: {shortened[0]}). That part is not learnt. To keep it, give those "
            "examples as prompt and completion.",
            stacklevel=5,
        )
    if cut:
        lost = len(given) - len(examples)
        warnings.warn(
            f"{len(cut)} of {len(given)} examples were truncated to {longest} tokens (first: "
            f"{cut[0]})"
            + (f", and {lost} of them left out for lack of any answer" * bool(lost))
            + ". To keep them whole, raise max_length and max_seq_len.",
            stacklevel=5,
        )
    return examples


def _encode(processor: InputProcessor, example: dict[str, Any]) -> Encoded:
    if "messages" in example:
        special = example.get("special_in_messages", False)
        return encode_conversation(processor, example["messages"], special)
    if "text" in example:
        if not isinstance(text := example["text"], str) or not text.strip():
            raise PromptError(f"text must be a string that is not empty, got {brief(text)}.")
        ids, first = processor.encode(text), 1
    else:
        prompt, completion = example["prompt"], example["completion"]
        for key, value in (("prompt", prompt), ("completion", completion)):
            is_list = isinstance(value, list | tuple | np.ndarray)
            if not isinstance(value, str) and (not is_list or any(map(_is_turn, value))):
                raise PromptError(
                    f"{key} must be a string or token ids, got {brief(value)}. "
                    "A conversation goes under messages."
                )
        if not len(completion):
            raise PromptError("The completion is empty. Write one, or remove the example.")
        ids, first = processor.join(prompt, completion)
    if ids[-1] not in processor.eos_ids:
        ids = [*ids, *processor.eos_ids[:1]]
    return Encoded(ids, [range(first, len(ids))], shortened=[])


def _is_turn(item: Any) -> bool:
    return isinstance(item, Mapping)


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
