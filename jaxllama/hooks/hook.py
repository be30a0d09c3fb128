"""`Hook`: a function of one token, with parameters that are data."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.utils.checks import brief, check_flag


@dataclasses.dataclass(frozen=True, eq=False)
class Hook:
    """`fn(x, position, params)` gets one token's value at a site, and gives what replaces it.

    `params` is a pytree of arrays or numbers. They are traced, so new values compile nothing. With
    `per_prompt`, each has a first axis over the prompts, and `fn` gets its own prompt's part.
    """

    fn: Callable[[Any, Any, Any], Any]
    params: Any = None
    per_prompt: bool = False

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise SettingError(f"A Hook's fn must be a function, got {brief(self.fn)}.")
        check_flag("per_prompt", self.per_prompt)
