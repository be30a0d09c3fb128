"""Reads a model's JSON configs with typed access, and errors that name the file and the key."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxllama.errors import CheckpointError, error_context
from jaxllama.utils.files import read_json

GENERATION_CONFIG = "generation_config.json"
# The config and the tokenizer hold the tokens, and the rest tells only who wrote the file.
_NO_SETTINGS = (
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("transformers_version", "_from_model_config", "_commit_hash"),
)


class ConfigFile:
    """A key that is null counts as absent. One without a default is required."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self._given = values

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ConfigFile":
        """These fill only the keys that are left out, so a null can still turn one off."""
        return ConfigFile({**defaults, **self._given})

    def size(self, key: str, default: int | None = None, smallest: int = 1) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not smallest <= value < 2**31 or value % 1:
            kind = "a positive integer" if smallest else "0 or a positive integer"
            raise _wrong(key, value, f"{kind} below 2**31")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < 3e38:
            raise _wrong(key, value, "a positive, finite number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise _wrong(key, value, "true or false")
        return bool(value)

    def section(self, key: str) -> "ConfigFile":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise _wrong(key, value, "an object")
        return ConfigFile(value)

    def per_layer(self, key: str, default: Sequence[Any], *supported: object) -> Sequence[Any]:
        """A list as long as `default`, of `supported` values."""
        value = self._get(key, list(default))
        if not isinstance(value, list) or len(value) != len(default):
            raise _wrong(key, value, f"a list with an entry for each of the {len(default)} layers")
        for item in value:
            ConfigFile({key: "null" if item is None else item}).require(key, *supported)
        return value

    def token_ids(self, key: str) -> tuple[int, ...]:
        value = self._get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise _wrong(key, value, "a token id or a list of them")
        return tuple(token for token in ids if token >= 0)  # some configs write -1 for none

    def format_version(self, newest: int, fix: str, default: int | None = None) -> int:
        """For a file that jaxllama wrote. One from a later release is refused."""
        if (version := self.size("format_version", default)) > newest:
            raise CheckpointError(
                f"format_version is {version}, and this jaxllama reads up to {newest}. "
                f"Upgrade jaxllama, or {fix}."
            )
        return version

    def require(self, key: str, *supported: object) -> None:
        """Refuses a key that is present with any other value."""
        if key in self and self.values[key] not in supported:
            raise CheckpointError(
                f"{key} is {show(self.values[key])}, which is not supported. "
                f"Use a model with {' or '.join(map(show, supported))}."
            )

    def _get(self, key: str, default: object) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise CheckpointError(f"{key} is missing. Add it, or download the file again.")
        return value


@contextlib.contextmanager
def read_config_file(path: Path) -> Iterator[ConfigFile]:
    """Puts the file's name before any refusal that is raised inside the block."""
    config_file = ConfigFile(read_json(path, CheckpointError))
    with error_context(str(path)):
        yield config_file


def show(value: object) -> str:
    """A value as JSON writes it, shortened for a message."""
    return json.dumps(value)[:80]


def _wrong(key: str, value: object, wanted: str) -> CheckpointError:
    return CheckpointError(f"{key} must be {wanted}, got {show(value)}.")


def read_generation_config(folder: Path) -> dict[str, Any]:
    """All of its settings, so that a saved model keeps even those that we cannot honour."""
    path = folder / GENERATION_CONFIG
    values = read_json(path, CheckpointError) if path.exists() else {}
    return {key: x for key, x in values.items() if x is not None and key not in _NO_SETTINGS}
