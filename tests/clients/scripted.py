"""`jaxllama`, with a logits processor that steers a random model through a few scripted replies.

The template, the grammars, the engine, the parsers and the routes are all the real ones. The model
would rather write prose, so it gives JSON or its last call only under a constraint.
Each prompt and its reply go to a file in the model's folder.

    python -m tests.clients.scripted serve --model=FOLDER
"""

import contextlib
import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from jaxllama import LLM, cli

SKIES = {"Tromsø": "sleet", "Oslo": "hail"}
FORECAST = {"city": "Tromsø", "skies": ["sleet", "hail"], "degrees": -3}
PROSE = "Expect sleet, then hail."
THOUGHT = "Two cities, so two skies."
PONDER = "Ponder"  # the word in a prompt that makes the model reason
CODE = 'final_answer(get_weather("Oslo"))'

# As Qwen3's, but it keeps the reasoning of every turn.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }}
Call one as <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}
{{- message.content or "" }}
{%- for call in message.tool_calls or [] %}{{ "" if loop.first else "\\n" }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
START, END = "<|im_start|>", "<|im_end|>"
HEADER = f"{START}assistant\n"


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _call(name, **arguments):
    return f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>"


# The words that a prompt must hold, and its reply. The first that the constraint allows is said.
_RESULTS = list(SKIES.values())
_ANSWERS = [
    (_RESULTS, PROSE),
    ([*_RESULTS, "final_result"], _call("final_result", **FORECAST)),
    ([*_RESULTS, "final_answer"], _call("final_answer", answer=PROSE)),
    (_RESULTS, _json(FORECAST)),
    (["get_weather"], "\n".join(_call("get_weather", city=city) for city in SKIES)),
    (["get_weather"], _json({"thought": "Look.", "code": CODE})),
    ([], "Pardon?"),
]
_SCRIPTS = [
    *(([PONDER, *cues], f"<think>\n{THOUGHT}\n</think>\n\n{said}") for cues, said in _ANSWERS),
    *_ANSWERS,
]


def make_tokenizer():
    """Each word of the scripts is one token."""
    tokenizer, to_bytes = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(False, use_regex=False)
    words = pre_tokenizers.Split(Regex(r"\w+|\s|[^\w\s]+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=to_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([PONDER, "assistant", *(said for _, said in _SCRIPTS)], trainer)
    tokenizer.add_special_tokens([START, END])
    marks = "<tool_call>", "</tool_call>", "<think>", "</think>"
    tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in marks])
    return tokenizer


def _following_scripts(tokenizer):
    """One function for all the scripts, so that it compiles once."""

    def ids(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    replies = [ids(said + END) for _, said in _SCRIPTS]
    width = max(map(len, replies))
    table = np.array([np.pad(reply, (0, width - len(reply)), "edge") for reply in replies])
    needs = np.zeros((len(_SCRIPTS), tokenizer.get_vocab_size()), bool)
    for row, (cues, _) in zip(needs, _SCRIPTS, strict=True):
        row[list(map(tokenizer.token_to_id, cues))] = True
    scores = 1000.0 * np.arange(len(_SCRIPTS), 0, -1)
    header = ids(HEADER)

    def favour(logits, tokens, length):
        places, columns = jnp.arange(len(tokens)), jnp.arange(width)
        start = jnp.where((tokens == header[0]) & (places < length), places, 0).max() + len(header)
        in_prompt = jnp.zeros(needs.shape[1], bool).at[tokens].max(places < start)
        agrees = (tokens[start + columns] == table) | (start + columns >= length)
        is_possible = agrees.all(1) & (in_prompt | ~needs).all(1)
        wanted = jnp.asarray(table)[:, length - start]
        return logits.at[wanted].max(jnp.where(is_possible, scores, -jnp.inf))

    return favour


def main(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    favour, generate, astream = _following_scripts(tokenizer), LLM.generate, LLM.astream

    async def recorded(chunks):
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                if done := chunk.completion:
                    turn = tokenizer.decode_batch([done.prompt_tokens, done.tokens], False)
                    with (folder / "turns.jsonl").open("a") as file:
                        print(json.dumps(turn), file=file)
                yield chunk

    # The server warms up with `generate`, and so compiles the programs that its requests use.
    LLM.generate = lambda *given, **options: generate(*given, **options, logits_processor=favour)
    LLM.astream = lambda *given, **options: recorded(
        astream(*given, **options, logits_processor=favour)
    )
    cli.main()


if __name__ == "__main__":
    [flag] = (word for word in sys.argv if word.startswith("--model="))
    main(Path(flag.removeprefix("--model=")))
