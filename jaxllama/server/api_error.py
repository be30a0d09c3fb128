"""A request's failure, in OpenAI's shape and in Anthropic's."""

from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import Response

from jaxllama.utils import strict_json

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class APIError(Exception):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        """This shape has no place for the field, so the message begins with it."""
        message = str(self)
        if self.param and not message.startswith(self.param):
            message = f"{self.param}: {message}"
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def response(self, request: HTTPConnection) -> Response:
        path, headers = request.scope["path"], request.headers
        is_anthropics = path.startswith("/v1/messages") or "anthropic-version" in headers
        text = strict_json.dumps(self.for_anthropic() if is_anthropics else self.for_openai())
        return Response(text, self.status, _HEADERS.get(self.status), "application/json")


def invalid(field: str, fault: str, code: str | None = None) -> APIError:
    return APIError(f"{field}: {fault}", field, code=code)
