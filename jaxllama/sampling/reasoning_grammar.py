"""Lets a model think freely before the answer that a constraint holds."""

from collections.abc import Mapping

from jaxllama.sampling.constraints import Constraint, from_lark, literal
from jaxllama.sampling.rules import Rules
from jaxllama.tokenizer.reasoning import MOST_LINE_ENDS, Phase, ReasoningStart


def after_reasoning(
    constraint: Constraint, start: ReasoningStart, specials: Mapping[str, int]
) -> Constraint:
    """All that comes before the answer is lazy, so it is what `ReasoningParser` leaves out."""
    marks, phase = start
    rules = Rules(specials)

    def mark(spelling: str) -> str:
        is_special = spelling in specials
        return rules.text(spelling) if is_special else rules.add(literal(spelling), lazy=True)

    if marks.closing in specials:
        thought = f"/(?s:.+)/? {mark(marks.closing)}"
    else:
        thought = rules.add(f"/(?s:.*)/ {literal(marks.closing)}", lazy=True)
    gap = " ".join([mark("\n") + "?"] * MOST_LINE_ENDS)
    answer = rules.add(f"%lark {{\n{constraint.lark}\n}}")
    after = f"{gap} {answer}"
    if marks.answer_opening:
        closing = literal(marks.answer_closing)
        after = f"{gap} ({answer} | {mark(marks.answer_opening)} {after} {closing}?)"
    whole = f"{thought} {after}"
    if phase is Phase.BEFORE:
        whole = f"{answer} | {mark(marks.opening)} {whole}"
    return from_lark(constraint.option, rules.lark(whole))
