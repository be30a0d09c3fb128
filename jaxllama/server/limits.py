"""What a client may ask of the server. docs/serving.md states each."""

import dataclasses

from jaxllama.utils.checks import check_number, checked_integer

MOST_CHOICES = 128  # in a request: its prompts times `n`
MOST_LOGPROBS = 20  # fewer than the sampler always finds, so that none needs its own program
MOST_SCHEMA_CHARACTERS = 100_000
_DAY_S = 86_400


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """Those that flags set."""

    max_requests: int = 256
    max_body_bytes: int = 4 * 2**20
    stall_timeout_s: float = 30.0
    shutdown_timeout_s: float = 20.0

    def __post_init__(self) -> None:
        checked_integer("--max_requests", self.max_requests, 1)
        checked_integer("--max_body_bytes", self.max_body_bytes, 1)
        check_number("--stall_timeout_s", self.stall_timeout_s, 0.1, _DAY_S, "seconds")
        check_number("--shutdown_timeout_s", self.shutdown_timeout_s, 0, _DAY_S, "seconds")
