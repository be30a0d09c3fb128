"""Describes the public interface, and gives seeded float32 results of each public call.

tests/data/released holds what each release gave. To record a new one:

    PYTHONPATH=.:tests python tests/release/released.py > tests/data/released/VERSION.json
"""

import dataclasses
import importlib
import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
from absl.flags import FlagValues
from support import REFERENCE, TINY, load, random_ids

import convert
import jaxllama
from jaxllama import tokenizer
from jaxllama.cli import COMMANDS

CORPUS = ["the cat sat on the mat", "the cat ran to the door", "a dog sat on the cat"]
TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def signature(function):
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def names():
    """Each public name, with its parameters if it can be called."""
    found = {}
    for module in (jaxllama, tokenizer, convert):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = signature(value) if inspect.isfunction(value) else None
            if inspect.isclass(value) and value.__module__.startswith("jaxllama"):
                found |= members(path, value)
    return found


def members(path, kind):
    found = {}
    if dataclasses.is_dataclass(kind):
        found |= {f"{path}.{field.name}": None for field in dataclasses.fields(kind)}
        found[path] = [p for p in signature(kind) if not p[0].startswith("_")]
    for name in vars(kind):
        member = getattr(kind, name)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        found[f"{path}.{name}"] = signature(member) if is_method else None
    return {name: value for name, value in found.items() if "._" not in name}


def flags():
    commands = {}
    for name in COMMANDS:
        commands[f"jaxllama {name}"] = values = FlagValues()
        importlib.import_module(f"jaxllama.cli.{name}").define(values)
    commands["jaxllama-convert"] = commands["jaxllama convert"]
    return {
        f"{command} --{name}": [values[name].flag_type(), values[name].default_as_str]
        for command, values in commands.items()
        for name in values
    }


def completion(done):
    kept = ("text", "tokens", "prompt_tokens", "finish_reason", "logprobs", "seed")
    return {name: getattr(done, name) for name in kept}


def without_logprobs(result):
    return {name: value for name, value in result.items() if name != "logprobs"}


def corner(array):
    """An array's shape, and a few numbers from each of its rows."""
    return {"shape": list(array.shape), "values": np.asarray(array)[..., :3].tolist()}


def generation(llm):
    def never_twice(logits, tokens, length):
        return logits.at[tokens[length - 1]].set(-jnp.inf)

    settings = {
        "default": {},
        "greedy": {"temperature": 0},
        "filters": {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.01},
        "penalty": {"repetition_penalty": 0.5},
        "stop": {"stop": "e", "stop_token_ids": [7]},
        "max_length": {"max_length": 14},
        "uncached": {"use_cache": False},
        "hook": {"hooks": {"blocks.0": lambda x: x + 0.5}},
        "processor": {"temperature": 0, "logits_processor": never_twice},
    }
    short = {"seed": 3, "max_gen_len": 10}
    found = {
        name: completion(llm.generate("The cat", **short, **own)) for name, own in settings.items()
    }
    batch = ["", random_ids(70), {"prompt": "A", "seed": 2**40, "max_gen_len": 3}, "The cat"]
    details = llm.generate("The cat", top_logprobs=3, full_logprobs=True, **short)
    return found | {
        "batch": [completion(done) for done in llm.generate(batch, ignore_eos=True, **short)],
        "chat": completion(llm.chat(TURNS, **short)),
        "stream": "".join(chunk.text for chunk in llm.stream("The cat", **short)),
        "top_logprobs": [[list(pair) for pair in top.items()] for top in details.top_logprobs],
        "full_logprobs": corner(details.full_logprobs),
    }


def inspection(llm):
    ids = random_ids(6)
    # A hook in a whole pass sees rows as (batch, tokens, dim).
    hooks = {"blocks.0": lambda x: x.at[:, 1].set(0)}
    first, cache = llm.step([ids[:4], ids[2:]], llm.new_cache(2))
    second, cache = llm.step([[5], [6]], cache)
    return {
        "logits": corner(llm.logits(ids)),
        "hooked logits": [corner(x) for x in llm.logits([ids, ids[::-1]], hooks=hooks)],
        "hidden_states": corner(llm.hidden_states(ids)),
        "model": corner(llm.model(np.array([ids]))),
        "score": vars(llm.score("The cat sat")),
        "hooked score": [vars(score) for score in llm.score([ids, ids[::-1]], hooks=hooks)],
        "choices": [vars(score) for score in llm.score("The cat", [" sat", " ran away"])],
        "step": [corner(first), corner(second), list(cache.lengths)],
        "weights": {
            jax.tree_util.keystr(path): list(leaf.shape)
            for path, leaf in jax.tree.leaves_with_path(llm.model)
        },
    }


def superposed(llm):
    def drafts(**options):
        found = llm.superpose("the cat", max_gen_len=4, temperature=1, **options)
        return [[draft.text, draft.tokens, draft.score] for draft in found.alive + found.finished]

    ngrams = jaxllama.NGrams.build(CORPUS, llm.tokenizer)
    return {"plain": drafts(), "ngrams": drafts(ngrams=ngrams, penalty=5)}


def finetuning(llm):
    examples = [{"text": text} for text in CORPUS]
    record = llm.finetune(examples, held_out=examples[:1], steps=2, rank=2, seed=1, progress=False)
    return vars(record) | {"after": completion(llm.generate("the", seed=1, max_gen_len=6))}


def gradients(llm):
    ids, sites = random_ids(6), ["blocks.*.attention.heads", "blocks.0.attention.k"]
    found = llm.gradients(ids, lambda logits: logits[-1, 7] - logits[-1, 9], sites)
    _, captured = llm.model([ids], {"blocks.*.mlp.gate": jnp.negative}, capture="blocks.1.mlp_norm")
    return {site: corner(x) for site, x in (found | captured).items()}


def full_dpo(llm):
    pairs = [{"prompt": "the", "chosen": " cat sat", "rejected": " dog"}]
    options = {"steps": 3, "batch_size": 1, "learning_rate": 1e-4, "progress": False}
    return vars(llm.finetune(pairs, method="full", **options))


def sampled(llm):
    return completion(llm.generate([1, 5, 9] * 4, seed=1, max_gen_len=10, ignore_eos=True))


RESULTS = {
    "generation": lambda: generation(load()),
    "inspection": lambda: inspection(load()),
    "superposed": lambda: superposed(load()),
    "finetuning": lambda: finetuning(load()),
    "gradients": lambda: gradients(load()),
    "full_dpo": lambda: full_dpo(load()),
    "olmo": lambda: sampled(load(REFERENCE / "olmo-clipped")),
    "llama4": lambda: sampled(load(REFERENCE / "meta-llama4", tokenizer=TINY)),
    "int8": lambda: sampled(load(quantize="int8")),
    # Where two candidates tie, the search's choice follows the compiler's rounding. So only stored
    # codes fix the log-probabilities.
    "int4": lambda: without_logprobs(sampled(load(quantize="int4"))),
    "stored_int4": lambda: sampled(load(REFERENCE.parent / "converted-v1-int4")),
    "lookup": lambda: sampled(load(draft="lookup")),
    "random_weights": lambda: sampled(load(random_weights=True)),
}

if __name__ == "__main__":
    results = {name: compute() for name, compute in RESULTS.items()}
    sections = {"names": names(), "flags": flags(), "results": results}
    lines = (
        f'"{title}": {{\n'
        + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n}"
        for title, entries in sections.items()
    )
    print("{" + ",\n".join(lines) + "}")
