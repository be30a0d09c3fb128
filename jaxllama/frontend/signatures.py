"""Decorators that describe `LLM`'s calls to type checkers and to `help`. None changes a call."""

# To a type checker, a string is also a list of prompts. The first overload that fits is right.
# mypy: disable-error-code="overload-overlap"

import inspect
import textwrap
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from jaxllama.tokenizer import Message
from jaxllama.utils.checks import declared_options

P = ParamSpec("P")
First = TypeVar("First")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class IdArray(Protocol):
    """A NumPy or JAX array. Only its number of axes tells one prompt from several."""

    def tolist(self) -> Any: ...


Prompt = str | Sequence[int] | Mapping[str, Any]
Several = Iterable[Prompt | IdArray]
Prompts = Prompt | Several | IdArray
Conversation = Sequence[Message]
Examples = Iterable[Mapping[str, Any]]
Async = Coroutine[Any, Any, R]


def takes_options(
    options: Callable[P, object],
) -> Callable[[Callable[Concatenate[Any, First, ...], R]], Callable[Concatenate[Any, First, P], R]]:
    """For a method that ends in `**options`: those are the fields of the dataclass `options`.

    A `Callable` cannot name its first argument, so one of the decorators below goes over this.
    """
    return lambda method: _documented(method, options)


def takes_fields(options: Callable[P, object]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """For a function whose arguments are all the fields of the dataclass `options`."""
    return lambda function: _documented(function, options)


def _documented(function: Any, options: Any) -> Any:
    """Lists each option in the function's signature, with its default, and in its docstring."""
    signature, declared = inspect.signature(function), declared_options(options).values()
    *named, rest = signature.parameters.values()
    keywords = [
        inspect.Parameter(each.name, inspect.Parameter.KEYWORD_ONLY, default=each.default)
        for each in declared
        if each.name not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=[*named, *keywords, rest])
    wrapper = textwrap.TextWrapper(90, initial_indent=" " * 4, subsequent_indent=" " * 8)
    lines = [wrapper.fill(f"{each.name}: {each.help}") for each in declared]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])
    return function


class TakesPrompts(Protocol[P, R_co]):
    def __call__(self, prompts: Prompts, *args: P.args, **options: P.kwargs) -> R_co: ...


def takes_prompts(method: Callable[Concatenate[Any, Any, P], R]) -> TakesPrompts[P, R]:
    return cast(Any, method)


class TakesExamples(Protocol[P, R_co]):
    def __call__(self, examples: Examples, *args: P.args, **options: P.kwargs) -> R_co: ...


def takes_examples(method: Callable[Concatenate[Any, Any, P], R]) -> TakesExamples[P, R]:
    return cast(Any, method)


class OneOrMany(Protocol[P, R]):
    @overload
    def __call__(self, prompts: Prompt, *args: P.args, **options: P.kwargs) -> R: ...
    @overload
    def __call__(self, prompts: IdArray, *args: P.args, **options: P.kwargs) -> Any: ...
    @overload
    def __call__(self, prompts: Several, *args: P.args, **options: P.kwargs) -> list[R]: ...


def one_or_many(method: Callable[Concatenate[Any, Any, P], R | list[R]]) -> OneOrMany[P, R]:
    """One prompt gives one result, and several give a list."""
    return cast(Any, method)


class AsyncOneOrMany(Protocol[P, R]):
    @overload
    async def __call__(self, prompts: Prompt, *args: P.args, **options: P.kwargs) -> R: ...
    @overload
    async def __call__(self, prompts: IdArray, *args: P.args, **options: P.kwargs) -> Any: ...
    @overload
    async def __call__(self, prompts: Several, *args: P.args, **options: P.kwargs) -> list[R]: ...


def async_one_or_many(
    method: Callable[Concatenate[Any, Any, P], Async[R | list[R]]],
) -> AsyncOneOrMany[P, R]:
    return cast(Any, method)


class OneOrManyChats(Protocol[P, R]):
    @overload
    def __call__(self, messages: Conversation, *args: P.args, **options: P.kwargs) -> R: ...
    @overload
    def __call__(
        self, messages: Sequence[Conversation], *args: P.args, **options: P.kwargs
    ) -> list[R]: ...


def one_or_many_chats(
    method: Callable[Concatenate[Any, Any, P], R | list[R]],
) -> OneOrManyChats[P, R]:
    return cast(Any, method)


class OneOrManyPairs(Protocol[P, R]):
    @overload
    def __call__(
        self, prompts: Prompt, continuations: Prompt | None = ..., *_: P.args, **__: P.kwargs
    ) -> R: ...
    @overload
    def __call__(
        self, prompts: IdArray, continuations: Prompts | None = ..., *_: P.args, **__: P.kwargs
    ) -> Any: ...
    @overload
    def __call__(
        self, prompts: Prompt, continuations: IdArray, *_: P.args, **__: P.kwargs
    ) -> Any: ...
    @overload
    def __call__(
        self, prompts: Prompts, continuations: Prompts | None = ..., *_: P.args, **__: P.kwargs
    ) -> list[R]: ...


def one_or_many_pairs(
    method: Callable[Concatenate[Any, Any, Any, P], R | list[R]],
) -> OneOrManyPairs[P, R]:
    """One prompt with one continuation gives one result. Several of either give a list."""
    return cast(Any, method)
