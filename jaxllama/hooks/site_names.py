"""Checks the names of sites that a user gives."""

from collections.abc import Iterable
from typing import Any

from jaxllama.config import ModelConfig
from jaxllama.errors import SettingError
from jaxllama.model.sites import EMBED, INSIDE_BLOCK, NORM, PATTERN, site_shapes
from jaxllama.utils.checks import brief


def checked_sites(given: Any, config: ModelConfig, patterns: bool = False) -> tuple[str, ...]:
    """From one name or several. Attention's patterns are refused unless `patterns`."""
    given = given.tolist() if hasattr(given, "tolist") else given
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    known = site_shapes(config)
    for name in names:
        if not isinstance(name, str) or name not in known:
            inside = ", ".join(f"'blocks.N{part}'" for part in INSIDE_BLOCK)
            raise SettingError(
                f"There is no site {brief(name)}. Use {EMBED!r}, {NORM!r}, 'blocks.0' to "
                f"'blocks.{config.n_layers - 1}', or inside a block {inside}."
            )
        if name.endswith(PATTERN) and not patterns:
            raise SettingError(
                f"{name!r} cannot be hooked or captured, because attention's kernels never hold "
                "it. Read it with llm.activations, or hook the heads' outputs at "
                f"{name.replace('.pattern', '.heads')!r}."
            )
    return tuple(dict.fromkeys(names))
