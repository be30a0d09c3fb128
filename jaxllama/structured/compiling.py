"""How llguidance is asked to compile a grammar, and what its faults mean."""

import functools
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.utils.cancellation import check_cancelled

# Otherwise llguidance would allow only its own tokenization of text that the grammar fixes, and
# would first spell out all of that text.
OPTIONS = '\n%llguidance {"no_forcing": true}\n'
# llguidance takes about 5 kB for each level of rules, and a thread may have as little as 2 MB.
_STACK_BYTES = 2**26

_starting = threading.Lock()


def _limits() -> Any:
    """Wider than llguidance's own, which an object of a few hundred optional properties passes."""
    from llguidance import LLParserLimits

    return LLParserLimits(
        max_items_in_row=20_000,
        step_max_items=500_000,
        initial_lexer_fuel=4_000_000,
        step_lexer_fuel=1_000_000,
        verbose_errors=False,
    )


def check(lark: str) -> None:
    """Refuses a grammar that llguidance cannot follow, whatever the vocabulary."""
    from llguidance import LLMatcher

    _, found = _on_a_deep_stack(LLMatcher.validate_grammar_with_warnings, lark, limits=_limits())
    # Only jaxllama's own grammars have ids in them, which it took from the tokenizer.
    if faults := [fault for fault in found if not fault.startswith("no tokenizer")]:
        raise unenforceable(faults[0])


def compiled(lark: str, tokenizer: Any) -> Any:
    """llguidance's matcher, at the start of a text."""
    from llguidance import LLMatcher

    state = _on_a_deep_stack(LLMatcher, tokenizer, lark, log_level=0, limits=_limits())
    if state.is_error():
        raise unenforceable(state.get_error())
    return state


def compiled_for_bytes(lark: str) -> Any:
    return compiled(lark + OPTIONS, _bytes_tokenizer())


def is_dead_end(lark: str) -> bool:
    """Whether no text can even begin."""
    state = compiled_for_bytes(lark)
    state.compute_bitmask()
    if state.is_error() and not state.get_error().startswith("NoExtension"):
        raise unenforceable(state.get_error())
    return bool(state.is_error())


def unenforceable(fault: str) -> SettingError:
    return SettingError(f"It cannot be enforced ({cause(fault)}). Mend or simplify it.")


def cause(fault: str) -> str:
    """llguidance's message, without the excerpt of the grammar and advice for its own users."""
    line = re.split(r"\n\s*\d+ \||\n<state>|\n<non-verbose|\. Enable '", fault.strip())[0]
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
