"""Which constraint a request has, and where its reply starts in it."""

import numpy as np

from jaxllama.chat.reasoning import Phase, ReasoningStart
from jaxllama.engine.request import Request
from jaxllama.errors import SettingError
from jaxllama.sampling.options import CONSTRAINT_OPTIONS, Options
from jaxllama.structured.call_grammar import call_constraint
from jaxllama.structured.constraints import Constraint, checked_constraint, matches
from jaxllama.structured.matching import Matcher, mask_words, start_matcher
from jaxllama.structured.reasoning_grammar import after_reasoning
from jaxllama.tokenizer import Tokenizer


def constraint_of(options: Options, tokenizer: Tokenizer | None) -> Constraint | None:
    """The user's own, or the one that holds calls of tools to their schemas."""
    constraint = checked_constraint(**{name: getattr(options, name) for name in CONSTRAINT_OPTIONS})
    if tokenizer is None:
        if constraint:
            raise SettingError(f"{constraint.option} needs a tokenizer. Pass one.")
        return None
    if constraint and options.tools and options.tool_choice != "none":
        raise SettingError(
            f"{constraint.option} would leave the reply no way to call tools. Leave one of them "
            'out, or set tool_choice="none".'
        )
    constraint = constraint or call_constraint(tokenizer, options.tools, options.tool_choice)
    for name in ("stop", "min_gen_len"):
        if constraint and getattr(options, name):
            what = (
                "tools that are forced or strict"
                if constraint.option == "tools"
                else constraint.option
            )
            raise SettingError(
                f"{name} cannot be combined with {what}, since a constraint alone must decide "
                f"where the reply ends. Leave {name} out."
            )
    return constraint


def constraint_after(
    start: ReasoningStart,
    constraint: Constraint,
    options: Options,
    tokenizer: Tokenizer,
    prompt: list[int],
) -> tuple[Constraint, ReasoningStart | None]:
    """The constraint for a whole reply, with any reasoning before its answer, and where it starts.

    That is None for a reply in which the constraint leaves no room for reasoning.
    """
    if constraint.option == "tools" and options.tool_choice in (None, "auto"):
        if start.phase is not Phase.ANSWER:
            constraint = after_reasoning(constraint, start, tokenizer.special_ids)
        return constraint, start
    if start.phase is Phase.ANSWER or not _may_reason(start, options, tokenizer, prompt):
        return constraint, None
    # Only these can take the mark that closes an answer for a part of it.
    may_swallow = constraint.option in ("regex", "grammar")
    start = start._replace(fits=lambda text: not may_swallow or matches(constraint, text))
    return after_reasoning(constraint, start, tokenizer.special_ids), start


def _may_reason(
    start: ReasoningStart, options: Options, tokenizer: Tokenizer, prompt: list[int]
) -> bool:
    """Unasked, a model that is kept from its prose would take the opening for a way out."""
    switch = start.marks.switch
    if not switch or start.phase is not Phase.BEFORE or (options.template_args or {}).get(switch):
        return True
    return start.marks.opening in tokenizer.decode(prompt)


def new_matcher(request: Request, tokenizer: Tokenizer | None, n_tokens: int) -> Matcher | None:
    if request.constraint is None or tokenizer is None:
        return None
    return start_matcher(
        request.constraint,
        tokenizer,
        n_tokens=n_tokens,
        end_ids=request.end_ids,
        prompt=request.prompt,
    )


def check_can_begin(matcher: Matcher, vocab_size: int) -> None:
    """It also does the slow part of starting, which the engine's thread then finds done."""
    matcher.fill(np.empty(mask_words(vocab_size), np.int32))
