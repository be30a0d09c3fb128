"""Counts how many of a folder's JSON schemas are accepted, and validates outputs under them.

    python -m benchmarks.schemas FOLDER [--count 300] [--seed 0]

Each output is a random walk through the bitmasks that a model would get, and the `jsonschema`
package judges it. That checks more formats with its `format-nongpl` extra. The exit status is 1 if
a finished output is invalid, or if a walk finds no way on.
"""

import argparse
import collections
import contextlib
import json
import random
import re
import signal
import sys
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import referencing

from jaxllama import load_tokenizer
from jaxllama.errors import SettingError
from jaxllama.structured.bitmask import bitmask_words
from jaxllama.structured.constraints import Constraint, checked_constraint
from jaxllama.structured.json_schema import KEYWORDS
from jaxllama.structured.matcher import Matcher, start_matcher
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT

# For a schema that names no draft, the first of these that it is a valid schema of.
_DRAFTS = [getattr(jsonschema, f"Draft{name}Validator") for name in ("202012", 7, 4, 3)]
_MAX_TOKENS = 1_500
_HURRIED_TOKENS = 400  # after which a walk closes whatever it can
_LONG_STRING_TOKENS = 80  # for some strings, or no walk would reach a maxLength
_JUDGE_SECONDS = 2  # Python's re can backtrack for ever on a long string
_STRING_OR_ESCAPE = re.compile(rb'\\.|"')


class Walker:
    """Draws allowed tokens. It likes the schema's own keys, or it would write only other ones."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._size = tokenizer, tokenizer.vocab_size
        self._bytes = [tokenizer.vocabulary.token_bytes(t, MID_TEXT) for t in range(self._size)]
        self._ids = {d[0]: t for t, d in enumerate(self._bytes) if d and len(d) == 1}
        single = [(chr(byte), token) for byte, token in self._ids.items() if 32 <= byte < 127]
        self._groups = [
            np.array([token for _, token in single]),
            np.array([token for c, token in single if not c.isalnum()]),
        ]

    def started(self, constraint: Constraint) -> Matcher:
        tokenizer = self._tokenizer
        prompt, ends = tokenizer.encode("JSON:"), tokenizer.eos_ids
        return start_matcher(
            constraint, tokenizer, n_tokens=self._size, end_ids=ends, prompt=prompt
        )

    def walk(self, constraint: Constraint, keys: list[str], rng: random.Random) -> str | None:
        """A finished output, or None if it grew too long."""
        matcher, mask = self.started(constraint), np.empty(bitmask_words(self._size), np.int32)
        text, spelling, is_in_string, key = b"", b"", False, rng.choice([0, len(keys) // 2])
        open_until = 0
        for step in range(_MAX_TOKENS):
            matcher.fill_bitmask(mask)
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)
            allowed[list(self._tokenizer.eos_ids)] = False
            closes = rng.random() < (0.3 if is_in_string else 0.1) or step > _HURRIED_TOKENS
            if matcher.is_complete and (closes or not allowed.any()):
                return text.decode()
            closing = (b'"' * (step >= open_until) if is_in_string else b"}],") * closes
            if not is_in_string and step < _HURRIED_TOKENS:  # to go into whatever can be opened
                closing += bytes(rng.choices(b'{[",', k=2))
            liked = [t for byte in spelling[:1] + closing if allowed[t := self._ids[byte]]]
            token = liked[0] if liked else self._any_token(allowed, rng)
            matcher.accept_token(token)
            text += (data := self._bytes[token] or b"")
            spelling = spelling[1:] if spelling[:1] == data else b""
            was_in_string = is_in_string
            is_in_string = _STRING_OR_ESCAPE.findall(text).count(b'"') % 2 == 1
            if not is_in_string or was_in_string:
                continue
            open_until = 0
            if step < _HURRIED_TOKENS and b":" in text[-3:] and rng.random() < 0.2:
                open_until = step + _LONG_STRING_TOKENS
            elif keys and rng.random() < 0.8:
                key = (key + rng.choice([0, 1, 1, 2, 3, rng.randrange(len(keys))])) % len(keys)
                spelling = json.dumps(keys[key]).encode()[1:]
        return None

    def _any_token(self, allowed: np.ndarray, rng: random.Random) -> int:
        group = rng.choice([*self._groups, None, None])
        if group is None or not len(options := group[allowed[group]]):
            options = np.flatnonzero(allowed)
        return int(options[rng.randrange(len(options))])


def property_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        yield from schema["properties"]
    if isinstance(schema, dict | list):
        for value in schema.values() if isinstance(schema, dict) else schema:
            yield from property_names(value)


def validator_of(schema: dict[str, Any]) -> Any:
    """Of the schema's own draft, with formats checked. It fetches nothing."""

    def can_read(draft: Any) -> bool:
        return bool(draft(draft.META_SCHEMA).is_valid(schema))

    def multiple_of(validator: Any, step: Any, value: Any, _: Any) -> Iterator[Exception]:
        """jsonschema divides doubles, by which 0.07 is no multiple of 0.01."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")

    draft = jsonschema.validators.validator_for(schema, None)
    draft = draft or next(filter(can_read, _DRAFTS), _DRAFTS[0])
    exact = jsonschema.validators.extend(draft, {"multipleOf": multiple_of})
    return exact(schema, format_checker=draft.FORMAT_CHECKER, registry=referencing.Registry())


def cause(error: SettingError) -> str:
    """The keyword or the limit that a refusal names."""
    if limit := re.search(r"limit of [^.]+|Unsatisfiable", str(error)):
        return limit[0]
    words = re.findall(r"[$\w]+", str(error))
    return next((word for word in words if word in KEYWORDS), "other")


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Of processor time."""

    def give_up(*_: Any) -> None:
        raise TimeoutError(f"it took over {seconds} s")

    usual = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)


def outcome(
    walker: Walker, constraint: Constraint, schema: Any, rng: random.Random
) -> tuple[str, str]:
    """How one walk ended, and the details if that was not well."""
    try:
        text = walker.walk(constraint, list(property_names(schema)), rng)
    except SettingError as e:
        return "ended with an error", str(e)
    if text is None:
        return "too long", ""
    try:
        validator = validator_of(schema)
        with time_limit(_JUDGE_SECONDS):
            error = next(validator.iter_errors(json.loads(text)), None)
    except (re.error, referencing.exceptions.Unresolvable, RecursionError, TimeoutError) as e:
        return "finished, but jsonschema cannot judge it", f"{e!s:.200}"
    return ("invalid", f"{error.json_path}: {error.message:.300}") if error else ("valid", "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="searched for *.json, with its subfolders")
    parser.add_argument("--count", type=int, default=300, help="schemas in the sample")
    parser.add_argument("--walks", type=int, default=3, help="outputs for each schema")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    if not (paths := sorted(args.folder.rglob("*.json"))):
        parser.error(f"{args.folder} has no *.json files.")
    sample = random.Random(args.seed).sample(paths, min(args.count, len(paths)))
    walker, seconds = Walker(load_tokenizer(args.tokenizer)), []
    refusals, outcomes = collections.Counter[str](), collections.Counter[str]()
    for i, path in enumerate([None, *sample]):  # the first reads the vocabulary
        schema = json.loads(path.read_bytes()) if path else {}
        start = time.process_time()
        try:
            constraint = checked_constraint(json_schema=schema)
            assert constraint is not None
            walker.started(constraint).check_start()
        except SettingError as e:
            refusals[cause(e)] += 1
            print(f"{path}: refused in {time.process_time() - start:.2f} s: {e}", flush=True)
            continue
        if path is None:
            continue
        seconds.append(time.process_time() - start)
        rng = random.Random(f"{args.seed} {i}")
        for _ in range(args.walks):
            how, details = outcome(walker, constraint, schema, rng)
            outcomes[how] += 1
            if details:
                print(f"{path}: {how}: {details}", flush=True)

    print(f"Accepted {len(seconds)} of {len(sample)}: {len(seconds) / len(sample):.1%}")
    print("Refusals:", dict(refusals.most_common()))
    times = 1000 * np.percentile(seconds or [0], [50, 90, 99, 100])
    print("Compiling, in ms: median {:.0f}, p90 {:.0f}, p99 {:.0f}, most {:.0f}".format(*times))
    print("Outputs:", dict(outcomes.most_common()))
    print("Formats checked:", *sorted(_DRAFTS[0].FORMAT_CHECKER.checkers))
    return int(outcomes["invalid"] + outcomes["ended with an error"] > 0)


if __name__ == "__main__":
    sys.exit(main())
