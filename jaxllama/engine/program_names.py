"""Names a program without tracing it, by everything that its trace and its compile depend on.

A wrong match would be a wrong result. So anything that cannot be described in full, such as a
hook or a method that a notebook has replaced, leaves the program without a name.
"""

import dataclasses
import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np
from jax.sharding import Mesh

_TRACED = tuple(
    f"jaxllama.{name}"
    for name in [
        "arithmetic",
        "config",
        "engine.hooks",
        "engine.programs",
        "engine.step",
        "model",
        "ops",
        "parallel.sharding",
        "sampling",
    ]
)
# Only some processes import these, and all should find the same names. The last holds a cache.
_NEVER_TRACED = ("jaxllama.ops.bandwidth", "jaxllama.ops.gpu", "jaxllama.structured.matching")
_LIBRARIES = {"jaxllama", "flax", "jax", "jaxlib", "jaxtyping", "numpy"}
_TRUSTED = _LIBRARIES | sys.stdlib_module_names - {"unittest"}
_PLAIN = (type(None), bool, int, float, str, bytes, np.dtype)


class _UnknownError(Exception):
    """There is more to a value than can be written down."""


def _source_digest() -> str:
    """Empty where there is no source to read. Editors' own files begin with a dot."""
    paths = sorted(Path(__file__).parent.parent.rglob("[!.]*.py"))
    try:
        source = b"".join(path.read_bytes() for path in paths)
    except OSError:
        return ""
    return hashlib.sha256(source).hexdigest() if source else ""


# After an edit, there is no telling which modules have been reloaded.
_IMPORTED_SOURCE = _source_digest()


def program_name(function: Any, settings: Any, *arguments: Any) -> str | None:
    """For `function` with static `settings`, on trees of arrays or shapes."""
    is_unedited = _IMPORTED_SOURCE and _source_digest() == _IMPORTED_SOURCE
    if not is_unedited or not function.__module__.startswith(_TRACED):
        return None
    try:
        parts = [
            _IMPORTED_SOURCE,
            *_loaded_code(),
            *_library_functions(),
            *(sys.version, jax.__version__, jaxlib.__version__, flax.__version__),
            repr(sorted(jax.config.values.items())),
            os.environ.get("XLA_FLAGS", ""),
            _code_name(function),
            _Describer()(settings),
        ]
        for leaves, tree in map(jax.tree.flatten, arguments):
            parts += [_describe_tree(tree), *(repr(jax.typeof(leaf)) for leaf in leaves)]
    except _UnknownError:
        return None
    return f"{function.__name__}-{hashlib.sha256(repr(parts).encode()).hexdigest()}"


class _Describer:
    def __init__(self) -> None:
        self._records: dict[int, str] = {}  # every module holds the same config and back end

    def __call__(self, value: Any) -> str:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, tuple | list):
            return f"{_code_name(type(value))}({','.join(map(self, value))})"
        if isinstance(value, Mapping):
            return f"{{{','.join(f'{self(key)}:{self(value[key])}' for key in value)}}}"
        if isinstance(value, Mesh):
            return f"{value!r}{value.device_ids.tolist()}"
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            raise _UnknownError
        if id(value) not in self._records:
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            self._records[id(value)] = _code_name(type(value)) + self(fields)
        return self._records[id(value)]

    def nodes(self, tree: Any) -> Iterator[str]:
        kind, static = tree.node_data() or (object, None)
        children = tree.children()
        yield f"{_code_name(kind)}{self(static)}{len(children)}"
        for child in children:
            yield from self.nodes(child)


@functools.lru_cache(maxsize=8)  # a model's programs all begin with its tree
def _describe_tree(tree: Any) -> str:
    return "".join(_Describer().nodes(tree))


def _loaded_code() -> Iterator[str]:
    """The functions and constants that a trace would find now, which need not be the source's."""
    for name in sorted(sys.modules):
        if not name.startswith(_TRACED) or name.startswith(_NEVER_TRACED):
            continue
        members = dict(getattr(sys.modules[name], "__dict__", {}))
        for key, value in list(members.items()):
            if isinstance(value, type) and value.__module__ == name:
                members |= {f"{key}.{part}": own for part, own in vars(value).items()}
        for key, value in members.items():
            if key.endswith("__") and not callable(value):
                continue  # Python's own notes, some of which come and go
            try:
                yield f"{name}.{key}={_Describer()(value)}"
            except _UnknownError:
                yield f"{name}.{key}={_code_name(value)}"


def _library_functions() -> Iterator[str]:
    for module in (jax.lax, jax.nn, jax.numpy, jax.random):
        for key, value in sorted(vars(module).items()):
            if callable(value) and not isinstance(value, type):
                yield f"{key}={_code_name(value)}"


def _code_name(value: Any) -> str:
    """Of a class, a function or a wrapper, all of whose code must be ours or a library's."""
    if isinstance(value, functools.partial):
        return f"{_code_name(value.func)}{_Describer()((value.args, value.keywords))}"
    named = value if isinstance(value, type | types.FunctionType) else type(value)
    # `functools.wraps` changes a function's `__module__`, but not its globals.
    module = named.__module__ if isinstance(named, type) else named.__globals__.get("__name__", "")
    if module.partition(".")[0] not in _TRUSTED and not module.startswith("namedtuple_"):
        raise _UnknownError
    inner = (getattr(value, part, None) for part in ("__wrapped__", "__func__", "func", "fget"))
    wrapped = [_code_name(each) for each in inner if callable(each)]
    return f"{module}.{named.__qualname__}{wrapped or ''}"
