"""Chooses the grammar for a request, and lets a model reason freely before it applies."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from jaxllama.chat.reasoning import MAX_LINE_ENDS, SPACE, Phase, ReasoningStart
from jaxllama.errors import SettingError, error_context
from jaxllama.sampling.options import CONSTRAINT_OPTIONS, Options
from jaxllama.structured.constraints import Constraint, checked_constraint, from_lark, matches
from jaxllama.structured.lark_writer import LarkWriter, literal
from jaxllama.structured.tool_grammar import tool_constraint
from jaxllama.tokenizer import Tokenizer


class ReplyRules(NamedTuple):
    """What a request's constraint and tools come to."""

    constraint: Constraint | None = None  # for the whole reply, with any reasoning
    calls: Constraint | None = None  # which the reply may match instead
    reasoning: ReasoningStart | None = None  # None where the constraint leaves no room for any
    has_free_text: bool = True  # in its answer


def reply_rules(
    options: Options, tokenizer: Tokenizer | None, prompt: list[int], start: ReasoningStart | None
) -> ReplyRules:
    """`options.template_args` must be all those with which the prompt was rendered."""
    rules = _answer_rules(options, tokenizer)
    constraint, calls = rules.constraint, rules.calls
    if constraint is None or start is None or tokenizer is None:
        return rules._replace(reasoning=start)
    if start.phase is Phase.ANSWER:
        return rules._replace(reasoning=start if rules.has_free_text else None)
    if not rules.has_free_text:
        markers, is_unopened = start.markers, start.phase is Phase.BEFORE
        is_switched_off = markers.switch and not (options.template_args or {}).get(markers.switch)
        if is_switched_off and is_unopened and markers.opening not in tokenizer.decode(prompt):
            return rules  # or the model would open its reasoning just to write prose
        start = start._replace(fits=functools.partial(_fits, constraint, markers.answer_closing))

    def whole(answer: Constraint) -> Constraint:
        with error_context(answer.option, field=answer.option):
            return after_reasoning(answer, start, tokenizer.special_ids)

    return ReplyRules(whole(constraint), calls and whole(calls), start, rules.has_free_text)


def _fits(constraint: Constraint, closing: str, text: str) -> bool:
    """Whether a finished answer is whole without the tag that follows it, such as </response>."""
    if constraint.option not in ("regex", "grammar"):  # only these could match it as their own text
        return True
    return matches(constraint, text) or not matches(constraint, text + closing)  # then it is calls


def _answer_rules(options: Options, tokenizer: Tokenizer | None) -> ReplyRules:
    own = checked_constraint(**{name: getattr(options, name) for name in CONSTRAINT_OPTIONS})
    if tokenizer is None:
        if own:
            raise SettingError(f"{own.option} needs a tokenizer. Pass one.", field=own.option)
        return ReplyRules()
    calls = tool_constraint(
        tokenizer,
        options.tools,
        options.tool_choice,
        parallel=options.parallel_tool_calls,
        only_calls=own is not None,
    )
    if (own or calls) and options.min_gen_len:
        source = own.option if own else "tools that are forced or strict"
        raise SettingError(
            f"min_gen_len cannot be combined with {source}, since a constraint alone must decide "
            "where the reply ends. Leave min_gen_len out.",
            field="min_gen_len",
        )
    if calls and options.tool_choice not in (None, "auto"):
        return ReplyRules(calls, has_free_text=False)
    return ReplyRules(own, calls, has_free_text=False) if own else ReplyRules(calls)


def after_reasoning(
    constraint: Constraint, start: ReasoningStart, special_ids: Mapping[str, int]
) -> Constraint:
    """The grammar with free reasoning before it, so that the engine needs no switch between them.

    Every rule before the answer is lazy, and so matches just what `ReasoningParser` leaves out.
    """
    markers, writer = start.markers, LarkWriter(special_ids)

    def marker(text: str) -> str:
        return writer.text(text) if text in special_ids else writer.lazy_rule(literal(text))

    thought = writer.up_to(markers.closing)
    begun = thought if start.phase in (Phase.OPENED, Phase.INSIDE) else ""
    answer = writer.rule(f"%lark {{\n{constraint.lark}\n}}")
    if start.fits is None:  # the answer is free text, so any markers may come before it
        leads = [f"{marker(markers.opening)} {thought}", writer.lazy_rule(f"/{SPACE}/")]
        leads += [marker(each) for each in (markers.closing, markers.answer_opening) if each]
        whole = f"{begun} ({' | '.join(leads)})* {answer}"
        return from_lark(constraint.option, writer.grammar(whole))

    gap = " ".join([marker("\n") + "?"] * MAX_LINE_ENDS)
    after = f"{gap} {answer}"
    if markers.answer_opening:
        closing = literal(markers.answer_closing)
        after = f"{gap} ({answer} | {marker(markers.answer_opening)} {after} {closing}?)"
    whole = f"{begun} {after}"
    if start.phase is Phase.BEFORE:
        whole = f"{answer} | {marker(markers.opening)} {thought} {after}"
    return from_lark(constraint.option, writer.grammar(whole))
