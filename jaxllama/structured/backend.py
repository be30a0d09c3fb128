"""Compiles grammars with llguidance, and holds the limits that keep it quick and safe."""

import functools
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.utils.cancellation import check_cancelled

MAX_CHARACTERS = 100_000
# llguidance recurses on the machine's stack, where an overflow would end the process.
MAX_LEVELS = 30
MAX_DEFINITIONS = 500
MAX_RULE_LEVELS = 2_000  # in the grammar that is written for a schema
MAX_REPEATS = 2**31 - 2  # llguidance counts in 32 bits, and one more means no bound
# Compiling takes a time that grows with the square of these, or faster.
MAX_REGEX_CHARACTERS = 4_000
MAX_SYMBOLS = 10_000
MAX_PROPERTIES = 1_000
MAX_GRAMMAR_CHARACTERS = 4_000_000  # written for a schema, whose options may multiply

# Otherwise llguidance would allow only its own tokenization of text that the grammar fixes, and
# would first tokenize all of that text. For calls, `fixed_text` does what is wanted of that.
OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# llguidance takes about 5 kB for each level of rules, and a thread may have as little as 2 MB.
_STACK_BYTES = 2**26

_starting = threading.Lock()


def check_size(count: int, most: int = MAX_CHARACTERS, unit: str = "characters") -> None:
    if count > most:
        raise SettingError(f"It is over the limit of {most:,} {unit}. Shorten or simplify it.")


def check_regex(regex: str) -> None:
    check_size(len(regex), MAX_REGEX_CHARACTERS, "characters in a regex")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # which llguidance would drop
        raise SettingError("The pattern ends with a lone backslash. Double it, or remove it.")


def check_level(level: int) -> None:
    check_size(level, MAX_LEVELS, "levels of nesting")


def _limits() -> Any:
    """llguidance's defaults are too low for an object of a few hundred optional properties."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=20_000,
        step_max_items=500_000,
        initial_lexer_fuel=4_000_000,
        step_lexer_fuel=1_000_000,
        verbose_errors=False,
    )


def validate(lark: str) -> None:
    """Refuses a grammar that llguidance cannot follow, whatever the vocabulary."""
    from llguidance import LLMatcher

    _, found = _on_a_deep_stack(LLMatcher.validate_grammar_with_warnings, lark, limits=_limits())
    # Only jaxllama's own grammars have ids in them, which it took from the tokenizer.
    if errors := [error for error in found if not error.startswith("no tokenizer")]:
        raise unenforceable(errors[0])


def compiled(lark: str, tokenizer: Any) -> Any:
    """llguidance's matcher, at the start of a text."""
    from llguidance import LLMatcher

    state = _on_a_deep_stack(LLMatcher, tokenizer, lark, log_level=0, limits=_limits())
    if state.is_error():
        raise unenforceable(state.get_error())
    return state


def compiled_for_bytes(lark: str) -> Any:
    """A matcher whose tokens are single bytes, to test texts without a model's tokenizer."""
    return compiled(lark + OPTIONS, _bytes_tokenizer())


def accepts(start: Any, text: str) -> bool:
    """Whether the whole text matches. `start` is from `compiled_for_bytes`, and stays as it is."""
    state = start.deep_copy()
    return bool(state.consume_tokens(list(text.encode())) and state.is_accepting())


def is_dead_end(lark: str) -> bool:
    """Whether the grammar matches no text at all."""
    state = compiled_for_bytes(lark)
    state.compute_bitmask()
    if state.is_error() and not state.get_error().startswith("NoExtension"):
        raise unenforceable(state.get_error())
    return bool(state.is_error())


def unenforceable(error: str) -> SettingError:
    return SettingError(f"It cannot be enforced ({short_error(error)}). Mend or simplify it.")


def short_error(error: str) -> str:
    """llguidance's message, without the excerpt of the grammar and advice for its own users."""
    line = re.split(r"\n\s*\d+ \||\n<state>|\n<non-verbose|\. Enable '", error.strip())[0]
    line = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", " ".join(line.split()))
    return f"{line:.300}"


def _on_a_deep_stack(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    check_cancelled()
    with ThreadPoolExecutor(1) as thread:
        with _starting:  # the size is one setting for the whole process
            usual = threading.stack_size(_STACK_BYTES)
            try:
                result = thread.submit(function, *args, **keywords)
            finally:
                threading.stack_size(usual)
        return result.result()


@functools.cache
def _bytes_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
