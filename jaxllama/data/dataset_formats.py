"""Turns a data set's records, such as ShareGPT's and Alpaca's, into our prompts and examples.

A key that could change one is honoured or refused. The functions here take the keys that they
honour out of a copy of the record, and what remains is checked last.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxllama.errors import PromptError
from jaxllama.utils.checks import brief, is_empty

Record = dict[str, Any]

MOST_RECORDS = 10_000_000
EXAMPLE_FORMS = (
    '{"text": …}, {"prompt": …, "completion": …}, {"messages": […]}, {"conversations": […]} or '
    '{"instruction": …, "output": …}'
)
_PROMPT_FORMS = '{"prompt": …}, {"messages": […]}, {"conversations": […]} or {"instruction": …}'

_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}

# Keys that hold, in some common format, a part of what the model is given.
_ASKING = {
    *("prompt", "messages", "conversations", "instruction", "input", "context", "history"),
    *("system", "system_prompt", "system_message", "inputs", "suffix"),
}
_UNSUPPORTED = {
    *("functions", "documents", "chat_template_kwargs"),
    *("image", "image_url", "images", "videos", "audios"),
}
# These matter only to training. Beside a prompt they are a reference answer, or the like.
_ANSWERING = {"completion", "response", "output", "outputs"}
_UNSUPPORTED_IN_TRAINING = {
    *("tools", "template_args", "continue_final_message"),
    *("chosen", "rejected", "input_ids", "loss_mask", "completion_mask"),
}
# An example that has a reply may carry these as notes. Beside a text they may be its other half.
_ASKING_BESIDE_TEXT = {"question", "query"}
_ANSWERING_BESIDE_TEXT = {"answer", "reply", "targets", "solution"}


def as_prompt(record: Any) -> tuple[Record, Record]:
    """`{"prompt": …}` or `{"messages": …}`, and the record's other keys."""
    if not isinstance(record, Mapping):
        raise PromptError(f"expected {_PROMPT_FORMS}, got {brief(record)}.")
    rest = dict(record)
    if _is_conversation(rest, ("prompt",)):
        is_sharegpt = _has(rest, "conversations") and not _has(rest, "messages")
        turns = _take_conversation(rest, with_reply=False)
        if is_sharegpt and isinstance(turns[-1], Mapping) and turns[-1].get("role") == "assistant":
            # The reference answer, which the model must not see.
            rest["reply"] = turns.pop().get("content")
        prompt = {"messages": turns}
    elif rest.get("prompt") is None:
        raise PromptError(f"expected {_PROMPT_FORMS}; the keys here are {_filled_keys(rest)}.")
    elif _has(rest, "system"):  # which implies a chat, as the flag does
        prompt = {"messages": _with_system([_turn("user", rest.pop("prompt"))], rest)}
    else:
        prompt = {"prompt": rest.pop("prompt")}
    _refuse_unsupported(rest, _UNSUPPORTED)
    # A result passes the other keys on, and `context` is a common name for a prompt's own notes.
    _refuse_left_out(rest, prompt, _ASKING - {"context"}, ())
    for key in ("prompt", "messages"):
        if not _has(rest, key):
            rest.pop(key, None)
    return prompt, rest


def as_example(record: Any) -> Record:
    """`{"text": …}`, `{"prompt": …, "completion": …}` or `{"messages": …}`, with its option."""
    if not isinstance(record, Mapping):
        raise PromptError(f"Expected {EXAMPLE_FORMS}, got {brief(record)}.")
    rest, asking, answering = dict(record), _ASKING | {"text"}, _ANSWERING
    _refuse_unsupported(rest, _UNSUPPORTED | _UNSUPPORTED_IN_TRAINING)
    _refuse_weighting(rest)
    if _is_conversation(rest, ("text", "completion")):
        example = {"messages": _take_conversation(rest, with_reply=True)}
    elif _is_set(rest, "prompt") and _is_set(rest, "completion"):
        example = {"prompt": rest.pop("prompt"), "completion": rest.pop("completion")}
    elif _is_set(rest, "text"):
        example = {"text": rest.pop("text")}
        asking, answering = asking | _ASKING_BESIDE_TEXT, answering | _ANSWERING_BESIDE_TEXT
    else:
        raise PromptError(
            f"Expected just one of {EXAMPLE_FORMS}; the keys here are {_filled_keys(rest)}."
        )
    _refuse_left_out(rest, example, asking, answering)
    if _has(rest, "special_in_messages"):
        example["special_in_messages"] = rest["special_in_messages"]
    return example


def is_alpaca(record: Record) -> bool:
    """Whether a record that `as_prompt` or `as_example` takes is read as an instruction."""
    own = ("messages", "conversations", "prompt", "text")
    return _has(record, "instruction") and not any(_has(record, key) for key in own)


def without_chat(shaped: Record) -> Record:
    """An instruction for a base model: a blank line ends each turn before the reply."""
    rest = dict(shaped)
    if "messages" not in rest:
        return rest
    turns = list(rest.pop("messages"))
    if turns[-1]["role"] == "assistant":
        rest["completion"] = turns.pop()["content"]
    return rest | {"prompt": "".join(f"{turn['content']}\n\n" for turn in turns)}


def _has(record: Record, key: str) -> bool:
    return not is_empty(record.get(key))


def _is_set(record: Record, key: str) -> bool:
    """Unlike `_has`, this counts an empty prompt, and an empty text that is to be refused."""
    return _has(record, key) or isinstance(record.get(key), str | list | tuple)


def _filled_keys(record: Record) -> str:
    return f"{[key for key in record if _has(record, key)]!r:.200}"


def _is_conversation(record: Record, own_keys: tuple[str, ...]) -> bool:
    """Our own keys come first: a data set often keeps the parts of its text beside the whole."""
    if _has(record, "messages"):
        return True
    if any(_has(record, key) for key in own_keys):
        return False
    return _has(record, "conversations") or _has(record, "instruction")


def _take_conversation(record: Record, with_reply: bool) -> Any:
    for key in ("messages", "conversations"):
        if _has(record, key):
            turns = record.pop(key)
            if isinstance(turns, list | tuple):
                standard = [_from_sharegpt(turn, f"{key}[{i}]") for i, turn in enumerate(turns)]
                return _with_system(standard, record)
            if key == "conversations":
                raise PromptError(f"conversations must be a list of turns, got {brief(turns)}.")
            return turns  # for the check of messages to refuse
    return _with_system(_take_alpaca(record, with_reply), record)


def _turn(role: str, content: Any) -> Record:
    return {"role": role, "content": content}


def _from_sharegpt(turn: Any, name: str) -> Any:
    if not isinstance(turn, Mapping) or turn.get("role") is not None or "from" not in turn:
        return turn
    role = _SPEAKERS.get(turn["from"].lower()) if isinstance(turn["from"], str) else None
    if role is None:
        raise PromptError(
            f"{name} is from {brief(turn['from'])}, which is no known speaker. Use human, gpt, "
            "system or tool."
        )
    if not isinstance(turn.get("value"), str) or turn.get("content") is not None:
        raise PromptError(f'{name} needs its text under value: {{"from": "human", "value": "Hi"}}.')
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    return others | _turn(role, turn["value"])


def _take_alpaca(record: Record, with_reply: bool) -> list[Record]:
    turns = _take_history(record)
    parts = _take_text(record, "instruction"), _take_text(record, "input", "context")
    turns.append(_turn("user", "\n\n".join(part for part in parts if part)))
    if with_reply:
        if not (reply := _take_text(record, "output", "response")):
            raise PromptError("The instruction has no output. Write one, or remove the example.")
        turns.append(_turn("assistant", reply))
    return turns


def _take_history(record: Record) -> list[Record]:
    history, turns = record.pop("history", None), []
    if is_empty(history):
        return []
    for exchange in history if isinstance(history, list | tuple) else [None]:
        match exchange:
            case [str(question), str(reply)]:
                turns += [_turn("user", question), _turn("assistant", reply)]
            case _:
                raise PromptError(
                    f'history must be a list of ["instruction", "output"], got {brief(history)}.'
                )
    return turns


def _take_text(record: Record, *synonyms: str) -> str:
    for key in synonyms:
        if is_empty(text := record.pop(key, None)):
            continue
        if not isinstance(text, str):
            raise PromptError(f"{key} must be a string, got {brief(text)}. Put it in quotes.")
        return text
    return ""


def _with_system(turns: list[Any], record: Record) -> list[Any]:
    if not (system := _take_text(record, "system", "system_prompt")):
        return turns
    own = [turn for turn in turns if isinstance(turn, Mapping) and turn.get("role") == "system"]
    if not own:
        return [_turn("system", system), *turns]
    if own[0].get("content") != system:
        raise PromptError("'system' differs from the conversation's own system turn. Remove one.")
    return turns


def _among(record: Record, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each key with a value that spells one of `names` in any case, and that name."""
    for key in record:
        name = str(key).strip().lower()
        if name in names and _has(record, key):
            yield key, name


def _refuse_unsupported(record: Record, names: Collection[str]) -> None:
    for key, _ in _among(record, names):
        if isinstance(record[key], str) and record[key] == "[]":  # none, in a column of JSON
            continue
        raise PromptError(
            f"{key!r} is not supported, and would have no effect. Remove it, or rename it if it "
            "is only a note."
        )


def _refuse_weighting(record: Record) -> None:
    """Preference data marks the completions to avoid with a false label."""
    for key, name in _among(record, ("weight", "label", "kto_tag")):
        value = brief(record[key]).strip("' ").lower()
        is_plain = value in ("1", "1.0") if name == "weight" else value != "false"
        is_plain |= name == "label" and _has(record, "text")  # of a classification
        if not is_plain:
            raise PromptError(
                f"{key!r} is {brief(record[key])}, but all examples are learnt alike. Remove the "
                "example, or rename the key if it is only a note."
            )


def _refuse_left_out(
    rest: Record, used: Record, asking: Collection[str], answering: Collection[str]
) -> None:
    if not (unused := list(_among(rest, {*asking, *answering}))):
        return
    text = "\n".join(_texts(list(used.values())))
    words = _words(text)
    for key, name in unused:
        if not _repeats(rest[key], text, words, at_end=name in answering):
            raise PromptError(
                f"{key!r} would be left out beside {' and '.join(map(repr, used))}. Write its "
                "text there, or rename it if it is only a note."
            )


def _repeats(value: Any, text: str, words: str, at_end: bool) -> bool:
    """Whether `text` already holds all that `value` says, in order."""
    parts, start = _texts(value), 0
    for part in map(_words, parts):
        if (found := words.find(part, start)) < 0:
            return False
        start = found + len(part) - 1
    if parts and at_end:
        # A short answer may also be a word of its question. Only its closing may follow a true one.
        after = text.rpartition(parts[-1].strip())[2]
        return not re.sub(r"<[^<>]*>", "", after).strip(". \n\r\t")
    return bool(parts)


def _words(text: str) -> str:
    """With spaces around Latin words and other signs, so that a search finds only whole ones."""
    return " ".join(["", *re.findall(r"[A-Za-z0-9]+|\S", text), ""])


def _texts(value: Any, levels: int = 6) -> list[str]:
    """The texts in a string, a list of turns or a history."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, int | float):
        return [str(value)]
    if isinstance(value, Mapping):
        value = [value.get(key) for key in ("content", "value", "text")]
    if not (levels and isinstance(value, list | tuple)):
        return []
    return [text for item in value for text in _texts(item, levels - 1)]
