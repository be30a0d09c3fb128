"""Lets a model think freely before the answer that a constraint holds."""

from collections.abc import Mapping

from jaxllama.chat.reasoning import MOST_LINE_ENDS, SPACE, Phase, ReasoningStart
from jaxllama.structured.constraints import Constraint, from_lark, literal
from jaxllama.structured.rules import Rules


def after_reasoning(
    constraint: Constraint, start: ReasoningStart, specials: Mapping[str, int]
) -> Constraint:
    """All that comes before the answer is lazy, so it is what `ReasoningParser` leaves out."""
    marks, rules = start.marks, Rules(specials)

    def mark(spelling: str) -> str:
        is_special = spelling in specials
        return rules.text(spelling) if is_special else rules.add(literal(spelling), lazy=True)

    if marks.closing in specials:
        thought = f"/(?s:.+)/? {mark(marks.closing)}"
    else:
        thought = rules.add(f"/(?s:.*)/ {literal(marks.closing)}", lazy=True)
    begun = thought if start.phase in (Phase.OPENED, Phase.INSIDE) else ""
    answer = rules.add(f"%lark {{\n{constraint.lark}\n}}")
    if start.fits is None:  # the answer is free text, so any marks may come before it
        leads = [f"{mark(marks.opening)} {thought}", rules.add(f"/{SPACE}/", lazy=True)]
        leads += [mark(each) for each in (marks.closing, marks.answer_opening) if each]
        return from_lark(constraint.option, rules.lark(f"{begun} ({' | '.join(leads)})* {answer}"))

    gap = " ".join([mark("\n") + "?"] * MOST_LINE_ENDS)
    after = f"{gap} {answer}"
    if marks.answer_opening:
        closing = literal(marks.answer_closing)
        after = f"{gap} ({answer} | {mark(marks.answer_opening)} {after} {closing}?)"
    whole = f"{begun} {after}"
    if start.phase is Phase.BEFORE:
        whole = f"{answer} | {mark(marks.opening)} {thought} {after}"
    return from_lark(constraint.option, rules.lark(whole))
