"""Reads a pickle as data.

`pickle.Unpickler` is not safe even with `find_class` overridden: one wrong byte makes it allocate
gigabytes for its memo, a nested tuple used as a key overflows the C stack, and BUILD sets any
attribute of the stand-ins. So this follows the few opcodes that a state dict needs.
"""

import mmap
import pickletools
from collections.abc import Callable
from typing import IO, Any, cast

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING"}  # from Python 2
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}

# What a malformed pickle raises, from the parser, the stack or a stand-in given wrong arguments.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


def unpickle(
    file: IO[bytes] | mmap.mmap,
    find_global: Callable[[str], object],
    load_persistent: Callable[[Any], object],
) -> Any:
    """Reads one pickle. The only things ever called are those that `find_global` returns."""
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
            case "REDUCE":
                function, arguments = pop_from(-2)
                stack.append(function(*arguments))
            case "BUILD":
                stack.pop()  # a state dict's `_metadata`, which holds only version numbers
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name:
                raise ValueError(f"pickle opcode {name} has no place in a state dict")
    (result,) = stack
    return result
