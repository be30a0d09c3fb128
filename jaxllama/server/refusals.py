"""Errors in the shape that OpenAI's clients read."""

from typing import Any

from starlette.responses import Response

from jaxllama.utils import strict_json

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> Response:
        text = strict_json.dumps(self.as_json())
        return Response(text, self.status, _HEADERS.get(self.status), "application/json")


def bad_field(field: str, fault: str) -> Refusal:
    return Refusal(f"{field}: {fault}", field)
