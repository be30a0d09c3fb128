"""Reads what `torch.save` wrote, without torch, as NumPy views of the mapped file."""

import dataclasses
import functools
import io
import math
import mmap
import pickletools
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, cast

import ml_dtypes
import numpy as np

from jaxllama.checkpoint.readers.base import damaged, map_file
from jaxllama.errors import CheckpointError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_Spans = dict[str, tuple[int, int]]  # where each storage's bytes start and end in the file

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINBYTES", "SHORT_BINBYTES"}
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING"}  # from Python 2
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}

# What a malformed pickle raises, from the parser, the stack or a stand-in given wrong arguments.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


@dataclasses.dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class _Tensor:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _rebuild_tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> _Tensor:
    if not isinstance(storage, _Storage) or not len(shape) == len(strides) <= 8:
        raise ValueError("a tensor's description is malformed")
    if not all(type(n) is int and 0 <= n < 2**60 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor's sizes are out of range")
    if any(rest[2:]):  # after requires_grad and the hooks come flags such as "neg"
        raise ValueError("a tensor is a negated or conjugated view")
    return _Tensor(storage, offset, tuple(shape), tuple(strides))


# What is used in place of each global that a state dict's pickle names.
_STAND_INS: dict[str, object] = {
    "collections.OrderedDict": lambda: {},
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, requires_grad, hooks: tensor,
    # Llama 4's `_extra_state` entries are BytesIO objects. The other two spell their bytes.
    "_io.BytesIO": lambda: None,
    "_codecs.encode": lambda text, encoding: None,
    "__builtin__.bytes": lambda: None,
    "torch.BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "torch.HalfStorage": np.dtype(np.float16),
    "torch.FloatStorage": np.dtype(np.float32),
    "torch.DoubleStorage": np.dtype(np.float64),
    "torch.LongStorage": np.dtype(np.int64),
    "torch.IntStorage": np.dtype(np.int32),
    "torch.ShortStorage": np.dtype(np.int16),
    "torch.CharStorage": np.dtype(np.int8),
    "torch.ByteStorage": np.dtype(np.uint8),
    "torch.BoolStorage": np.dtype(np.bool_),
}


def read_pth(path: Path) -> dict[str, np.ndarray]:
    data = map_file(path)
    try:
        state, spans = (_read_zip if data[:2] == b"PK" else _read_legacy)(path, data)
        if not isinstance(state, dict):
            raise _unsupported(path, "holds something other than a dict")
        # torch's name for whatever a module saves beside its weights.
        state = {k: value for k, value in state.items() if not str(k).endswith("._extra_state")}
        for name, value in state.items():
            if not isinstance(name, str) or not isinstance(value, _Tensor):
                raise _unsupported(path, f"holds {name!r}, which is not a tensor")
        return {name: _view(data, spans, tensor) for name, tensor in state.items()}
    except CheckpointError:
        raise
    except (*_MALFORMED, zipfile.BadZipFile, NotImplementedError, OSError, struct.error) as e:
        raise damaged(path, str(e)[:120]) from None


def _unsupported(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{path} {reason}. If you trust the file, save only the model's state_dict() again, as "
        "safetensors."
    )


def _load(path: Path, file: io.BytesIO | mmap.mmap, storages: dict[str, _Storage]) -> Any:
    """Reads the next pickle, and notes in `storages` those that it refers to."""

    def find_global(name: str) -> object:
        if name not in _STAND_INS:
            raise _unsupported(path, f"names {name[:80]!r}, and only plain tensors are read")
        return _STAND_INS[name]

    def load_storage(reference: Any) -> _Storage:
        _, dtype, key, _, _, *view = reference
        if not isinstance(dtype, np.dtype) or not isinstance(key, str) or any(view):
            raise ValueError("a storage's description is malformed")
        storages[key] = _Storage(key, dtype)
        return storages[key]

    return _unpickle(file, find_global, load_storage)


def _read_zip(path: Path, data: mmap.mmap) -> tuple[Any, _Spans]:
    with zipfile.ZipFile(path) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}

    def span(name: str) -> tuple[int, int]:
        if name not in entries:
            raise ValueError(f"it has no entry {name!r}")
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            raise _unsupported(path, "is compressed, so it cannot be mapped")
        # Only the local header counts the padding that aligns the data.
        signature, *lengths = struct.unpack_from("<4s22xHH", data, entry.header_offset)
        start = entry.header_offset + 30 + sum(lengths)
        if signature != b"PK\3\4" or not 0 <= start <= len(data) - entry.file_size:
            raise ValueError(f"entry {name!r} is not where the index says")
        return start, start + entry.file_size

    if "byteorder" in entries and data[slice(*span("byteorder"))] != b"little":
        raise _unsupported(path, "is not little-endian")
    storages: dict[str, _Storage] = {}
    state = _load(path, io.BytesIO(data[slice(*span("data.pkl"))]), storages)
    return state, {key: span(f"data/{key}") for key in storages}


def _read_legacy(path: Path, data: mmap.mmap) -> tuple[Any, _Spans]:
    storages: dict[str, _Storage] = {}
    load = functools.partial(_load, path, data, storages)
    if data[0] != 0x80 or load() != _LEGACY_MAGIC:
        raise ValueError("it does not begin as a PyTorch file does")
    _version, system, state, keys = load(), load(), load(), load()
    if not system["little_endian"]:
        raise _unsupported(path, "is not little-endian")
    spans, end = {}, data.tell()
    for key in keys:
        if not isinstance(key, str):
            raise ValueError("its list of storages is malformed")
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little") * storages[key].dtype.itemsize
        if end > len(data):
            raise ValueError("it ends inside a tensor")
        spans[key] = start, end
    return state, spans


def _view(data: mmap.mmap, spans: _Spans, tensor: _Tensor) -> np.ndarray:
    dtype = tensor.storage.dtype
    start, end = spans[tensor.storage.key]
    capacity, size = (end - start) // dtype.itemsize, math.prod(tensor.shape)
    if not size:
        return np.empty(tensor.shape, dtype)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True))
    # The size is bounded too: with strides of zero, a few bytes could pose as terabytes.
    if tensor.offset + last >= capacity or size > capacity:
        raise ValueError("a tensor reaches beyond its storage")
    strides = [stride * dtype.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, dtype, data, start + tensor.offset * dtype.itemsize, strides)


def _unpickle(
    file: IO[bytes] | mmap.mmap,
    find_global: Callable[[str], object],
    load_persistent: Callable[[Any], object],
) -> Any:
    """Reads one pickle as data. The only things ever called are those that `find_global` returns.

    `pickle.Unpickler` is not safe even with `find_class` overridden: one wrong byte makes it
    allocate gigabytes for its memo, a nested tuple used as a key overflows the C stack, and BUILD
    sets any attribute of the stand-ins. So this follows the few opcodes that a state dict needs.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}

    def pop_from(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument, _ in pickletools.genops(cast(IO[bytes], file)):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "BINPUT" | "LONG_BINPUT":
                memo[cast(int, argument)] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[cast(int, argument)])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(pop_from(marks.pop())))
            case "TUPLE1" | "TUPLE2" | "TUPLE3" as name:
                stack.append(tuple(pop_from(-int(name[-1]))))
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "APPEND" | "APPENDS" as name:
                items = pop_from(-1 if name == "APPEND" else marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS" as name:
                items = pop_from(-2 if name == "SETITEM" else marks.pop())
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise ValueError("a key is not a name")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "GLOBAL":
                stack.append(find_global(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(find_global(".".join(pop_from(-2))))
            case "BINPERSID":
                stack.append(load_persistent(stack.pop()))
            case "REDUCE" | "NEWOBJ":
                function, arguments = pop_from(-2)
                stack.append(function(*arguments))
            case "BUILD":
                stack.pop()  # the version numbers in a state dict's `_metadata`, or a BytesIO's
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name:
                raise ValueError(f"pickle opcode {name} has no place in a state dict")
    (result,) = stack
    return result
