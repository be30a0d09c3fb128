"""Turns a data set's records, such as ShareGPT's and Alpaca's, into our prompts and examples.

A key that could change one is honoured or refused. The functions here take the keys that they
honour out of a copy of the record, and what remains is checked last.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxllama.data.tool_columns import as_call_turn, as_list, from_json, with_tools
from jaxllama.errors import PromptError
from jaxllama.utils.checks import brief, is_empty

Record = dict[str, Any]

MOST_RECORDS = 10_000_000
EXAMPLE_FORMS = (
    '{"text": …}, {"prompt": …, "completion": …}, {"messages": […]}, {"conversations": […]}, '
    '{"instruction": …, "output": …} or {"prompt": …, "chosen": …, "rejected": …}'
)
SIDES = ("chosen", "rejected")
_PROMPT_FORMS = '{"prompt": …}, {"messages": […]}, {"conversations": […]} or {"instruction": …}'

_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
    "function_call": "assistant",
}

# Keys that hold, in some common format, a part of what the model is given.
_ASKING = {
    *("prompt", "messages", "conversations", "instruction", "input", "context", "history"),
    *("system", "system_prompt", "system_message", "inputs", "suffix"),
}
_UNSUPPORTED = {"functions", "documents", "image", "image_url", "images", "videos", "audios"}
_TEMPLATE_KEYS = ("chat_template_kwargs", "template_args")
# These matter only to training. Beside a prompt they are a reference answer, or the like.
_ANSWERING = {"completion", "response", "output", "outputs"}
_UNSUPPORTED_IN_TRAINING = {
    *("continue_final_message", "adapter_name"),
    *("input_ids", "loss_mask", "completion_mask"),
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
    _refuse_unsupported(rest, {*_UNSUPPORTED, "chat_template_kwargs"})
    # A result passes the other keys on, and `context` is a common name for a prompt's own notes.
    _refuse_left_out(rest, prompt, _ASKING - {"context"}, ())
    for key in ("prompt", "messages"):
        if not _has(rest, key):
            rest.pop(key, None)
    return prompt, rest


def as_example(record: Any) -> Record:
    """`{"text": …}`, `{"prompt": …, "completion": …}`, or `{"messages": …}` with the options of
    its chat. A preference pair has one of the last two under each of `SIDES`."""
    if not isinstance(record, Mapping):
        raise PromptError(f"Expected {EXAMPLE_FORMS}, got {brief(record)}.")
    rest, asking, answering = _with_lists(record), _ASKING | {"text"}, _ANSWERING
    _refuse_unsupported(rest, _UNSUPPORTED | _UNSUPPORTED_IN_TRAINING)
    if any(_has(rest, side) for side in SIDES):
        return _as_pair(rest)
    _refuse_weighting(rest)
    if _is_conversation(rest, ("text", "completion")):
        example = {"messages": _take_conversation(rest, with_reply=True)}
    elif _is_set(rest, "prompt") and _is_set(rest, "completion"):
        if _is_turns(rest["prompt"]) or _is_turns(rest["completion"]):
            reply = _as_turns(rest.pop("completion"), "completion", "assistant")
            example = _after_prompt(_with_system(_take_prompt(rest), rest), reply, "completion")
        else:
            example = {"prompt": rest.pop("prompt"), "completion": rest.pop("completion")}
    elif _is_set(rest, "text"):
        example = {"text": rest.pop("text")}
        asking, answering = asking | _ASKING_BESIDE_TEXT, answering | _ANSWERING_BESIDE_TEXT
    elif any(side in rest for side in SIDES):
        return _as_pair(rest)  # which names the empty side
    else:
        raise PromptError(
            f"Expected just one of {EXAMPLE_FORMS}; the keys here are {_filled_keys(rest)}."
        )
    _refuse_left_out(rest, example, asking, answering)
    return _with_chat_options(example, rest)


def _with_chat_options(example: Record, record: Record) -> Record:
    rest = dict(record)
    if "messages" in example:
        example = example | with_tools(example["messages"], rest.pop("tools", None))
        if key := next((key for key in _TEMPLATE_KEYS if _has(rest, key)), None):
            if not isinstance(given := from_json(rest.pop(key), key), Mapping):
                raise PromptError(f"{key} must be an object of variables, got {brief(given)}.")
            example["template_args"] = {k: value for k, value in given.items() if value is not None}
        if _has(rest, "special_in_messages"):
            example["special_in_messages"] = rest["special_in_messages"]
    _refuse_unsupported(rest, {"tools", *_TEMPLATE_KEYS, *SIDES})
    return example


def _as_pair(rest: Record) -> Record:
    """From any of TRL's forms, or from LLaMA-Factory's, which has Alpaca's or ShareGPT's prompt."""
    for key, _ in _among(rest, ("label", "kto_tag")):
        raise PromptError(
            f"{key!r} has no meaning beside chosen and rejected, and KTO is not supported. Put the "
            "better side under chosen, and rename the key if it is only a note."
        )
    _refuse_weighting(rest)
    sides = {side: _take_side(rest, side) for side in SIDES}
    kinds = [_kind(value) for value in sides.values()]
    if kinds[0] != kinds[1]:
        raise PromptError(
            f"chosen is {kinds[0]}, but rejected is {kinds[1]}. Give both in one form."
        )
    # As beside a prompt, a system message implies a chat. Some records may have an empty one.
    is_chat = _is_turns(sides["chosen"]) or _is_turns(rest.get("prompt"))
    is_chat |= _is_conversation(rest, ("prompt",)) or _is_set(rest, "system")
    pair = _take_chat_pair(rest, sides) if is_chat else _take_text_pair(rest, sides)
    used = {side: list(own.values()) for side, own in pair.items()}
    _refuse_left_out(rest, used, _ASKING | _ASKING_BESIDE_TEXT, ())
    return {side: _with_chat_options(own, rest) for side, own in pair.items()}


def _take_side(record: Record, side: str) -> Any:
    value = record.pop(side, None)
    if is_empty(value):
        raise PromptError(
            f"{side} is {'missing' if value is None else 'empty'}, but a pair needs both chosen "
            "and rejected. Write it, or remove the example."
        )
    if not isinstance(value, str | list | tuple | Mapping):
        raise PromptError(
            f"{side} must be a string, token ids or a list of messages, got {brief(value)}."
        )
    return value


def _kind(side: Any) -> str:
    return "a string" if isinstance(side, str) else "messages" if _is_turns(side) else "token ids"


def _take_text_pair(record: Record, sides: Record) -> Record:
    if _is_set(record, "prompt"):
        prompt = record.pop("prompt")
        return {side: {"prompt": prompt, "completion": own} for side, own in sides.items()}
    chosen, length = sides["chosen"], _shared_prompt(*sides.values())
    if chosen[:length][-1:] == " ":  # it is a part of the next word's token
        length -= 1
    if not length:
        raise _no_prompt(sides)
    return {s: {"prompt": own[:length], "completion": own[length:]} for s, own in sides.items()}


def _take_chat_pair(record: Record, sides: Record) -> Record:
    turns = {side: _as_turns(own, side, "assistant") for side, own in sides.items()}
    chosen, prompt = turns["chosen"], []
    # Whole conversations hold their prompt, and the record's own must then be a copy of it.
    if chosen[0].get("role") == "assistant" and turns["rejected"][0].get("role") == "assistant":
        prompt = _take_prompt(record)
    length = _shared_prompt(*turns.values())
    if not (prompt := prompt + chosen[:length]):
        raise _no_prompt({side: own[0] for side, own in turns.items()})
    if any(own[length].get("role") != "assistant" for own in turns.values()):
        raise PromptError(
            f"chosen[{length}] and rejected[{length}] must both be the assistant's: a pair is two "
            "replies to one prompt. Mend it, or remove the example."
        )
    prompt = _with_system(prompt, record)
    return {side: _after_prompt(prompt, own[length:], side) for side, own in turns.items()}


def _no_prompt(sides: Record) -> PromptError:
    return PromptError(
        f"There is no prompt in common: chosen begins with {brief(sides['chosen'])}, and rejected "
        f"with {brief(sides['rejected'])}. Give it under prompt, or begin both with it."
    )


def _shared_prompt(chosen: Any, rejected: Any) -> int:
    """How many characters, ids or turns both begin with. Each side keeps at least its last."""
    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _take_prompt(record: Record) -> list[Record]:
    turns = []
    if _has(record, "prompt"):
        turns = _as_turns(record.pop("prompt"), "prompt", "user")
    elif _is_conversation(record, ()):
        turns = _as_turns(_take_conversation(record, with_reply=False), "messages", "user")
    if turns and turns[-1].get("role") == "assistant":
        raise PromptError(
            "The prompt ends with a turn of the assistant's, so two would follow each other. "
            "Remove it, or join its text to the reply."
        )
    return turns


def _after_prompt(prompt: list[Record], turns: list[Record], name: str) -> Record:
    """The conversation, in which the loss covers no reply of the prompt."""
    if not any(turn.get("role") == "assistant" for turn in turns):
        raise PromptError(f"{name} has no reply to learn. Add a turn with the role assistant.")
    given = [turn | {"weight": 0} if turn.get("role") == "assistant" else turn for turn in prompt]
    return {"messages": given + turns}


def _is_turns(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, Mapping) for item in items)


def _as_turns(value: Any, name: str, role: str) -> list[Record]:
    """A string is one turn, of `role`."""
    if isinstance(value, str):
        return [_turn(role, value)]
    turns = [value] if isinstance(value, Mapping) else value
    if not (_is_turns(turns) and all(isinstance(turn, Mapping) for turn in turns)):
        raise PromptError(
            f"In a conversation, {name} must be a string or a list of messages, got {brief(value)}."
        )
    standard = (_from_sharegpt(turn, f"{name}[{i}]") for i, turn in enumerate(turns))
    # Columns differ in their null keys, and their turns are compared.
    return [{key: x for key, x in turn.items() if x is not None} for turn in standard]


def is_alpaca(record: Record) -> bool:
    """Whether a record that `as_prompt` or `as_example` takes is read as an instruction."""
    own = ("messages", "conversations", "prompt", "text")
    return _has(record, "instruction") and not any(_has(record, key) for key in own)


def without_chat(shaped: Record) -> Record:
    """An instruction for a base model: a blank line ends each turn before the reply."""
    if "chosen" in shaped:
        return {side: without_chat(shaped[side]) for side in SIDES}
    rest = dict(shaped)
    if "messages" not in rest or rest.get("tools"):
        return rest
    turns = list(rest.pop("messages"))
    if turns[-1]["role"] == "assistant":
        rest["completion"] = turns.pop()["content"]
    return rest | {"prompt": "".join(f"{turn['content']}\n\n" for turn in turns)}


def _with_lists(record: Mapping[str, Any]) -> Record:
    return {key: as_list(x) for key, x in record.items()}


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
    if not isinstance(turn, Mapping):
        return turn
    if (turn := _with_lists(turn)).get("role") is not None or "from" not in turn:
        return turn
    role = _SPEAKERS.get(turn["from"].lower()) if isinstance(turn["from"], str) else None
    if role is None:
        raise PromptError(
            f"{name} is from {brief(turn['from'])}, which is no known speaker. Use human, gpt, "
            "system, function_call or observation."
        )
    if not isinstance(turn.get("value"), str) or turn.get("content") is not None:
        raise PromptError(f'{name} needs its text under value: {{"from": "human", "value": "Hi"}}.')
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    if turn["from"].lower() == "function_call":
        return others | as_call_turn(turn["value"], name)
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
        if isinstance(record[key], str) and record[key] in ("[]", "{}"):  # none, as JSON
            continue
        raise PromptError(
            f"{key!r} is not supported, and would have no effect. Remove it, or rename it if it "
            "is only a note."
        )


def _refuse_weighting(record: Record) -> None:
    """Preference data marks the completions to avoid with a false label."""
    for key, name in _among(record, ("weight", "label", "kto_tag")):
        value = brief(record[key]).strip("' ").lower()
        # A label of 0 is usually a class, which the completion spells out.
        is_plain = value != "false" if name == "label" else value in ("1", "1.0", "true")
        is_plain |= name == "label" and _has(record, "text")  # of a classification
        if not is_plain:
            raise PromptError(
                f"{key!r} is {brief(record[key])}, but all examples are learnt alike, and KTO is "
                "not supported. Remove the example, make it a pair of chosen and rejected, or "
                "rename the key if it is only a note."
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
