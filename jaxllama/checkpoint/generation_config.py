"""How a model's makers say that it should generate."""

from pathlib import Path
from typing import Any

from jaxllama.errors import CheckpointError
from jaxllama.utils.files import read_json

GENERATION_CONFIG = "generation_config.json"
# The config and the tokenizer hold the tokens, and the rest tells only who wrote the file.
_NO_SETTINGS = (
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("transformers_version", "_from_model_config", "_commit_hash"),
)


def stated_sampling(folder: Path) -> dict[str, Any]:
    """All the file's settings, so that a saved model keeps even those that we cannot honour."""
    path = folder / GENERATION_CONFIG
    values = read_json(path, CheckpointError) if path.exists() else {}
    return {key: x for key, x in values.items() if x is not None and key not in _NO_SETTINGS}
