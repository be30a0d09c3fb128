"""Superposed decoding in `jaxllama generate`: its flags, and how its drafts are shown."""

import json
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from jaxllama.cli import shared_flags, terminal
from jaxllama.cli.job import Job
from jaxllama.cli.results_file import json_logprob
from jaxllama.cli.running import report
from jaxllama.errors import SettingError
from jaxllama.sampling.options import OPTIONS
from jaxllama.superposed.ngrams import NGrams
from jaxllama.superposed.options import SUPERPOSED_OPTIONS, SuperposedOptions
from jaxllama.superposed.results import Draft, Drafts

if TYPE_CHECKING:
    from jaxllama.frontend.llm_engine import LLMEngine

_FLAGS = ("n_drafts", "ngrams", "smoothing", "alpha")


def define(flags: FlagValues) -> None:
    add, default = shared_flags.Definer(flags), SuperposedOptions()
    add.integer(
        "n_drafts",
        None,
        "Superposed decoding: this many drafts from one pass. The defaults become "
        f"--max_gen_len={default.max_gen_len} and --temperature={default.temperature}.",
    )
    add.string("ngrams", None, f"From `jaxllama ngrams`. Implies --n_drafts={default.n_drafts}.")
    add.enum("smoothing", "auto", ["auto", "geom", "all", "none"], "auto is geom with --ngrams.")
    add.float("alpha", default.alpha, "The n-grams' share of a draft's score, from 0 to 1.")


def options(flags: FlagValues) -> SuperposedOptions | None:
    """None unless superposed decoding is asked for."""
    present = [name for name in flags if flags[name].present]
    asking = next((name for name in _FLAGS if name in present), None)
    if asking is None:
        return None
    for name in present:
        if name in (*OPTIONS, "num_samples", "draft") and name not in SUPERPOSED_OPTIONS:
            raise SettingError(
                f"--{name} does not apply to superposed decoding, which --{asking} asks for. "
                "Leave one of them out."
            )
    given = {name: flags[name].value for name in present if name in SUPERPOSED_OPTIONS}
    if "max_gen_len" in given:
        unlimited = flags.max_gen_len.lower() == "none"
        given["max_gen_len"] = None if unlimited else shared_flags.as_integer(flags.max_gen_len)
    if flags.smoothing == "none":
        given["smoothing"] = None
    if "ngrams" in given:
        given["ngrams"] = NGrams.load(flags.ngrams)
    return SuperposedOptions.of(given)


def generate(engine: "LLMEngine", job: Job, chosen: SuperposedOptions) -> None:
    from tqdm import tqdm

    from jaxllama.superposed.drafting import superpose

    requests, programs = job.requests, engine.programs
    began, compile_s, ngram_s = time.perf_counter(), programs.compile_s, 0.0
    found: Iterable[Drafts] = superpose(engine, requests, chosen)
    if job.as_json and len(requests) > 1:
        found = tqdm(found, total=len(requests), unit="result", file=sys.stderr)
    for request, drafts in zip(requests, found, strict=True):
        ngram_s += drafts.ngram_s
        if not (drafts.alive or drafts.finished):
            report(
                f"Prompt {request.index} has no draft, because the corpus continues none of them. "
                "Use --smoothing=geom, or a larger corpus."
            )
        if job.as_json:
            job.put(request, _fields(drafts))
        else:
            gap = "\n" if request.index else ""
            text = _to_text(drafts, as_ids=engine.input_processor.tokenizer is None)
            print(gap + terminal.shown(text), end="", flush=True)
    compile_s = programs.compile_s - compile_s
    report(
        f"Drafted in {time.perf_counter() - began - compile_s:.2f} s, with {ngram_s:.3f} s of "
        f"n-gram look-ups. Compiling took {compile_s:.1f} s."
    )


def _to_text(drafts: Drafts, as_ids: bool) -> str:
    """A line for each draft. Quotes show its leading space and keep its line ends in one line."""
    marked = [(d, "") for d in drafts.alive] + [(d, "  (finished)") for d in drafts.finished]
    return "".join(
        f"{draft.score:9.2f}  "
        f"{terminal.spell(draft.tokens) if as_ids else json.dumps(draft.text, ensure_ascii=False)}"
        f"{mark}\n"
        for draft, mark in marked
    )


def _fields(drafts: Drafts) -> dict[str, Any]:
    def public(draft: Draft) -> dict[str, Any]:
        fields = {name: value for name, value in vars(draft).items() if name != "_shades"}
        return fields | {"score": json_logprob(draft.score)}

    return {
        "alive": [public(draft) for draft in drafts.alive],
        "finished": [public(draft) for draft in drafts.finished],
        "prompt_tokens": drafts.prompt_tokens,
        "ngram_s": drafts.ngram_s,
    }
