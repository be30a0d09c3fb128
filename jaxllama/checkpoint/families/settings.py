"""A setting is some keys of a config.json, with the way to read them and to write them again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxllama.checkpoint.config_file import ConfigFile
from jaxllama.config import ModelConfig

Values = dict[str, Any]


class Setting(NamedTuple):
    keys: tuple[str, ...]
    read: Callable[[ConfigFile, ModelConfig], Values]  # more fields for the config so far
    write: Callable[[ModelConfig], Values]


def flag(key: str) -> Setting:
    """For a field of the same name."""
    return Setting(
        (key,),
        read=lambda file, _: {key: file.flag(key)},
        write=lambda config: {key: getattr(config, key)},
    )


def number(key: str, field: str, default: float | None = None) -> Setting:
    return Setting(
        (key,),
        read=lambda file, _: {field: file.number(key) if key in file else default},
        write=lambda config: {key: getattr(config, field)},
    )


def divisor(key: str, field: str) -> Setting:
    """For a field that multiplies."""
    return Setting(
        (key,),
        read=lambda file, _: {field: 1 / file.number(key, 1)},
        write=lambda config: {key: 1 / getattr(config, field)},
    )
