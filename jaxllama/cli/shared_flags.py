"""The flags that choose a model and those that steer sampling, which subcommands share."""

import functools
import re
import signal
import time
from typing import TYPE_CHECKING, Any

from absl import flags as absl_flags
from absl.flags import FlagValues

from jaxllama.cli.cells import PROMPT_COLUMNS
from jaxllama.cli.running import keep_output_to_first_process, report
from jaxllama.distributed import hosts, launch
from jaxllama.engine.limits import LARGEST, checked_sizes
from jaxllama.errors import SettingError, error_context
from jaxllama.sampling.options import PROMPT_OPTIONS, Options
from jaxllama.utils import strict_json
from jaxllama.utils.checks import brief
from jaxllama.utils.interrupts import uninterrupted

if TYPE_CHECKING:
    from jaxllama.frontend.llm_engine import LLMEngine
    from jaxllama.llm import LLM
    from jaxllama.loading import Prepared

# These may be spelled differently on each host.
_PATHS = (
    *("model", "ckpt_dir", "tokenizer_path", "draft", "cache_dir", "coordinator_address"),
    *("prompts_file", "output_file", "ngrams", "profile_dir", "adapter"),
    *("text_file", "include_path"),
)


class Definer:
    """absl's DEFINE functions, bound to one command's flags: `Definer(flags).string(...)`."""

    def __init__(self, flags: FlagValues) -> None:
        self._flags = flags

    def __getattr__(self, kind: str) -> Any:
        return functools.partial(getattr(absl_flags, f"DEFINE_{kind}"), flag_values=self._flags)


def define_model_flags(flags: FlagValues) -> None:
    add = Definer(flags)
    add.string("model", None, "A Meta, Hugging Face or converted folder, a hub id, or a preset.")
    add.alias("ckpt_dir", "model")
    add.string("tokenizer_path", None, "By default, the one in the model's folder or its parent.")
    add.string("mesh", None, "Such as data=2,stage=2,tensor=2. By default, over all devices.")
    add.string("dtype", None, "bfloat16 (the default where supported), float16 or float32.")
    add.string("quantize", None, "int8 or int4: rounds the matrices as they load.")
    add.string("adapter", None, "A PEFT LoRA folder, such as finetune writes.")
    add.string("draft", None, "For speculative decoding: a smaller model, or lookup.")
    add.integer("max_seq_len", None, "The longest row. By default, the context up to 8,192.")
    add.integer("max_batch_size", None, "Rows decoded at once: 8 on a CPU and 32 on a GPU.")
    add.integer("cache_tokens", None, "The cache's size over all rows.")
    add.string("cache_dtype", None, "int8 nearly halves a 16-bit cache. By default, --dtype.")
    add.bool("reproducible", False, "On CPUs: the same bits in any batch. Prompts take longer.")
    add.bool("random_weights", False, "Makes up the weights. A preset then needs no files.")
    add.string("revision", None, "A hub model's branch, tag or commit.")
    add.string("cache_dir", None, "Where hub files are kept.")
    add.string("coordinator_address", None, "With several processes: process 0's host:port.")
    add.integer("num_processes", None, "How many processes there are, on all hosts.")
    add.integer("process_id", None, "This process's number, from 0.")


def join_processes(flags: FlagValues) -> None:
    """Meets the run's other processes, if it has any. From here on, only process 0 prints."""
    # First, because all that follows waits for JAX to start.
    checked_sizes(**{name: flags[name].value for name in LARGEST if name in flags})
    launch.join_processes(flags.coordinator_address, flags.num_processes, flags.process_id)
    if hosts.count() == 1:
        return
    # One process cannot leave a step alone, and Python would not hear Ctrl-C while it waits.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    keep_output_to_first_process()
    values = {name: flags[name].value for name in flags if name != "process_id"}
    hosts.agree(**{f"--{n}": bool(v) if n in _PATHS else v for n, v in sorted(values.items())})


def prepare_model(flags: FlagValues, **defaults: Any) -> "Prepared":
    if not flags.model:
        raise SettingError("--model is required: a folder, a hub id, or a preset such as 7B.")
    # JAX's compiled modules abort if Ctrl-C stops their import.
    with uninterrupted():
        from jaxllama.loading import prepare

    names = """mesh dtype quantize adapter draft max_seq_len max_batch_size cache_tokens
        cache_dtype reproducible random_weights revision cache_dir"""
    values = {name: flags[name].value for name in names.split() if name in flags}
    given = {name: value for name, value in values.items() if value is not None}
    settings: dict[str, Any] = defaults | given
    return prepare(flags.model, tokenizer=flags.tokenizer_path, **settings)


def start_engine(prepared: "Prepared") -> "LLMEngine":
    began = time.perf_counter()
    engine = prepared.start()
    report(f"Loaded {engine} in {time.perf_counter() - began:.1f} s.")
    return engine


def load_model(prepared: "Prepared") -> "LLM":
    from jaxllama.llm import LLM

    return LLM(start_engine(prepared), prepared.source)


def define_sampling_flags(flags: FlagValues) -> None:
    add, default = Definer(flags), Options()
    add.string("max_gen_len", str(default.max_gen_len), "New tokens at most; none is no limit.")
    add.integer("max_length", None, "Tokens at most, prompt included.")
    add.integer("min_gen_len", 0, "No end token comes before this many tokens.")
    add.float("temperature", default.temperature, "0 is greedy.")
    add.float("top_p", default.top_p, "Keeps the fewest best tokens with this mass; 1 is off.")
    add.integer("top_k", default.top_k, "Keeps this many of the best tokens; 0 is off.")
    add.float("min_p", default.min_p, "Drops tokens less likely than this times the best.")
    add.float("repetition_penalty", default.repetition_penalty, "Above 1 discourages repeats.")
    add.float("presence_penalty", 0, "Is taken from the logit of each token already generated.")
    add.float("frequency_penalty", 0, "The same, once for each time that it was.")
    add.string("logit_bias", None, 'Amounts to add to logits, by id: {"7": -5}.')
    add.integer("seed", None, "Makes sampling repeatable.")
    add.multi_string("stop", [], r"Stops at this text, where \n is a line end. May be repeated.")
    add.list("stop_token_ids", [], "Stops at any of these comma-separated ids.")
    add.bool("ignore_eos", False, "Goes on past the model's end tokens.")
    define_ignore_generation_config(flags)
    add.list("choices", None, "The text is one of these, which commas part as in CSV.")
    add.string("regex", None, "The text matches this.")
    add.string("json_schema", None, "The text is JSON that this schema, itself in JSON, allows.")
    add.string("grammar", None, "The text follows this Lark grammar.")
    add.string("template_args", None, 'For the chat template: {"enable_thinking": false}.')
    add.bool("special_in_messages", False, "Lets a user's turn spell special tokens.")


def define_ignore_generation_config(flags: FlagValues) -> None:
    Definer(flags).bool(
        "ignore_generation_config",
        False,
        "Takes only the end tokens from the model's generation_config.json. Without this, what "
        "that file states replaces the defaults for sampling, lengths and stops.",
    )


def sampling_options(flags: FlagValues) -> Options:
    """Only a flag that is on the command line wins over the model's generation_config.json."""
    given = {name: flags[name].value for name in (*PROMPT_OPTIONS, "use_cache") if name in flags}
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    given["stop"] = [re.sub(r"\\([nt\\])", lambda m: escapes[m[1]], stop) for stop in flags.stop]
    given["stop_token_ids"] = [as_integer(text) for text in flags.stop_token_ids]
    unlimited = flags.max_gen_len.lower() == "none"
    given["max_gen_len"] = None if unlimited else as_integer(flags.max_gen_len)
    for name in ("logit_bias", "json_schema", "tools", "tool_choice", "template_args"):
        if (text := given.get(name)) is not None:
            given[name] = _structured(name, text)
    return Options().updated({name: x for name, x in given.items() if flags[name].present})


def _structured(name: str, text: str) -> Any:
    """A flag is spelled as a table's cell is."""
    try:
        value = PROMPT_COLUMNS[name](text)
    except ValueError as e:
        raise SettingError(f"--{name} must be {e}, got {brief(text)}.") from None
    with error_context(f"--{name}"):
        strict_json.check(value)
    return value


def as_integer(text: str) -> int | str:
    """Text that is no integer is returned, for the check that follows to name."""
    try:
        return int(text)
    except ValueError:
        return text
