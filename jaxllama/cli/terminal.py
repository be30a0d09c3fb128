"""The commands' input and output: messages, lines from a user, and a reply as it streams."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, TextIO

from jaxllama.distributed import hosts
from jaxllama.errors import PromptError

if TYPE_CHECKING:
    from jaxllama import Chunk

_LONGEST_LINE = 2**26  # characters; a pipe that never ends its line would fill the memory

# All of C0, DEL and C1 but tabs and line ends. A carriage return alone would overwrite its line.
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def shown_on(stream: TextIO, text: str) -> str:
    """A terminal would obey control characters, so it gets their escapes."""
    if not stream.isatty():
        return text
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def report(message: str) -> None:
    """Everything but results goes to standard error."""
    print(shown_on(sys.stderr, message), file=sys.stderr, flush=True)


def keep_output_to_first_process() -> None:
    """Python's own streams are replaced, because Gloo writes its greetings to descriptor 1."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if hosts.index() == 0:
        sys.stdout = os.fdopen(results, "w", 1, sys.stdout.encoding, sys.stdout.errors)
    else:
        sys.stderr = sys.stdout


def shown(text: str) -> str:
    return shown_on(sys.stdout, text)


def is_interactive() -> bool:
    return hosts.from_first(sys.stdin.isatty)


def lines(sign: str) -> Iterator[str]:
    """The lines of standard input that are not blank. A terminal is prompted with `sign`."""
    own = _own_lines(sign)
    return iter(lambda: hosts.from_first(lambda: next(own, None)), None)


def _own_lines(sign: str) -> Iterator[str]:
    on_screen = sys.stdin.isatty() and sys.stdout.isatty()
    if on_screen:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
    while True:
        if sys.stdin.isatty() and not on_screen:
            print(sign, end="", file=sys.stderr, flush=True)  # not among the results
        try:
            line = input(sign) if on_screen else _piped_line()
        except EOFError:
            return
        except UnicodeDecodeError:
            raise PromptError("Standard input is not UTF-8 text. Give it as UTF-8.") from None
        line = line.removeprefix("\ufeff").rstrip("\r")
        if line.strip():
            yield line


def _piped_line() -> str:
    """As `input` gives it, but for a limit."""
    if not (line := sys.stdin.readline(_LONGEST_LINE + 1)):
        raise EOFError
    if len(line := line.removesuffix("\n")) > _LONGEST_LINE:
        raise PromptError(
            f"A line of input is over its limit of {_LONGEST_LINE:,} characters. Shorten it."
        )
    return line


def format_ids(tokens: list[int]) -> str:
    return " ".join(map(str, tokens))


def show_aside(text: str) -> None:
    """Dimmed, and on standard error, so that a pipe gets only the answer."""
    text = shown_on(sys.stderr, text)
    dimmed = f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text
    print(dimmed, end="", file=sys.stderr, flush=True)


def show_stream(
    stream: Generator["Chunk", None, None], lead: str = "", as_ids: bool = False
) -> tuple[str, str]:
    """Prints one reply, after `lead` if a person is watching. Gives its reasoning and its text."""
    shows_lead = lead and not as_ids and sys.stdout.isatty() and sys.stderr.isatty()
    texts: list[str] = []
    thoughts: list[str] = []
    completion, held, is_thinking = None, "", False
    with contextlib.closing(stream):
        for chunk in stream:
            if shows_lead and not texts:  # after any message about compiling
                show_aside(lead)
            if chunk.reasoning:
                thoughts.append(chunk.reasoning)
                show_aside(chunk.reasoning)
                is_thinking = True
            if is_thinking and chunk.text:
                show_aside("\n\n")
                is_thinking = False
            texts.append(" " * bool(texts) + format_ids(chunk.tokens) if as_ids else chunk.text)
            text = held + texts[-1]
            held = "\r" if text.endswith("\r") else ""  # the next chunk may make it a line end
            print(shown(text.removesuffix(held)), end="", flush=True)
            completion = chunk.completion
    print(shown(held), flush=True)
    if completion:
        timing = completion.timing
        ending = ", up to the limit" if completion.finish_reason == "length" else ""
        reused = f" ({timing.cached_tokens} from the cache)" if timing.cached_tokens else ""
        rate = timing.acceptance_rate
        drafted = (
            ""
            if rate is None
            else f"{rate:.0%} of {timing.guessed_tokens} draft tokens were accepted. "
        )
        report(
            f"{len(completion.prompt_tokens)} prompt tokens{reused} in "
            f"{timing.first_token_s:.2f} s, then {len(completion.tokens)} at "
            f"{timing.tokens_per_s:.1f} tokens/s{ending}. {drafted}"
            f"Compiling took {timing.compile_s:.1f} s. Seed {completion.seed}."
        )
    else:
        report("Stopped.")
    return "".join(thoughts), "".join(texts)


def until_ctrl_c(stream: Generator["Chunk", None, None]) -> Generator["Chunk", None, None]:
    """Ends the stream between chunks, which keeps the cache. A second Ctrl-C acts at once."""
    if hosts.count() > 1:  # the others would go on
        yield from stream
        return
    pressed = False

    def note(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, note)
    try:
        with contextlib.closing(stream):
            for chunk in stream:
                yield chunk
                if pressed:
                    return
    finally:
        signal.signal(signal.SIGINT, usual)
