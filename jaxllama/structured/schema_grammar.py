"""Writes a checked JSON schema as a Lark grammar.

llguidance's own `%json` will not do. Even with `json_allow_general_unicode_escapes`, it forbids
`\\/`, and `\\u00fc` under a `pattern` or in an `enum`, and an escaped key evades its schema.

The JSON is one line, with at most a space after a comma or a colon, so a model cannot pad it.
A schema that no value fits gets no rule, so that a reply never walks into one.
"""

import itertools
import json
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxllama.errors import SettingError
from jaxllama.structured import json_numbers, json_strings
from jaxllama.structured.backend import MAX_PROPERTIES, check_size, unenforceable
from jaxllama.structured.json_schema import KINDS
from jaxllama.structured.lark_writer import (
    MAX_UNORDERED_OBJECTS,
    CanEnd,
    LarkWriter,
    Member,
    never_ending,
    repeated,
)

Schema = dict[str, Any] | bool

_CONSTANTS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
_OPENED = ("$ref", "allOf", "anyOf", "oneOf", "enum", "const", "properties")
_MAX_COMPARED_LEVELS = 4  # of required properties, in which a oneOf's options must differ
_COMMA, _COLON = " /, ?/ ", " /: ?/ "


class _Option(NamedTuple):
    """One way for a value to fit. It is written once it is known which rules some value fits."""

    is_possible: Callable[[CanEnd], bool]
    write: Callable[[CanEnd], str]


def write_schema(schema_text: str, objects: Iterator[int]) -> str:
    """The body of a rule. `objects` counts those with optional properties in the whole grammar."""
    return f"%lark {{\n{_Grammar(json.loads(schema_text), objects).text()}}}"


class _Branch:
    """Schemas that a value must all fit. Of an `enum` or a `const`, only "scalars" is left."""

    def __init__(self, parts: Iterable[dict[str, Any]]) -> None:
        self.parts = list({id(part): part for part in parts}.values())

    def every(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.every(keyword))))

    def counts(self, least: str, most: str) -> tuple[int, int | None]:
        return max(self.every(least), default=0), min(self.every(most), default=None)

    @property
    def kinds(self) -> list[str]:
        """The JSON types that every part allows. "number" stands for "integer" too."""
        kinds = set(KINDS)
        for given in self.every("type"):
            own = {given} if isinstance(given, str) else set(given)
            kinds &= own | ({"integer"} if "number" in own else set())
        return [k for k in KINDS if k in kinds and not (k == "integer" and "number" in kinds)]

    def values(self, kind: str) -> list[Any] | None:
        """Those of that kind which every `enum` has, if there is one."""
        lists = [[v for v in own if _is_a(v, kind)] for own in self.every("scalars")]
        shared = set(lists[0]).intersection(*lists[1:]) if lists else ()
        return [value for value in dict.fromkeys(lists[0]) if value in shared] if lists else None


class _Grammar:
    """Finds every rule's options first, and then writes those that some value fits."""

    def __init__(self, root: Schema, objects: Iterator[int]) -> None:
        self._writer, self._objects = LarkWriter(), objects
        self._expander = _Expander(root, self._writer)
        self._rules: dict[tuple[int, ...], str] = {}
        self._todo: list[tuple[str, Sequence[Schema]]] = []
        self._start = self._rule([root])

    def text(self) -> str:
        options = {}
        while self._todo:
            name, schemas = self._todo.pop()
            options[name] = self._options(schemas)
        impossible = set(
            never_ending(options, lambda own, fits: any(o.is_possible(fits) for o in own))
        )

        def fits(name: str) -> bool:
            return name not in impossible

        if not fits(self._start):
            raise SettingError(
                "Unsatisfiable: its keywords contradict each other, or it recurses without end. "
                "Loosen them, or make the recursion optional."
            )
        for name, own in options.items():
            bodies = [option.write(fits) for option in own if option.is_possible(fits)]
            self._writer.define(name, " | ".join(dict.fromkeys(bodies)))
        return self._writer.grammar(self._start)

    def _rule(self, schemas: Sequence[Schema]) -> str:
        """The rule for a value that fits all the schemas. `text` writes its body later."""
        self._writer.spend()
        distinct = {id(schema): schema for schema in schemas if schema not in (True, {})}
        if (key := tuple(distinct)) not in self._rules:
            self._rules[key] = self._writer.new_rule()
            self._todo.append((self._rules[key], list(distinct.values())))
        return self._rules[key]

    def _options(self, schemas: Sequence[Schema]) -> list[_Option]:
        options, scalars = [], []
        for branch in self._expander.branches(schemas):
            for kind in branch.kinds:
                if kind not in ("array", "object"):
                    scalars.append(self._scalar(branch, kind))
                elif branch.values(kind) is None:
                    options.append((self._array if kind == "array" else self._object)(branch))
        found = list(dict.fromkeys(filter(None, scalars)))
        bodies = [body for body in found if body.startswith("%")]
        if terminals := [body for body in found if body not in bodies]:
            bodies.append(self._writer.terminal(" | ".join(terminals)))
        return [_Option(lambda _: True, lambda _: " | ".join(bodies))] * bool(bodies) + options

    def _scalar(self, branch: _Branch, kind: str) -> str | None:
        """A terminal or a `%json`, or None if no value of that kind fits."""
        if (values := branch.values(kind)) == []:
            return None
        if kind in _CONSTANTS:
            options = (f'"{json.dumps(value)}"' for value in values or _CONSTANTS[kind])
            return self._writer.terminal(" | ".join(options))
        if kind != "string":
            return json_numbers.number(self._writer, branch.every, values, kind == "integer")
        formats = [json_strings.FORMATS[name] for name in branch.every("format")]
        patterns = [*branch.every("pattern"), *formats]
        least, most = branch.counts("minLength", "maxLength")
        return json_strings.string(self._writer, patterns, least, most, values)

    def _array(self, branch: _Branch) -> _Option:
        least, most = branch.counts("minItems", "maxItems")
        lists = [(part.get("prefixItems", []), part.get("items", True)) for part in branch.parts]
        size = max((len(own) for own, _ in lists), default=0)
        # The last of them serves for every later item too.
        rules = [
            self._rule([own[i] if i < len(own) else rest for own, rest in lists])
            for i in range(size + 1)
        ]

        def longest(fits: CanEnd) -> int | None:
            ends = [most, next((i for i, rule in enumerate(rules) if not fits(rule)), None)]
            return min((end for end in ends if end is not None), default=None)

        def write(fits: CanEnd) -> str:
            if (end := longest(fits)) == 0:
                return '"[" "]"'
            listed = max(size, 1) if end is None else min(max(size, 1), end)
            tail = _after_commas(rules[-1], least - listed, None if end is None else end - listed)
            needed = min(max(least, 1), listed)
            for rule in reversed(rules[needed:listed]):
                tail = f" {self._writer.rule(_COMMA + rule + tail)}?"
            return f'"[" ({_COMMA.join(rules[:needed])}{tail}){"" if least else "?"} "]"'

        return _Option(lambda fits: (end := longest(fits)) is None or least <= end, write)

    def _object(self, branch: _Branch) -> _Option:
        required = set(branch.names("required"))
        names = list(dict.fromkeys(branch.names("properties") + branch.names("required")))
        check_size(len(names), MAX_PROPERTIES, "properties in an object")
        named, others = self._values(branch, names)
        least, most = branch.counts("minProperties", "maxProperties")
        needs_more, room = least > len(required), None if most is None else most - len(required)

        def is_possible(fits: CanEnd) -> bool:
            if (most is not None and max(least, len(required)) > most) or not all(
                fits(named[name]) for name in names if name in required
            ):
                return False
            optional = (*(named[name] for name in names if name not in required), *others.values())
            return not needs_more or any(map(fits, optional))

        def write(fits: CanEnd) -> str:
            members = [
                Member(json_strings.one_of(self._writer, [name]) + _COLON + rule, name in required)
                for name, rule in named.items()
                if fits(rule) and (name in required or room != 0)
            ]
            extra = [
                key + _COLON + rule for key, rule in others.items() if fits(rule) and room != 0
            ]
            optional = len(members) - len(required)
            if room and room > 1 and optional and (extra or optional > room):
                raise SettingError(
                    "maxProperties cannot be enforced beside optional properties. Leave it out, or "
                    "list them under required."
                )
            one = self._writer.rule(" | ".join(extra)) if extra else ""
            is_free = optional and room is None and not needs_more
            is_free = is_free and next(self._objects) < MAX_UNORDERED_OBJECTS
            if is_free and (free := self._writer.in_any_order(members, _COMMA, one)):
                return f'"{{" {free} "}}"'
            if extra:
                members.append(Member(one + _after_commas(one, 0, room and room - 1), False))
            bodies = self._writer.in_order(members, _COMMA, needs_more, only_one=room == 1)
            return " | ".join(f'"{{" {body} "}}"' for body in bodies)

        return _Option(is_possible, write)

    def _values(self, branch: _Branch, names: list[str]) -> tuple[dict[str, str], dict[str, str]]:
        """The rule for each name's value, and for each terminal of other keys."""
        writer = self._writer
        keys = {p: json_strings.containing(writer, p) for p in branch.names("patternProperties")}
        matched = {p: set(writer.matching(key, names)) for p, key in keys.items()}

        def rule(name: str | None, patterns: Sequence[str]) -> str:
            schemas = []
            for part in branch.parts:
                by_name, by_pattern = part.get("properties", {}), part.get("patternProperties", {})
                own = [by_name[name]] if name in by_name else []
                own += [by_pattern[pattern] for pattern in patterns if pattern in by_pattern]
                schemas += own or [part.get("additionalProperties", True)]
            return self._rule(schemas)

        named = {n: rule(n, [p for p in keys if n in matched[p]]) for n in names}
        # However it is escaped, a name cannot come again with another value.
        unnamed = f" & ~{json_strings.one_of(writer, names)}" if names else ""
        others: dict[str, str] = {}
        earlier: list[str] = []
        for pattern, key in keys.items():
            if earlier and writer.can_match(writer.terminal(f"{key} & ({' | '.join(earlier)})")):
                raise SettingError("The patterns of patternProperties overlap. Make them differ.")
            if writer.can_match(own := writer.terminal(key + unnamed)):
                others[own] = rule(None, [pattern])
            earlier.append(key)
        any_key = json_strings.any_string(writer)
        rest = writer.terminal(any_key + unnamed + "".join(f" & ~{key}" for key in earlier))
        if not keys or writer.can_match(rest):
            others[rest] = rule(None, [])
        return named, others


def _after_commas(rule: str, least: int, most: int | None) -> str:
    return "" if most == 0 else " " + repeated(f"({_COMMA}{rule})", max(least, 0), most)


class _Expander:
    """Multiplies out `$ref`, `allOf`, `anyOf`, `oneOf` and `enum` into plain alternatives."""

    def __init__(self, root: Schema, writer: LarkWriter) -> None:
        self._root, self._writer = root, writer
        # Schemas are told apart by identity, so those that are made here are made once.
        self._listed: dict[tuple[int, str], list[Schema]] = {}
        self._compared: set[int] = set()

    def branches(self, schemas: Sequence[Schema]) -> Iterator[_Branch]:
        """A value fits all the schemas if it fits one of these."""
        for parts, choices in self._expanded(schemas):
            for owner in choices:
                self._check_disjoint(owner)
            yield _Branch(parts)

    def _expanded(self, schemas: Sequence[Schema]) -> Iterator[tuple[list[Any], list[Any]]]:
        """Each branch's parts, in the order of their properties, and the oneOfs that led to it."""
        # What is still to do: a schema, its keyword if it has been opened, and the $refs above it.
        first: list[Any] = [(schema, None, ()) for schema in reversed(schemas)]
        begun: list[tuple[list[Any], list[Any], list[Any]]] = [(first, [], [])]
        while begun:
            todo, parts, choices = begun.pop()
            while todo:
                self._writer.spend()
                schema, key, above = todo.pop()
                if schema is False or (key == "$ref" and id(schema) in above):
                    break
                if schema is True:
                    continue
                if key is None:
                    keys = [*schema, *([] if "properties" in schema else ["properties"])]
                    todo += [(schema, key, above) for key in reversed(keys) if key in _OPENED]
                elif key == "properties":
                    self._writer.spend(len(schema.get("scalars", ())))
                    parts.append(schema)
                elif key == "$ref":
                    todo.append((self._target(schema[key]), None, (*above, id(schema))))
                elif key == "allOf":
                    todo += [(part, None, above) for part in reversed(schema[key])]
                else:
                    options = self._options(schema, key)
                    choices = [*choices, schema] if key == "oneOf" else choices
                    self._writer.spend(len(options) * (len(todo) + len(parts)))
                    begun += [([*todo, (o, None, above)], [*parts], choices) for o in options[::-1]]
                    break
            else:
                yield parts, choices

    def _target(self, reference: str) -> Schema:
        found: Any = self._root
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if isinstance(found, list) else name]
        return found

    def _options(self, schema: dict[str, Any], key: str) -> list[Schema]:
        if key in ("anyOf", "oneOf"):
            return schema[key]
        if (id(schema), key) not in self._listed:
            values = [schema[key]] if key == "const" else schema[key]
            scalars = [value for value in values if not isinstance(value, list | dict)]
            exact = [_exactly(value) for value in values if isinstance(value, list | dict)]
            self._listed[id(schema), key] = [{"scalars": scalars}] * bool(scalars) + exact
        return self._listed[id(schema), key]

    def _check_disjoint(self, owner: dict[str, Any]) -> None:
        """Refuses a oneOf whose options may overlap. Any other is the same as an anyOf."""
        if id(owner) in self._compared:
            return
        self._compared.add(id(owner))
        options = owner["oneOf"]
        beside = {key: x for key, x in owner.items() if key in ("type", "properties", "required")}
        constants = [o.get("const") for o in options if isinstance(o, dict)]
        if len({c for c in constants if isinstance(c, str | int | float)}) == len(options):
            return
        for pair in itertools.combinations(options, 2):
            if self._may_fit([beside, *pair], 0):
                raise unenforceable("the options of a oneOf may overlap: use anyOf")

    def _may_fit(self, schemas: Sequence[Schema], level: int) -> bool:
        """False only where surely no value fits."""

        def may_be_object(branch: _Branch) -> bool:
            named = branch.every("properties")
            return level == _MAX_COMPARED_LEVELS or all(
                self._may_fit([own[name] for own in named if name in own], level + 1)
                for name in branch.names("required")
            )

        return any(
            branch.values(kind) != [] and (kind != "object" or may_be_object(branch))
            for branch in (_Branch(parts) for parts, _ in self._expanded(schemas))
            for kind in branch.kinds
        )


def _exactly(value: list[Any] | dict[str, Any]) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    named = {name: {"const": item} for name, item in value.items()}
    closed = {"required": list(named), "additionalProperties": False}
    return {"type": "object", "properties": named, **closed}


def _is_a(value: Any, kind: str) -> bool:
    if isinstance(value, bool | str) or value is None:
        return kind == {bool: "boolean", str: "string"}.get(type(value), "null")
    return kind == "number" or (kind == "integer" and value % 1 == 0)
