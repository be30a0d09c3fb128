"""`jaxllama chat`: a conversation, a line for each turn."""

import bisect
import re
import textwrap
from typing import TYPE_CHECKING

from absl.flags import FlagValues

from jaxllama.cli import shared_flags, terminal
from jaxllama.cli.terminal import report
from jaxllama.errors import PromptError
from jaxllama.sampling.options import PROMPT_OPTIONS, Options

if TYPE_CHECKING:
    from jaxllama.loading import Prepared

Turns = list[dict[str, str]]

# Their results would have nowhere to show, and the last turn is always the user's.
_NOT_FOR_CHAT = (
    *("tools", "tool_choice", "parallel_tool_calls"),
    *("top_logprobs", "full_logprobs", "continue_final_message"),
    "adapter_name",  # since this command names none
)
_HELP = """\
/help   lists these commands
/reset  forgets the conversation
/exit   leaves, as do /quit and Ctrl-D
Ctrl-C stops a reply. To send a line that looks like a command, double its slash: //help"""
_COMMAND = re.compile(r"/+([A-Za-z]+|\?)")  # alone on its line, unlike a path or "/no_think"


def define(flags: FlagValues) -> None:
    add = shared_flags.Definer(flags)
    add.string("system", None, "A system message, which is never dropped.")
    shared_flags.define_model_flags(flags)
    add.options(Options, [name for name in PROMPT_OPTIONS if name not in _NOT_FOR_CHAT])


def main(flags: FlagValues) -> None:
    shared_flags.join_processes(flags)
    given = shared_flags.given_options(flags, Options)
    options = Options().updated(given)
    prepared = shared_flags.prepare_model(flags, max_batch_size=1)
    system = [] if flags.system is None else [{"role": "system", "content": flags.system}]
    # Without a chat format there is no use in loading the weights.
    prepared.check({"messages": [*system, {"role": "user", "content": "Hi"}]}, options)
    llm = shared_flags.load_model(prepared)
    if interactive := terminal.is_interactive():
        report("Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the commands.")

    turns: Turns = []
    for line in terminal.lines("> "):
        match line.strip().lower() if _COMMAND.fullmatch(line.strip()) else None:
            case "/exit" | "/quit":
                return
            case "/reset":
                turns = []
                continue
            case "/help" | "/?":
                report(_HELP)
                continue
            case str(escaped) if escaped.startswith("//"):
                line = line.replace("/", "", 1)
            case str(unknown):
                report(f"There is no command {unknown}, and nothing was sent.\n{_HELP}")
                continue
        try:
            kept = _fit(system, [*turns, {"role": "user", "content": line}], prepared, options)
            stream = llm.stream({"messages": system + kept}, **given)
            reasoning, reply = terminal.show_stream(terminal.until_ctrl_c(stream))
            thought = {"reasoning": reasoning} if reasoning else {}
            turns = [*kept, {"role": "assistant", "content": reply, **thought}]
        except PromptError as e:
            if not interactive:
                raise
            report(f"Error: {e}")
        except KeyboardInterrupt:
            report("\nStopped; that turn is forgotten.")


def _fit(system: Turns, turns: Turns, prepared: "Prepared", options: Options) -> Turns:
    """Drops the oldest exchanges until a reply has room, and says which."""
    input_processor = prepared.input_processor
    used = input_processor.defaults.unless_given(options)
    limit = min(
        input_processor.longest_cached(used), used.max_length or input_processor.max_seq_len
    )
    room = limit - min(used.max_gen_len or limit, limit // 4)
    prepared.check({"messages": system + turns[-1:]}, options)  # too long even alone?

    def fits(dropped: int) -> bool:
        prompt = {"messages": system + turns[2 * dropped :]}
        return len(input_processor.encode(prompt, options)) <= room

    # A long line can push out hundreds of exchanges, and each try tokenizes all that is left.
    dropped = 0 if fits(0) else bisect.bisect_left(range(len(turns) // 2), True, key=fits)
    for turn in turns[: 2 * dropped : 2]:
        opening = textwrap.shorten(turn["content"], 50, placeholder="…")
        report(f"The context of {limit} tokens is full: dropping {opening!r} and its reply.")
    return turns[2 * dropped :]
