"""The constraint that makes a reply call a tool, or keeps its calls to their schemas."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxllama.chat.messages import TOOL_NAME, Tool, ToolChoice, Toolset, checked_tools
from jaxllama.chat.tool_formats import LLAMA3, ToolFormat, ToolFormats
from jaxllama.errors import error_context
from jaxllama.structured import json_schema
from jaxllama.structured.constraints import Constraint, from_lark, literal
from jaxllama.structured.grammar_limits import check_size
from jaxllama.structured.keyword_grammar import keyword_arguments
from jaxllama.structured.member_order import MOST_OBJECTS
from jaxllama.structured.rules import Rules
from jaxllama.tokenizer import Tokenizer

# With any of these, a schema may need keys that its own `properties` does not list.
_OPEN = ("$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "enum", "const")
_ANY_ARGUMENTS = {"type": "object"}
_WITH_TYPE = '{"type": "function", "name": "'  # as Llama 3.1 often begins a call
_SPACE = r"/[ \n]{1,20}/?"  # where a model indents its JSON


class _Callee(NamedTuple):
    name: str  # in Lark
    schema: Mapping[str, Any] | None  # None for one that takes any arguments
    as_json: str  # the rule for its arguments
    is_offered: bool = True


def call_constraint(
    tokenizer: Tokenizer, tools: Sequence[Tool] | None, tool_choice: ToolChoice
) -> Constraint | None:
    """None unless `tool_choice` is "required" or names a tool, or a callable tool is strict."""
    toolset = checked_tools(tools, tool_choice)
    if toolset is None or not (
        toolset.is_forced or any(f.get("strict") for f in toolset.allowed.values())
    ):
        return None
    rules, notations = Rules(tokenizer.special_ids), tokenizer.chat_format.reply_formats
    grammar = _CallGrammar(rules, toolset)
    if toolset.is_forced:
        start = grammar.forced(notations, several=toolset.mode == "required")
    else:
        start = grammar.optional(notations)
    with error_context("tools"):
        return from_lark("tools", rules.lark(start))


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """A function takes no arguments but its own, unless its schema says so."""
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    named, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(named, dict) or not isinstance(required, list):
        return schema
    is_open = any(key in schema for key in _OPEN) or any(str(k) not in named for k in required)
    return schema if is_open else {"additionalProperties": False, **schema}


class _CallGrammar:
    def __init__(self, rules: Rules, toolset: Toolset) -> None:
        self._rules, self._is_forced = rules, toolset.is_forced
        self._callees: list[_Callee] = []
        self._tails: dict[tuple[ToolFormat, str], str] = {}
        size = 0
        for name, function in toolset.allowed.items():
            if not (toolset.is_forced or function.get("strict")):
                continue
            with error_context(f"tools: the parameters of {name}"):
                schema = _arguments_schema(function)
                lark = json_schema.as_lark(schema)
                from_lark("tools", f"start: {lark}")  # alone, so that a fault has the tool's name
            with error_context("tools"):
                check_size(size := size + len(lark))
            self._callees.append(_Callee(literal(name), schema, rules.add(lark)))
        if toolset.is_forced:
            return
        # Every other name is as free as it is without a constraint.
        free = rules.add(json_schema.as_lark(_ANY_ARGUMENTS))
        names = [literal(name) for name in toolset.allowed]
        if others := [name for name in names if all(name != c.name for c in self._callees)]:
            self._callees.append(_Callee(rules.add_terminal(" | ".join(others)), None, free))
        unknown = rules.add_terminal(f"/{TOOL_NAME}/ & ~({' | '.join(names)})")
        self._callees.append(_Callee(unknown, None, free, is_offered=False))

    def forced(self, notations: ToolFormats, several: bool) -> str:
        """In the model's first notation, or in another that has the same opening."""
        first = notations[0]
        opening = self._rules.text(first.opening)
        # Those that need no opening are trained to make one call in a turn, unless they list them.
        several &= first.is_listed or not first.is_bare
        alike = [each for each in notations if each.opening == first.opening]
        groups = [
            f"{self._group(each, several)} {self._rules.text(each.padding + each.closing)}"
            for each in alike
        ]
        if first.is_bare:
            opening = f"({opening})?" if first.opening in self._rules.specials else ""
        one = self._rules.add(f"{opening} ({' | '.join(groups)})")
        is_repeated = several and not first.separator
        return f"{one} ({self._rules.text(first.padding)} {one})*" if is_repeated else one

    def optional(self, notations: ToolFormats) -> str:
        """Any text, in which all that `ToolParser` takes for a call's beginning leads to one."""
        rules, ways = self._rules, []
        text, rest = rules.add_terminal("/(?s:.+)/"), rules.reserve()
        for each in (each for each in notations if each.opening):
            opened = f"{text}? {rules.text(each.opening)}"
            if each.opening not in rules.specials:
                opened = rules.add(f"/(?s:.*)/ {literal(each.opening)}", lazy=True)
            # Text after calls that nothing closes could be read as one more.
            ending = rest if each.is_listed or not each.separator else ""
            if each.closing:  # for which the end of the turn may stand
                ending = f"({rules.text(each.padding + each.closing)} {rest})?"
            ways.append(f"{opened} {self._group(each, several=True)} {ending}")
        rules.define(rest, " | ".join([f"{text}?", *ways]))
        bare = [self._bare(each, rest) for each in notations if each.is_bare]
        return " | ".join([rest, *bare])

    def _group(self, notation: ToolFormat, several: bool) -> str:
        """What stands between an opening and the padding before its closing."""
        call = self._call(notation)
        calls = f"{call} {self._more(notation)}" if several else call
        if notation.is_listed:
            return f'" "? "[" {calls} "]"'
        return f"{self._rules.text(notation.padding)} {calls}"

    def _more(self, notation: ToolFormat) -> str:
        separator = self._rules.text(notation.separator)
        return f"({separator} {self._call(notation)})*" if notation.separator else ""

    def _call(self, notation: ToolFormat) -> str:
        rules, before = self._rules, self._rules.text(notation.before)
        if notation == LLAMA3[0]:
            before = f"({before} | {literal(_WITH_TYPE)})"
        between = rules.text(notation.between)
        ways = [f"{each.name} {between} {self._tail(notation, each)}" for each in self._callees]
        return rules.add(f"{before} ({' | '.join(ways)})")

    def _bare(self, notation: ToolFormat, rest: str) -> str:
        """Text is free until it has named one of the tools, so an answer in JSON is no call."""
        before, after = notation.bare_start()
        gap = '" "?' if notation.is_object else ""
        firsts = [
            f"{self._rules.add(f'/{before}/ {each.name} /{after}/', lazy=True)} {gap} "
            + self._tail(notation, each)
            for each in self._callees
            if each.is_offered
        ]
        ending = f'{_SPACE} "]" {rest}' if notation.is_listed else ""
        return f"({' | '.join(firsts)}) {self._more(notation)} {ending}"

    def _tail(self, notation: ToolFormat, callee: _Callee) -> str:
        """The arguments and the end of a call."""
        if (key := (notation, callee.name)) not in self._tails:
            arguments = None
            if notation.arguments != "json":
                is_few = len(self._callees) <= MOST_OBJECTS
                arguments = keyword_arguments(
                    self._rules, notation.arguments, callee.schema, is_few
                )
            if arguments is None:  # the model has named its tool, so it must have a way to go on
                arguments = callee.as_json
            gap = _SPACE if notation.is_object and not self._is_forced else ""
            self._tails[key] = f"{arguments} {gap} {self._rules.text(notation.after)}"
        return self._tails[key]
