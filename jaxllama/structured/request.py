"""Chooses the grammar for a request, and lets a model reason freely before it applies."""

from collections.abc import Mapping

from jaxllama.chat.reasoning import MAX_LINE_ENDS, SPACE, Phase, ReasoningStart
from jaxllama.errors import SettingError, error_context
from jaxllama.sampling.options import CONSTRAINT_OPTIONS, Options
from jaxllama.structured.constraints import Constraint, checked_constraint, from_lark, matches
from jaxllama.structured.lark_writer import LarkWriter, literal
from jaxllama.structured.tool_grammar import tool_constraint
from jaxllama.tokenizer import Tokenizer


def request_constraint(
    options: Options, tokenizer: Tokenizer | None, prompt: list[int], start: ReasoningStart | None
) -> tuple[Constraint | None, ReasoningStart | None]:
    """The constraint for a whole reply, and the reasoning parser's start under it.

    The start is None where the constraint leaves no room for reasoning.
    """
    constraint = _answer_constraint(options, tokenizer)
    if constraint is None or start is None or tokenizer is None:
        return constraint, start
    # Under strict tools that are not forced, the answer is still free text.
    is_free_text = constraint.option == "tools" and options.tool_choice in (None, "auto")
    if start.phase is Phase.ANSWER:
        return constraint, start if is_free_text else None
    if not is_free_text:
        markers, is_unopened = start.markers, start.phase is Phase.BEFORE
        is_switched_off = markers.switch and not (options.template_args or {}).get(markers.switch)
        if is_switched_off and is_unopened and markers.opening not in tokenizer.decode(prompt):
            return constraint, None  # or the model would open its reasoning just to write prose
        # Only these could match a closing tag, such as Granite's </response>, as their own text.
        may_match_tag = constraint.option in ("regex", "grammar")
        start = start._replace(fits=lambda text: not may_match_tag or matches(constraint, text))
    with error_context(constraint.option, field=constraint.option):
        return after_reasoning(constraint, start, tokenizer.special_ids), start


def _answer_constraint(options: Options, tokenizer: Tokenizer | None) -> Constraint | None:
    """The user's own, or the one that holds tool calls to their schemas."""
    constraint = checked_constraint(**{name: getattr(options, name) for name in CONSTRAINT_OPTIONS})
    tools, tool_choice = options.tools, options.tool_choice
    if tokenizer is None:
        if constraint:
            raise SettingError(
                f"{constraint.option} needs a tokenizer. Pass one.", field=constraint.option
            )
        return None
    if constraint and tools and tool_choice != "none":
        raise SettingError(
            f"{constraint.option} would leave the reply no way to call tools. Leave one of them "
            'out, or set tool_choice="none".',
            field=constraint.option,
        )
    source = constraint.option if constraint else "tools that are forced or strict"
    constraint = constraint or tool_constraint(tokenizer, tools, tool_choice)
    for name in ("stop", "min_gen_len"):
        if constraint and getattr(options, name):
            raise SettingError(
                f"{name} cannot be combined with {source}, since a constraint alone must decide "
                f"where the reply ends. Leave {name} out.",
                field=name,
            )
    return constraint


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
