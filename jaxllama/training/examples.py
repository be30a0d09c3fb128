"""Turns examples into token ids, and marks the tokens that the loss covers."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxllama.engine.prompts import PromptReader
from jaxllama.errors import PromptError, blaming
from jaxllama.training.conversations import encode_conversation

FORMS = '{"text": …}, {"prompt": …, "completion": …} or {"messages": […]}'


@dataclasses.dataclass(frozen=True)
class Example:
    ids: np.ndarray
    taught: np.ndarray  # for each id, whether the loss covers it


def numbered(examples: Any, noun: str) -> list[tuple[str, Any]]:
    if isinstance(examples, str | bytes | os.PathLike | Mapping) or not isinstance(
        examples, Iterable
    ):
        raise PromptError(
            f"{noun}s must come as a list of {FORMS}, got {examples!r:.60}. "
            "For a file, use `jaxllama finetune --data`."
        )
    return [(f"{noun} {i}", example) for i, example in enumerate(examples)]


def encode_all(reader: PromptReader, given: list[tuple[str, Any]], longest: int) -> list[Example]:
    """From each example with its place, for errors. Those that are too long lose their end."""
    examples, cut = [], []
    for place, value in given:
        with blaming(place):
            ids, spans = _encode(reader, value)
            taught = np.zeros(len(ids), bool)
            for span in spans:
                taught[max(span.start, 1) : span.stop] = True
            if not taught.any():
                raise PromptError("There is nothing to learn: no token follows the first.")
        if len(ids) > longest:
            cut.append(place)
        if taught[:longest].any():
            end = np.flatnonzero(taught[:longest])[-1] + 1
            examples.append(Example(np.array(ids[:end], np.int32), taught[:end]))
    if not examples:
        raise PromptError(
            f"No answer begins within {longest} tokens. Raise max_length and max_seq_len."
            if given
            else f"There are no examples. Give some, each as {FORMS}."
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


def _encode(reader: PromptReader, example: Any) -> tuple[list[int], list[range]]:
    if not isinstance(example, Mapping):
        raise PromptError(f"Expected {FORMS}, got {example!r:.60}.")
    # A table of mixed examples has nulls in the columns of the other kinds.
    keys = [k for k in ("text", "prompt", "completion", "messages") if example.get(k) is not None]
    if keys == ["messages"]:
        return encode_conversation(reader, example["messages"])
    if keys == ["text"]:
        if not isinstance(text := example["text"], str) or not text.strip():
            raise PromptError(f"text must be a string that is not empty, got {text!r:.60}.")
        ids, first = reader.encode(text), 1
    elif keys == ["prompt", "completion"]:
        prompt, completion = example["prompt"], example["completion"]
        for key, value in (("prompt", prompt), ("completion", completion)):
            is_list = isinstance(value, list | tuple | np.ndarray)
            if not isinstance(value, str) and (not is_list or any(map(_is_turn, value))):
                raise PromptError(
                    f"{key} must be a string or token ids, got {value!r:.60}. "
                    "A conversation goes under messages."
                )
        if not len(completion):
            raise PromptError("The completion is empty. Write one, or remove the example.")
        ids, first = reader.join(prompt, completion)
    else:
        raise PromptError(f"Expected just one of {FORMS}; the keys here are {list(example)}.")
    if ids[-1] not in reader.eos_ids:
        ids = [*ids, *reader.eos_ids[:1]]
    return ids, [range(first, len(ids))]


def _is_turn(item: Any) -> bool:
    return isinstance(item, Mapping)
