"""Finds the subschema that a `$ref` names: by JSON pointer, by anchor or by `$id`."""

import urllib.parse
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxllama.errors import SettingError
from jaxllama.utils.checks import brief

_VALUES = ("const", "enum", "default", "examples", "example")  # which hold no schemas
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependencies")


class Located(NamedTuple):
    schema: Any
    place: str  # its JSON pointer in the whole document

    def child(self, key: str | int) -> "Located":
        step = str(key).replace("~", "~0").replace("/", "~1")
        return Located(self.schema[key], f"{self.place}/{step}")

    def children(self) -> list["Located"]:
        keys = self.schema if isinstance(self.schema, dict) else range(len(self.schema))
        return [self.child(key) for key in keys]


class _Resource(NamedTuple):
    """The document, or a subschema with a URI of its own. A fragment is looked up inside one."""

    root: Located
    uri: str
    anchors: dict[str, Located]


class References:
    """`id_keywords` are those that give a subschema its URI, which depends on the draft."""

    def __init__(self, root: Located, id_keywords: Sequence[str]) -> None:
        self._document = _Resource(root, "", {})
        self._by_uri = {"": self._document}
        self._around: dict[str, _Resource] = {}  # by the place of each $ref
        todo = [(root, self._document)]
        while todo:
            at, resource = todo.pop()
            if isinstance(at.schema, list):
                todo += [(child, resource) for child in at.children()]
            elif isinstance(at.schema, dict):
                resource = self._around[at.place] = self._entered(at, resource, id_keywords)
                for key, value in at.schema.items():
                    if isinstance(value, dict | list) and key not in _VALUES:
                        inside = at.child(key).children() if key in _BY_NAME else [at.child(key)]
                        todo += [(child, resource) for child in inside]

    def target(self, at: Located) -> Located:
        """Where the `$ref` of this schema leads."""
        reference = at.schema["$ref"]
        address, _, fragment = reference.partition("#")
        around = self._around.get(at.place, self._document)
        # Generators give every subschema an id, and still mean the whole document by "#".
        resources = [around, self._document]
        if address:
            if (uri := _joined(around.uri, address)) not in self._by_uri:
                raise SettingError(
                    f"$ref {brief(reference)} at {at.place:.120} leads outside the schema, and "
                    "nothing is fetched. Copy its target under $defs."
                )
            resources = [self._by_uri[uri]]
        for resource in resources:
            if found := _inside(resource, urllib.parse.unquote(fragment)):
                return found
        raise SettingError(
            f"$ref {brief(reference)} at {at.place:.120} leads to no schema. Define it under $defs."
        )

    def _entered(self, at: Located, resource: _Resource, id_keywords: Sequence[str]) -> _Resource:
        """Notes the schema's names, and gives the resource that its keywords are in."""
        for key in (*id_keywords, "$anchor", "$dynamicAnchor"):
            if isinstance(name := at.schema.get(key), str):
                address, _, anchor = (name if key in id_keywords else f"#{name}").partition("#")
                uri = _joined(resource.uri, address)
                if uri != resource.uri and (not anchor or at.place == "#"):
                    anchors = resource.anchors if at.place == "#" else {}
                    self._by_uri.setdefault(uri, resource := _Resource(at, uri, anchors))
                resource.anchors.setdefault(anchor, at)
        return resource


def _joined(base: str, address: str) -> str:
    try:
        return urllib.parse.urljoin(base, address)
    except ValueError:  # it is no URI, but may still serve as a name
        return address


def _inside(resource: _Resource, fragment: str) -> Located | None:
    if fragment and not fragment.startswith("/"):
        return resource.anchors.get(fragment)
    at = resource.root
    for step in fragment.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        try:
            at = at.child(int(name) if isinstance(at.schema, list) else name)
        except (LookupError, TypeError, ValueError):
            return None
    return at
