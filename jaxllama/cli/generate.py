"""`jaxllama generate`: prompts from flags, a file, standard input or a terminal.

Every prompt is checked before the weights load. With --n_drafts or --ngrams, each gets the drafts
of superposed decoding in place of a completion.
"""

import contextlib
import dataclasses
import json
import re
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues
from tqdm import tqdm

from jaxllama.cli import shared_flags, terminal
from jaxllama.cli.prompts_file import Entry, read_piped, read_prompts
from jaxllama.cli.results_file import (
    FORMAT_VERSION,
    Provenance,
    ResultsFile,
    completion_fields,
    drafts_fields,
)
from jaxllama.cli.terminal import report
from jaxllama.data.dataset_formats import MOST_RECORDS, without_chat
from jaxllama.distributed import hosts
from jaxllama.errors import Error, SettingError, error_context
from jaxllama.sampling.options import (
    OPTIONS,
    PROMPT_OPTIONS,
    Options,
    derived_seed,
)
from jaxllama.superposed.ngrams import NGrams
from jaxllama.superposed.ngrams.store import index_for
from jaxllama.superposed.options import SUPERPOSED_OPTIONS, SuperposedOptions
from jaxllama.utils import strict_json
from jaxllama.utils.checks import checked_integer
from jaxllama.utils.files import as_path

if TYPE_CHECKING:
    from jaxllama import LLM, Drafts
    from jaxllama.loading import CheckedPrompt, Prepared

MOST_SAMPLES = 100_000
_SUPERPOSED_FLAGS = ("n_drafts", "ngrams", "smoothing", "alpha")


@dataclasses.dataclass
class Job:
    """The prompts to run, and where their results go."""

    options: Options | SuperposedOptions
    entries: list[Entry]
    num_samples: int
    # Request i is sample `i % num_samples` of entry `i // num_samples`. It keeps i as its `index`
    # when those that a resumed file already has are taken out.
    requests: list["CheckedPrompt"]
    output: tuple[ResultsFile, Provenance] | None = None

    def put(self, request: "CheckedPrompt", fields: dict[str, Any]) -> None:
        """Writes or prints one result as a line of JSON."""
        index, sample = divmod(request.index, self.num_samples)
        record = {"index": index, "sample": sample, "meta": self.entries[index].meta, **fields}
        if self.output is None:
            print(strict_json.dumps(record), flush=True)
            return
        # On each line, since a heading would be no result, and a second file could go astray.
        file, provenance = self.output
        record |= {"format_version": FORMAT_VERSION, "made_by": provenance.of(request)}
        file.write(strict_json.dumps(record))


def define(flags: FlagValues) -> None:
    add = shared_flags.Definer(flags)
    add.multi_string("prompt", None, "May be repeated. By default, prompts are asked for or piped.")
    add.string("prompts_file", None, "A .txt file of lines, or a .jsonl, .json, .csv or .tsv file.")
    add.string("output_file", None, "Takes a line of JSON for each result, as it finishes.")
    add.bool("resume", False, "Continues --output_file where an earlier run stopped.")
    add.bool("overwrite", False, "Replaces --output_file.")
    add.bool("json", False, "Prints a line of JSON for each result.")
    add.bool("chat", False, "Wraps each prompt as a user's turn.")
    add.string("system", None, "A system message before each prompt. Implies --chat.")
    add.integer("num_samples", 1, "Completions for each prompt.")
    shared_flags.define_model_flags(flags)
    add.options(
        Options, [name for name in (*PROMPT_OPTIONS, "use_cache") if name != "adapter_name"]
    )
    default = SuperposedOptions()
    add.integer(
        "n_drafts",
        None,
        "Superposed decoding: this many drafts from one pass. The defaults become "
        f"--max_gen_len={default.max_gen_len} and --temperature={default.temperature}.",
    )
    add.string("ngrams", None, f"From `jaxllama ngrams`. Implies --n_drafts={default.n_drafts}.")
    add.enum("smoothing", "auto", ["auto", "geom", "all", "none"], "auto is geom with --ngrams.")
    add.options(SuperposedOptions, ["alpha"])


def main(flags: FlagValues) -> None:
    shared_flags.join_processes(flags)
    options = _options(flags)
    _check_flags(flags)
    entries = _entries(flags)
    _check_entries(entries or [], flags.num_samples)
    with contextlib.ExitStack() as stack:
        results = None
        if flags.output_file:
            path = as_path(flags.output_file)
            results = stack.enter_context(ResultsFile(path, flags.resume, flags.overwrite))
        prepared = shared_flags.prepare_model(flags)
        if isinstance(options, SuperposedOptions) and options.ngrams:
            index_for(options.ngrams, prepared.input_processor.tokenizer)  # which checks it
        if entries is None:
            _interact(prepared, options, flags)
            return
        is_old = results is not None and results.began_before_version_2()
        if is_old and isinstance(options, Options):
            options = options.updated({"ignore_generation_config": True})
            if prepared.input_processor.defaults.options:
                report("generation_config.json is ignored, as by the release that began this file.")
        job = _job(entries, prepared, options, flags)
        if results:
            job.output = results, Provenance(prepared, options, is_old)
            job.requests = _unfinished(job, *job.output, flags.resume)
        if job.requests:
            _run(shared_flags.load_model(prepared), job, flags)


def _options(flags: FlagValues) -> Options | SuperposedOptions:
    asking = next((name for name in _SUPERPOSED_FLAGS if flags[name].present), None)
    if asking is None:
        return Options().updated(shared_flags.given_options(flags, Options))
    for name in (*OPTIONS, "num_samples", "draft"):
        if name in flags and flags[name].present and name not in SUPERPOSED_OPTIONS:
            raise SettingError(
                f"--{name} does not apply to superposed decoding, which --{asking} asks for. "
                "Leave one of them out."
            )
    given = shared_flags.given_options(flags, SuperposedOptions)
    if flags.smoothing == "none":
        given["smoothing"] = None
    if "ngrams" in given:
        given["ngrams"] = NGrams.load(flags.ngrams)
    return SuperposedOptions(**given)


def _check_flags(flags: FlagValues) -> None:
    checked_integer("num_samples", flags.num_samples, 1, MOST_SAMPLES)
    if flags.prompt and flags.prompts_file:
        raise SettingError("Give --prompt or --prompts_file, not both.")
    if (flags.resume or flags.overwrite) and (
        flags.resume == flags.overwrite or not flags.output_file
    ):
        raise SettingError("Give one of --resume and --overwrite, with an --output_file.")
    for name in ("top_logprobs", "full_logprobs", "tools"):
        if flags[name].value and not _wants_json(flags):
            raise SettingError(f"--{name} shows only in JSON. Add --json or --output_file.")
    if flags.prompts_file and flags.output_file:
        source, target = (as_path(p) for p in (flags.prompts_file, flags.output_file))
        if source.exists() and target.exists() and source.samefile(target):
            raise SettingError("--output_file is the prompts file. Choose another name.")


def _check_entries(entries: list[Entry], num_samples: int) -> None:
    if len(entries) * num_samples > MOST_RECORDS:
        raise SettingError(
            f"{len(entries):,} prompts times --num_samples={num_samples} is over the limit of "
            f"{MOST_RECORDS:,} results. Lower it, or split the prompts."
        )


def _wants_json(flags: FlagValues) -> bool:
    return bool(flags.json or flags.prompts_file or flags.output_file)


def _entries(flags: FlagValues) -> list[Entry] | None:
    """None where prompts are to be asked for."""
    if flags.prompts_file:
        return read_prompts(as_path(flags.prompts_file), bool(flags["max_gen_len"].present))
    if flags.prompt:
        return [Entry({"prompt": text}) for text in flags.prompt]
    if not terminal.is_interactive():
        return [read_piped()]
    if flags.output_file:
        raise SettingError("--output_file needs prompts. Add --prompt or --prompts_file.")
    return None


def _job(
    entries: list[Entry],
    prepared: "Prepared",
    options: Options | SuperposedOptions,
    flags: FlagValues,
) -> Job:
    superposed = isinstance(options, SuperposedOptions)
    seed = options.seed if isinstance(options, Options) else 0
    seed = hosts.fresh_seed() if seed is None else seed
    requests: list[CheckedPrompt] = []
    for entry in entries:
        with error_context(entry.place):
            prompt = _as_asked(entry, prepared, flags)
            prompt = _for_superposed(prompt, entry.meta) if superposed else prompt
            first = prepared.check(prompt, options, seed)
        for sample in range(flags.num_samples):
            index, has_own = len(requests), entry.prompt.get("seed") is not None
            own_seed = derived_seed(first.seed, sample if has_own else index)
            requests.append(dataclasses.replace(first, index=index, seed=own_seed))
    return Job(options, entries, flags.num_samples, requests)


def _for_superposed(prompt: dict[str, Any], meta: dict[str, Any]) -> dict[str, Any]:
    # A line's n_drafts or alpha must be refused, not passed on as its own data.
    names = [name for name in SUPERPOSED_OPTIONS if name in meta and name != "progress"]
    given = prompt | {name: meta[name] for name in names}
    return {key: x for key, x in given.items() if x is not None or key == "max_gen_len"}


def _as_asked(entry: Entry, prepared: "Prepared", flags: FlagValues) -> dict[str, Any]:
    """The entry's prompt after --chat and --system, in the form that the model can take."""
    inputs = prepared.input_processor
    is_plain = entry.is_alpaca and not inputs.can_chat
    prompt = without_chat(entry.prompt) if is_plain else dict(entry.prompt)
    if (flags.chat or flags.system is not None) and "messages" not in prompt:
        prompt["messages"] = [{"role": "user", "content": prompt.pop("prompt")}]
    if flags.system is not None and isinstance(turns := prompt["messages"], list):
        if not any(isinstance(turn, dict) and turn.get("role") == "system" for turn in turns):
            prompt["messages"] = [{"role": "system", "content": flags.system}, *turns]
    elif inputs.tokenizer is None and isinstance(text := prompt.get("prompt"), str):
        words = re.findall(r"[^\s,\[\]]+", text)
        if all(word.isdecimal() for word in words):
            prompt["prompt"] = [shared_flags.as_integer(word) for word in words]
    return prompt


def _unfinished(
    job: Job, file: ResultsFile, provenance: Provenance, resume: bool
) -> list["CheckedPrompt"]:
    left = {divmod(request.index, job.num_samples): request for request in job.requests}
    superposed = isinstance(job.options, SuperposedOptions)
    for place, record in file.earlier():
        request = left.pop((record["index"], record["sample"]), None)
        if problem := _mismatch(record, request, provenance, superposed):
            raise Error(
                f"{place} {problem}. Resume with the first run's model, prompts and flags, or "
                "choose another --output_file."
            )
    if resume:
        report(
            f"{len(job.requests) - len(left)} of {len(job.requests)} results are already written."
        )
    return list(left.values())


def _mismatch(
    record: dict[str, Any],
    request: "CheckedPrompt | None",
    provenance: Provenance,
    superposed: bool,
) -> str | None:
    if request is None:
        return "answers none of these prompts"
    if (record["seed"] is None) != superposed:
        return "comes from another kind of decoding"
    if request.options.seed is not None and record["seed"] != request.seed:
        return "has another seed, or came from another --num_samples"
    # Before the prompt's ids, so that another tokenizer is named as the cause.
    if record["made_by"] and (difference := provenance.difference(record["made_by"], request)):
        return difference
    return "answers none of these prompts" if record["prompt_tokens"] != request.prompt else None


def _interact(
    prepared: "Prepared", options: Options | SuperposedOptions, flags: FlagValues
) -> None:
    llm = shared_flags.load_model(prepared)
    report("Enter a prompt. Ctrl-C stops a completion, and Ctrl-D leaves.")
    for line in terminal.lines("> "):
        try:
            _run(llm, _job([Entry({"prompt": line})], prepared, options, flags), flags)
        except Error as e:
            report(f"Error: {e}")
        except KeyboardInterrupt:
            report("\nStopped.")


def _run(llm: "LLM", job: Job, flags: FlagValues) -> None:
    (_generate if isinstance(job.options, Options) else _superpose)(llm, job, flags)


def _generate(llm: "LLM", job: Job, flags: FlagValues) -> None:
    requests: list[Any] = job.requests
    as_ids = llm.tokenizer is None
    if len(requests) == 1 and not _wants_json(flags):
        lead = job.entries[0].prompt["prompt"] if not flags.chat and flags.system is None else ""
        terminal.show_stream(llm.stream(requests, use_cache=flags.use_cache), lead, as_ids)
        return
    began, timings = time.perf_counter(), []
    finished: Iterable[Any] = llm.as_completed(requests, use_cache=flags.use_cache)
    if flags.prompts_file or job.output:
        finished = tqdm(finished, total=len(requests), unit="result", file=sys.stderr)
    for number, completion in finished if job.output else _in_order(finished):
        timings.append((len(completion.tokens), completion.timing.compile_s))
        if _wants_json(flags):
            job.put(requests[number], completion_fields(completion))
            continue
        if completion.reasoning:
            terminal.show_aside(f"{completion.reasoning}\n")
        text = terminal.format_ids(completion.tokens) if as_ids else terminal.shown(completion.text)
        print(text if number == 0 else f"\n{text}", flush=True)
    tokens, compile_s = sum(n for n, _ in timings), max(seconds for _, seconds in timings)
    seconds = time.perf_counter() - began - compile_s
    report(f"{tokens} tokens in {seconds:.1f} s: {tokens / seconds:.1f} tokens/s.")


def _in_order(numbered: Iterable[tuple[int, Any]]) -> Iterable[tuple[int, Any]]:
    early, due = {}, 0
    for number, item in numbered:
        early[number] = item
        while due in early:
            yield due, early.pop(due)
            due += 1


def _superpose(llm: "LLM", job: Job, flags: FlagValues) -> None:
    requests: list[Any] = job.requests

    def batch_by_batch() -> Iterator["Drafts"]:  # so that a killed run has written what it found
        for start in range(0, len(requests), llm.max_batch_size):
            yield from llm.superpose(
                requests[start : start + llm.max_batch_size], **vars(job.options)
            )

    began, compile_s, ngram_s = time.perf_counter(), llm.stats().compile_s, 0.0
    found: Iterable[Drafts] = batch_by_batch()
    if _wants_json(flags) and len(requests) > 1:
        found = tqdm(found, total=len(requests), unit="result", file=sys.stderr)
    for request, drafts in zip(requests, found, strict=True):
        ngram_s += drafts.ngram_s
        if not (drafts.alive or drafts.finished):
            report(
                f"Prompt {request.index} has no draft, because the corpus continues none of them. "
                "Use --smoothing=geom, or a larger corpus."
            )
        if _wants_json(flags):
            job.put(request, drafts_fields(drafts))
        else:
            gap = "\n" if request.index else ""
            text = _format_drafts(drafts, as_ids=llm.tokenizer is None)
            print(gap + terminal.shown(text), end="", flush=True)
    compile_s = llm.stats().compile_s - compile_s
    report(
        f"Drafted in {time.perf_counter() - began - compile_s:.2f} s, with {ngram_s:.3f} s of "
        f"n-gram look-ups. Compiling took {compile_s:.1f} s."
    )


def _format_drafts(drafts: "Drafts", as_ids: bool) -> str:
    """A line for each draft. Quotes show its leading space and keep its line ends in one line."""
    marked = [(d, "") for d in drafts.alive] + [(d, "  (finished)") for d in drafts.finished]
    lines = []
    for draft, mark in marked:
        quoted = json.dumps(draft.text, ensure_ascii=False)
        text = terminal.format_ids(draft.tokens) if as_ids else quoted
        lines.append(f"{draft.score:9.2f}  {text}{mark}\n")
    return "".join(lines)
