"""`jaxllama bench`: times prefill and decode, or many requests, through users' own calls."""

import contextlib
import dataclasses
import statistics
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from absl.flags import FlagValues

from jaxllama.cli import shared_flags
from jaxllama.distributed import hosts
from jaxllama.errors import SettingError
from jaxllama.evaluation import throughput
from jaxllama.evaluation.throughput import Traffic
from jaxllama.model_loader.options import MOST_ROWS, MOST_SEQ_LEN
from jaxllama.sampling.options import Options
from jaxllama.utils import strict_json
from jaxllama.utils.checks import checked_integer
from jaxllama.utils.files import as_path

if TYPE_CHECKING:
    from jaxllama.llm import LLM
    from jaxllama.loading import Prepared

# Every prompt is new, so that none is served from the cache.
_RANDOM = np.random.default_rng(0)
SHORT_PROMPT = 16
_MOST_REPEATS = 100_000
_ONE_BATCH_FLAGS = (
    "prompt_len",
    "context_len",
    "max_gen_len",
    "batch_size",
    "repeats",
    "profile_dir",
)


def define(flags: FlagValues) -> None:
    add = shared_flags.Definer(flags)
    add.integer("prompt_len", 512, "Tokens in the prompt whose prefill is timed.")
    add.integer("context_len", SHORT_PROMPT, "Tokens in each row before its decode is timed.")
    add.integer("max_gen_len", 64, "Tokens decoded in each row.")
    add.integer("batch_size", 1, "Rows decoded together.")
    add.float("temperature", 0.0, "0 is greedy.")
    add.float("top_p", 0.95, "Applies above temperature 0.")
    add.integer("repeats", 3, "Timed runs, after one that compiles. The median is printed.")
    add.string("profile_dir", None, "Takes a JAX trace of one more run, for Perfetto or XProf.")
    add.integer("num_prompts", None, "Times this many requests, in place of prefill and decode.")
    add.options(Traffic)
    add.bool("json", False, "Prints the figures as JSON.")
    shared_flags.define_model_flags(flags)


def main(flags: FlagValues) -> None:
    shared_flags.join_processes(flags)
    sampling = {"temperature": flags.temperature, "top_p": flags.top_p}
    Options().updated(sampling)  # which checks them
    if flags.draft:
        raise SettingError(
            "bench times random tokens, which say nothing of --draft. Run generate on a prompt of "
            "your own, with it and without."
        )
    given = shared_flags.given_options(flags, Traffic)
    if flags.num_prompts is not None:
        _time_requests(flags, Traffic(num_prompts=flags.num_prompts, **given), sampling)
    elif given:
        raise SettingError(f"--{min(given)} needs --num_prompts: how many requests to time.")
    else:
        _time_one_batch(flags, sampling)


def _time_requests(flags: FlagValues, traffic: Traffic, sampling: dict[str, Any]) -> None:
    if unused := [name for name in _ONE_BATCH_FLAGS if flags[name].present]:
        raise SettingError(
            f"--{unused[0]} does not apply with --num_prompts. Leave it out: --input_len, "
            "--output_len and --max_batch_size set the lengths and the batch."
        )
    if traffic.request_rate and hosts.count() > 1:
        raise SettingError(
            "--request_rate needs a single process, since each would follow its own clock. Leave "
            "it out, or time `jaxllama serve` with a client."
        )
    prepared = shared_flags.prepare_model(flags)
    if traffic.longest > (room := prepared.input_processor.longest_cached()):
        raise SettingError(
            f"The longest request has {traffic.longest} tokens, and a row holds {room}. Lower "
            "--input_len or --output_len, or raise --max_seq_len and any --cache_tokens."
        )
    llm = shared_flags.load_model(prepared)
    figures = throughput.measure(llm, traffic, **sampling)
    if flags.json:
        settings = dataclasses.asdict(traffic) | sampling | {"max_batch_size": llm.max_batch_size}
        print(strict_json.dumps({"model": flags.model, **settings, **figures}))
    else:
        print(*throughput.describe(traffic, figures), sep="\n")


def _time_one_batch(flags: FlagValues, sampling: dict[str, Any]) -> None:
    for name, least in (("prompt_len", 1), ("context_len", 1), ("max_gen_len", 2)):
        checked_integer(name, flags[name].value, least, MOST_SEQ_LEN)
    checked_integer("batch_size", flags.batch_size, 1, MOST_ROWS)
    checked_integer("repeats", flags.repeats, 1, _MOST_REPEATS)
    if flags.profile_dir and hosts.index() == 0:
        try:
            as_path(flags.profile_dir).mkdir(parents=True, exist_ok=True)
        except OSError as e:
            raise SettingError(f"Cannot make --profile_dir: {e}. Choose another.") from None
    prepared = shared_flags.prepare_model(flags, max_batch_size=flags.batch_size)
    prompt_len = flags.prompt_len
    if not flags["prompt_len"].present:
        prompt_len = min(prompt_len, prepared.input_processor.max_seq_len - 1)
    _check_room(flags, prepared, prompt_len)
    llm = shared_flags.load_model(prepared)

    shape = (flags.batch_size, flags.context_len, flags.max_gen_len)
    runs = [
        (prefill_rate(llm, prompt_len), decode_rate(llm, *shape, **sampling))
        for _ in range(flags.repeats + 1)
    ]
    prefill, decode = (statistics.median(rates[1:]) for rates in zip(*runs, strict=True))
    if flags.profile_dir:
        with _tracing(as_path(flags.profile_dir)):
            prefill_rate(llm, prompt_len)
            decode_rate(llm, *shape, **sampling)
    from jaxllama.ops.memory import devices_sharing_memory, read_bandwidth

    reached, bandwidth = decode / flags.batch_size * bytes_per_token(llm), read_bandwidth(llm.mesh)
    reached *= devices_sharing_memory(llm.mesh)
    if flags.json:
        sizes = dict(zip(("batch_size", "context_len", "max_gen_len"), shape, strict=True))
        rates = {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}
        rates |= {"memory_bytes_per_s": bandwidth, "bandwidth_share": reached / bandwidth}
        print(strict_json.dumps({"model": flags.model, "prompt_len": prompt_len, **sizes, **rates}))
    else:
        print(f"Prefill of {prompt_len}: {prefill:.1f} tokens/s")
        print(f"Decode at batch {flags.batch_size}: {decode:.1f} tokens/s")
        print(
            f"Weights read at {reached / 1e9:.1f} GB/s: {reached / bandwidth:.0%} of the "
            f"{bandwidth / 1e9:.1f} GB/s measured"
        )


def _check_room(flags: FlagValues, prepared: "Prepared", prompt_len: int) -> None:
    """Rows that had to wait for each other would not be a batch."""
    from jaxllama.model import PAGE_SIZE, pages_for

    input_processor, row = prepared.input_processor, flags.context_len + flags.max_gen_len
    pages, step = pages_for(row), prepared.backend.buckets.prefill[-1]
    if input_processor.window:
        pages = min(pages, input_processor.window.pages(step))
    cache = flags.batch_size * pages * PAGE_SIZE
    for cause, name, needed, given in (
        ("--context_len and --max_gen_len need", "max_seq_len", row, input_processor.max_seq_len),
        ("--prompt_len needs", "max_seq_len", prompt_len + 1, input_processor.max_seq_len),
        ("--batch_size needs", "max_batch_size", flags.batch_size, prepared.max_batch_size),
        ("--batch_size needs", "cache_tokens", cache, input_processor.cache_tokens or cache),
    ):
        if needed > given:
            raise SettingError(f"{cause} --{name} of {needed} or more, not {given}. Change either.")


def _tracing(folder: Path) -> contextlib.AbstractContextManager[Any]:
    import jax

    return jax.profiler.trace(folder) if hosts.index() == 0 else contextlib.nullcontext()


def bytes_per_token(llm: "LLM") -> int:
    """The weights that one device reads for one row's token. An untied embedding is looked up."""
    import jax

    from jaxllama.distributed import sharding
    from jaxllama.model import repeat_kv

    def held(*modules: object) -> int:
        return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(modules))

    model = repeat_kv(llm.model)
    experts = held(*(getattr(block.mlp, "experts", None) for block in model.blocks))
    idle = 1 - sharding.active_share(llm.config, llm.mesh.shape["tensor"])
    return held(model.blocks, model.norm, model.unembed) - round(idle * experts)


def random_prompts(vocab_size: int, count: int, length: int) -> list[list[int]]:
    return _RANDOM.integers(vocab_size, size=(count, length)).tolist()


def prefill_rate(llm: "LLM", length: int) -> float:
    (prompt,) = random_prompts(llm.config.vocab_size, 1, length)
    began = time.perf_counter()
    llm.generate(prompt, max_gen_len=1, temperature=0, ignore_generation_config=True)
    return length / (time.perf_counter() - began)


def decode_rate(llm: "LLM", rows: int, context: int, tokens: int, **sampling: Any) -> float:
    prompts = random_prompts(llm.config.vocab_size, rows, context)
    if rows > 1 and context > SHORT_PROMPT:  # or the first rows would end before the last began
        llm.generate(prompts, max_gen_len=1, temperature=0, ignore_generation_config=True)
    return decode_rate_after(llm, prompts, tokens, **sampling)


def decode_rate_after(llm: "LLM", prompts: list[list[int]], tokens: int, **sampling: Any) -> float:
    """Tokens per second over all rows, in the steps that decode every row.

    The prompts may be spread over several steps, so the rows do not all begin or end together.
    """
    sampling |= {"ignore_eos": True, "ignore_generation_config": True}
    timings = [row.timing for row in llm.generate(prompts, max_gen_len=tokens, **sampling)]
    arrivals = [np.cumsum([each.first_token_s, *each.step_s]) for each in timings]
    latest = max(arrivals, key=lambda times: times[0])
    full = latest[latest <= min(times[-1] for times in arrivals)]
    if len(full) < 2:
        raise SettingError(
            f"No step decoded all {len(prompts)} rows, because the first ended before the last "
            "began. Raise --max_gen_len."
        )
    return float(len(prompts) * (len(full) - 1) / (full[-1] - full[0]))
