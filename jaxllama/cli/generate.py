"""`jaxllama generate`: prompts from flags, a file, standard input or a terminal."""

import contextlib
import dataclasses
import re
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from absl.flags import FlagValues

from jaxllama.cli import drafts, shared_flags, terminal
from jaxllama.cli.job import Job, Output
from jaxllama.cli.origin import Origin, origin_of
from jaxllama.cli.prompts_file import Entry, read_piped, read_prompts
from jaxllama.cli.results_file import ResultsFile, completion_fields
from jaxllama.cli.running import report
from jaxllama.data.record_shapes import MOST_RECORDS, without_chat
from jaxllama.distributed import hosts
from jaxllama.engine.request import Request
from jaxllama.errors import Error, SettingError, error_context
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.sampling.options import CONSTRAINT_OPTIONS, Options, derived_seed
from jaxllama.superposed.ngrams.store import index_for
from jaxllama.superposed.options import SUPERPOSED_OPTIONS, SuperposedOptions
from jaxllama.utils.checks import checked_integer
from jaxllama.utils.files import as_path

if TYPE_CHECKING:
    from jaxllama.frontend.llm_engine import LLMEngine

Method = Options | SuperposedOptions  # of plain decoding, or of superposed

MOST_SAMPLES = 100_000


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
    shared_flags.define_sampling_flags(flags)
    add.string("tools", None, "A JSON list in OpenAI's shape. Calls show in the JSON.")
    add.string("tool_choice", None, "auto, none, required, or OpenAI's JSON that names a tool.")
    add.bool("continue_final_message", False, "Goes on with each conversation's last turn.")
    add.integer("top_logprobs", 0, "Adds this many of the best tokens at each step to the JSON.")
    add.bool("full_logprobs", False, "Adds every token's log-probability to the JSON.")
    add.bool("use_cache", True, "With --nouse_cache, each step recomputes the whole prefix.")
    drafts.define(flags)


def main(flags: FlagValues) -> None:
    shared_flags.join_processes(flags)
    options = drafts.options(flags) or shared_flags.sampling_options(flags)
    _check_flags(flags)
    entries = _entries(flags)
    if entries:
        _check_total(entries, flags.num_samples)
        _report_constraints(entries)
    with contextlib.ExitStack() as stack:
        results = None
        if flags.output_file:
            path = as_path(flags.output_file)
            results = stack.enter_context(ResultsFile(path, flags.resume, flags.overwrite))
        prepared = shared_flags.prepare_model(flags)
        if isinstance(options, SuperposedOptions) and options.ngrams:
            index_for(
                options.ngrams, prepared.input_processor.tokenizer
            )  # before any weight is read
        if entries is None:
            _interact(shared_flags.start_engine(prepared), options, flags)
            return
        if isinstance(options, Options) and results and results.began_before_version_2():
            options = options.updated({"ignore_generation_config": True})
            if prepared.input_processor.defaults.options:
                report("generation_config.json is ignored, as by the release that began this file.")
        requests = _requests(entries, prepared.input_processor, options, flags)
        output = None
        if results:
            output = Output(results, origin_of(prepared, options, bool(flags.quantize)))
            superposed = isinstance(options, SuperposedOptions)
            requests = _unfinished(requests, output, superposed, flags)
        if requests:
            job = Job(requests, entries, flags.num_samples, _wants_json(flags), output)
            _generate(shared_flags.start_engine(prepared), job, options, flags)


def _check_flags(flags: FlagValues) -> None:
    checked_integer("num_samples", flags.num_samples, 1, MOST_SAMPLES)
    if flags.prompt and flags.prompts_file:
        raise SettingError("Give --prompt or --prompts_file, not both.")
    if (flags.resume or flags.overwrite) and (
        flags.resume == flags.overwrite or not flags.output_file
    ):
        raise SettingError("Give one of --resume and --overwrite, with an --output_file.")
    if (flags.top_logprobs or flags.full_logprobs) and not _wants_json(flags):
        raise SettingError("Log-probabilities show only in JSON. Add --json or --output_file.")
    if flags.tools and not _wants_json(flags):
        raise SettingError("Calls of tools show only in JSON. Add --json or --output_file.")
    if flags.prompts_file and flags.output_file:
        source, target = (as_path(p) for p in (flags.prompts_file, flags.output_file))
        if source.exists() and target.exists() and source.samefile(target):
            raise SettingError("--output_file is the prompts file. Choose another name.")


def _check_total(entries: list[Entry], num_samples: int) -> None:
    if len(entries) * num_samples > MOST_RECORDS:
        raise SettingError(
            f"{len(entries):,} prompts times --num_samples={num_samples} is over the limit of "
            f"{MOST_RECORDS:,} results. Lower it, or split the prompts."
        )


def _report_constraints(entries: list[Entry]) -> None:
    """A data set may have a column of such a name, which the first release only passed on."""
    for name in CONSTRAINT_OPTIONS:
        if count := sum(name in entry.prompt for entry in entries):
            report(
                f"{count} of {len(entries)} prompts are constrained by their {name!r}. If that key "
                "is only data, rename it."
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


def _requests(
    entries: list[Entry], reader: InputProcessor, options: Method, flags: FlagValues
) -> list[Request]:
    """Numbered so that request i is sample `i % num_samples` of entry `i // num_samples`."""
    requests: list[Request] = []
    if isinstance(options, SuperposedOptions):
        for index, entry in enumerate(entries):
            with error_context(entry.place):
                prompt = _for_superposed(_as_asked(entry, reader, flags), entry.meta)
                requests.append(options.request(reader, prompt, index))
        return requests
    seed = hosts.fresh_seed() if options.seed is None else options.seed
    for entry in entries:
        with error_context(entry.place):
            first = reader.request(_as_asked(entry, reader, flags), options, 0, seed)
        for sample in range(flags.num_samples):
            index, has_own = len(requests), entry.prompt.get("seed") is not None
            own_seed = derived_seed(first.seed, sample if has_own else index)
            requests.append(dataclasses.replace(first, index=index, seed=own_seed))
    return requests


def _for_superposed(prompt: dict[str, Any], meta: dict[str, Any]) -> dict[str, Any]:
    # A line's n_drafts or alpha must be refused, not passed on as its own data.
    given = prompt | {name: meta[name] for name in SUPERPOSED_OPTIONS if name in meta}
    return {key: x for key, x in given.items() if x is not None or key == "max_gen_len"}


def _as_asked(entry: Entry, reader: InputProcessor, flags: FlagValues) -> dict[str, Any]:
    is_plain = entry.is_alpaca and not reader.can_chat
    prompt = without_chat(entry.prompt) if is_plain else dict(entry.prompt)
    if (flags.chat or flags.system is not None) and "messages" not in prompt:
        prompt["messages"] = [{"role": "user", "content": prompt.pop("prompt")}]
    if flags.system is not None and isinstance(turns := prompt["messages"], list):
        if not any(isinstance(turn, dict) and turn.get("role") == "system" for turn in turns):
            prompt["messages"] = [{"role": "system", "content": flags.system}, *turns]
    elif reader.tokenizer is None and isinstance(text := prompt.get("prompt"), str):
        words = re.findall(r"[^\s,\[\]]+", text)
        if all(word.isdecimal() for word in words):
            prompt["prompt"] = [shared_flags.as_integer(word) for word in words]
    return prompt


def _unfinished(
    requests: list[Request], output: Output, superposed: bool, flags: FlagValues
) -> list[Request]:
    left = {divmod(request.index, flags.num_samples): request for request in requests}
    for place, record in output.file.earlier():
        request = left.pop((record["index"], record["sample"]), None)
        if problem := _mismatch(record, request, output.origin, superposed):
            raise Error(
                f"{place} {problem}. Resume with the first run's model, prompts and flags, or "
                "choose another --output_file."
            )
    if flags.resume:
        report(f"{len(requests) - len(left)} of {len(requests)} results are already written.")
    return list(left.values())


def _mismatch(
    record: dict[str, Any], request: Request | None, origin: Origin, superposed: bool
) -> str | None:
    if request is None:
        return "answers none of these prompts"
    if (record["seed"] is None) != superposed:
        return "comes from another kind of decoding"
    if request.options.seed is not None and record["seed"] != request.seed:
        return "has another seed, or came from another --num_samples"
    # Before the prompt's ids, so that another tokenizer is named as the cause.
    if record["made_by"] and (difference := origin.difference(record["made_by"], request)):
        return difference
    return "answers none of these prompts" if record["prompt_tokens"] != request.prompt else None


def _generate(engine: "LLMEngine", job: Job, options: Method, flags: FlagValues) -> None:
    from tqdm import tqdm

    from jaxllama.frontend.generation import CallOptions, Generation

    if isinstance(options, SuperposedOptions):
        drafts.generate(engine, job, options)
        return
    requests = job.requests
    generation = Generation(engine, requests, CallOptions(use_cache=options.use_cache))
    as_ids = engine.input_processor.tokenizer is None
    if len(requests) == 1 and not job.as_json:
        lead = job.entries[0].prompt["prompt"] if not flags.chat and flags.system is None else ""
        terminal.show_stream(generation.chunks(), lead, as_ids)
        return
    stream = generation.chunks(streaming=False)
    began, timings = time.perf_counter(), []
    finished: Iterable[Any] = ((c.index, c.completion) for c in stream if c.completion)
    if flags.prompts_file or job.output:
        finished = tqdm(finished, total=len(requests), unit="result", file=sys.stderr)
    by_number = {request.index: request for request in requests}
    for number, completion in finished if job.output else _in_order(finished):
        timings.append((len(completion.tokens), completion.timing.compile_s))
        if job.as_json:
            job.put(by_number[number], completion_fields(completion))
        else:
            if completion.reasoning:
                terminal.show_aside(f"{completion.reasoning}\n")
            text = terminal.spell(completion.tokens) if as_ids else terminal.shown(completion.text)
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


def _interact(engine: "LLMEngine", options: Method, flags: FlagValues) -> None:
    report("Enter a prompt. Ctrl-C stops a completion, and Ctrl-D leaves.")
    for line in terminal.lines("> "):
        entries = [Entry({"prompt": line})]
        try:
            requests = _requests(entries, engine.input_processor, options, flags)
            job = Job(requests, entries, flags.num_samples, _wants_json(flags))
            _generate(engine, job, options, flags)
        except Error as e:
            report(f"Error: {e}")
        except KeyboardInterrupt:
            report("\nStopped.")
