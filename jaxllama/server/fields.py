"""Reads a request's JSON into checked fields. One that is not declared is refused by name."""

import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, NoReturn, Self

import pydantic
from pydantic import BeforeValidator, Field, PlainValidator, WrapValidator

from jaxllama.server.api_error import APIError, invalid
from jaxllama.utils import strict_json
from jaxllama.utils.checks import brief

MOST_SCHEMA_CHARACTERS = 100_000
# Clients put these on any object. Prefixes are cached without them.
CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")

Json = dict[str, Any]
Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]


class Fields(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    """An object in a request. Null stands for a field that is left out."""

    # Fields that cannot change the result.
    ignored: ClassVar[Collection[str]] = ()
    # Fields that the server lacks, each with the values at which it changes nothing.
    neutral: ClassVar[Mapping[str, list[Any]]] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: item
            for key, item in value.items()
            if not (key in cls.ignored or key in CACHE_HINTS)
            and not (item is None or item in cls.neutral.get(key, ()))
        }

    @classmethod
    def checked(cls, value: Json) -> Self:
        try:
            return cls.model_validate(value)
        except pydantic.ValidationError as e:
            raise _first_error(e) from None


def _small(value: Any) -> Any:
    if (size := len(json.dumps(value, ensure_ascii=False))) > MOST_SCHEMA_CHARACTERS:
        raise ValueError(
            f"It has {size:,} characters, over the limit of {MOST_SCHEMA_CHARACTERS:,}. Shorten it"
        )
    return value


Small = BeforeValidator(_small)


def either(wanted: str) -> WrapValidator:
    """One message for a union, where pydantic would give one for each member."""

    def validate(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(f"Give {wanted}, not {brief(value)}") from None

    return WrapValidator(validate)


def by_type(default: str | None = None, **kinds: type[Fields]) -> PlainValidator:
    """An object whose `type` picks its class. pydantic's own unions put that in an error's path."""

    def validate(value: Any) -> Fields:
        if not isinstance(value, dict):
            raise ValueError(f"Input should be an object, got {brief(value)}")
        kind = value.get("type") or default
        if not (isinstance(kind, str) and kind in kinds):
            fault = f"This server does not support the type {brief(kind)}"
            raise ValueError(f"{fault if kind else 'It has no type'}. Use {', '.join(kinds)}")
        return kinds[kind].model_validate({k: v for k, v in value.items() if k != "type"})

    return PlainValidator(validate)


def text_as(key: str, **others: str) -> BeforeValidator:
    """For a list of objects, of which a string stands for one that has it under `key`."""
    return BeforeValidator(lambda v: [{**others, key: v}] if isinstance(v, str) else v)


def json_object(data: bytes) -> Json:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no number")

    try:
        value = json.loads(
            data, object_pairs_hook=strict_json.marking_repeats, parse_constant=refuse
        )
        strict_json.check(value)
    except RecursionError:
        raise APIError(strict_json.TOO_DEEP) from None
    except ValueError as e:
        raise APIError(f"The body is not valid JSON: {str(e).rstrip('.')}.") from None
    if not isinstance(value, dict):
        raise APIError(f"The body must be a JSON object, got {brief(value)}.")
    return value


def _first_error(error: pydantic.ValidationError) -> APIError:
    fault = error.errors(include_url=False)[0]
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in fault["loc"])
    field = path.removeprefix(".")
    match fault["type"]:
        case "extra_forbidden":
            return invalid(field, "This server does not support that field. Leave it out.")
        case "missing":
            return invalid(field, "That field is required. Add it.")
        case "value_error":
            return invalid(field, f"{fault['ctx']['error']}.")
        case "model_type":
            return invalid(field, f"Input should be an object, got {brief(fault['input'])}.")
    return invalid(field, f"{fault['msg']}, got {brief(fault['input'])}.")
