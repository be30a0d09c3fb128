"""Decode under a JSON schema, against plain decode."""

from typing import Any

from benchmarks.measuring import Bench, report
from benchmarks.models import TOKENS, load

_TEXT = {"type": "string", "maxLength": 24}
_FIELDS = {"name": _TEXT, "city": _TEXT, "age": {"type": "integer"}, "married": {"type": "boolean"}}
_PERSON = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
# It is too long to end within a turn, so the batch stays full.
SCHEMA = {"type": "array", "items": {"type": "object", **_PERSON}, "minItems": 20}


def decoding(bench: Bench) -> None:
    with load(bench) as llm:

        def rate(rows: int, **options: Any) -> float:
            questions = [f"List {20 + i} made-up people as JSON." for i in range(rows)]
            chats = [[{"role": "user", "content": question}] for question in questions]
            results = llm.chat(chats, max_gen_len=TOKENS, **options)
            assert all(len(done.tokens) == TOKENS for done in results)
            # From when every row has begun.
            later = [done.timing.step_s[TOKENS // 4 :] for done in results]
            return sum(len(steps) / sum(steps) for steps in later)

        def compare(rows: int) -> None:
            rates = bench.take_turns(
                {
                    "schema": lambda: rate(rows, json_schema=SCHEMA),
                    "plain": lambda: rate(rows, ignore_eos=True),
                }
            )
            report(f"Decode under a schema, batch {rows}", rates["schema"], "none", rates["plain"])

        compare(1)
        compare(8)
