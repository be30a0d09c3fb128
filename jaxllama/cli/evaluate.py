"""`jaxllama evaluate`: perplexity on a text, or tasks of lm-evaluation-harness."""

import contextlib
import importlib.util
import itertools
import math
import sys
from typing import Any

from absl.flags import FlagValues
from tqdm import tqdm

from jaxllama.cli import shared_flags
from jaxllama.cli.terminal import shown
from jaxllama.distributed import hosts
from jaxllama.errors import Error, SettingError
from jaxllama.evaluation import perplexity
from jaxllama.utils import strict_json
from jaxllama.utils.checks import checked_integer
from jaxllama.utils.files import as_path

_OWN_FLAGS = {
    "text_file": ("window", "max_windows"),
    "tasks": ("include_path", "num_fewshot", "limit", "apply_chat_template"),
}
# max_seq_len bounds the window. max_windows and limit only take work away.
_BOUNDS = {"window": (2,), "max_windows": (1,), "num_fewshot": (0, 2**16), "limit": (1,)}


def define(flags: FlagValues) -> None:
    add = shared_flags.Definer(flags)
    add.string("text_file", None, "Gives the perplexity of this text.")
    add.integer("window", perplexity.WINDOW, "Tokens that are scored together.")
    add.integer("max_windows", None, "Scores only the first this many. By default, all.")
    add.list("tasks", None, "Names or YAML files of lm-evaluation-harness. Needs the extra eval.")
    add.string("include_path", None, "A folder with more tasks.")
    add.integer("num_fewshot", None, "Solved examples before a question. By default, the task's.")
    add.integer("limit", None, "Questions of each task at most.")
    add.bool("apply_chat_template", False, "Asks each question of a task as a chat.")
    add.bool("json", False, "Prints the figures as JSON.")
    shared_flags.define_model_flags(flags)


def main(flags: FlagValues) -> None:
    if bool(flags.text_file) == bool(flags.tasks):
        raise SettingError("Give one of --text_file, for perplexity, and --tasks.")
    for kind, names in _OWN_FLAGS.items():
        for name in names:
            if flags[name].present and not flags[kind].value:
                raise SettingError(f"--{name} applies only to --{kind}. Leave it out.")
    for name, bounds in _BOUNDS.items():
        if flags[name].value is not None:
            checked_integer(name, flags[name].value, *bounds)
    shared_flags.join_processes(flags)
    figures, text = _run_tasks(flags) if flags.tasks else _score_text(flags)
    print(strict_json.dumps(figures, default=str) if flags.json else shown(text))


def _score_text(flags: FlagValues) -> tuple[Any, str]:
    most_tokens = flags.max_windows and flags.max_windows * flags.window + perplexity.MARGIN
    own = perplexity.beginnings(as_path(flags.text_file), most_tokens)
    later = iter(lambda: hosts.from_first(lambda: next(own, None)), None)
    # The first is read now, so that a fault in the file shows before a model is fetched.
    texts = itertools.chain([next(later)], later)
    prepared = shared_flags.prepare_model(flags)
    window, room = flags.window, prepared.input_processor.max_seq_len
    if window > room:
        if flags["window"].present:
            raise SettingError(f"--window={window} is more than max_seq_len={room}. Lower it.")
        window = room
    count = flags.max_windows and flags.max_windows * window
    with contextlib.closing(own):
        ids = perplexity.first_ids(prepared.input_processor.need_tokenizer(), texts, count)
    windows = perplexity.cut_windows(ids, window)
    llm = shared_flags.load_model(prepared)
    loss = perplexity.mean_loss(llm, tqdm(windows, "Scoring", unit="window", file=sys.stderr))
    value, tokens = math.exp(min(loss, 700)), sum(len(ids) - 1 for ids in windows)
    figures = {"perplexity": value, "loss": loss, "tokens": tokens}
    figures |= {"windows": len(windows), "window": len(windows[0])}
    where = f"{tokens:,} tokens in {len(windows):,} windows of {len(windows[0])}"
    return figures, f"Perplexity: {value:.3f} ({where})"


def _run_tasks(flags: FlagValues) -> tuple[Any, str]:
    if importlib.util.find_spec("lm_eval") is None:
        raise Error("--tasks needs lm-evaluation-harness. Install the extra: pip install '.[eval]'")
    if flags.include_path and not as_path(flags.include_path).is_dir():
        raise SettingError(f"--include_path={flags.include_path} is not a folder. Check the path.")
    prepared = shared_flags.prepare_model(flags)
    tokenizer = prepared.input_processor.need_tokenizer()
    if flags.apply_chat_template:  # a base model is refused before its weights are read
        tokenizer.encode_chat([{"role": "user", "content": "?"}])
    import lm_eval
    from lm_eval.utils import make_table

    from jaxllama.evaluation.harness import HarnessModel

    with contextlib.redirect_stdout(sys.stderr):  # where some tasks print
        manager, tasks = _open_tasks(flags)
        found = lm_eval.simple_evaluate(
            HarnessModel(shared_flags.load_model(prepared), truncate=bool(flags.max_seq_len)),
            tasks=tasks,
            task_manager=manager,
            num_fewshot=flags.num_fewshot,
            limit=flags.limit,
            apply_chat_template=flags.apply_chat_template,
            log_samples=False,
        )
    return found["results"], make_table(found).rstrip()


def _open_tasks(flags: FlagValues) -> tuple[Any, list[str]]:
    """Reads each task and its data once before the weights, so that a fault shows at once."""
    from lm_eval.tasks import TaskManager

    paths = {name: as_path(name.strip()) for name in flags.tasks}
    tasks = [str(path) if path.is_file() else name.strip() for name, path in paths.items()]
    manager = TaskManager(
        include_path=flags.include_path and str(as_path(flags.include_path)),
        include_defaults=not all(path.is_file() for path in paths.values()),
    )
    for task in tasks:
        if not as_path(task).is_file() and task not in manager.all_tasks:
            raise SettingError(
                f"There is no task {task!r}. `lm_eval ls tasks` lists them, and --include_path "
                "adds a folder of your own."
            )
        try:
            loaded = manager.load([task])["tasks"]
        except Exception as e:  # a task is the user's data, read by three libraries
            cause = str(e).strip().partition("\n")[0]
            raise Error(
                f"Cannot load the task {task}: {type(e).__name__}: {cause}. Check its YAML, and "
                "that its data can be reached."
            ) from None
        for name, own in loaded.items():
            _check_runnable(name, own, flags.num_fewshot)
    return manager, tasks


def _check_runnable(name: str, task: Any, num_fewshot: int | None) -> None:
    if task.config.unsafe_code:
        raise SettingError(
            f"The task {name} runs code that the model writes. To allow that, call "
            "lm_eval.simple_evaluate with HarnessModel and confirm_run_unsafe_code=True."
        )
    if num_fewshot and task.config.num_fewshot != 0:
        try:
            task.fewshot_context(task.eval_docs[0], num_fewshot)
        except (ValueError, AssertionError) as e:
            raise SettingError(
                f"The task {name} cannot give --num_fewshot={num_fewshot} examples ({e}). Lower it."
            ) from None
