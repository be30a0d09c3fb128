"""The server's socket, its limits and the pages that may call it. None needs the extra `serve`."""

import dataclasses
import ipaddress
import re
import socket

from jaxllama.errors import SettingError
from jaxllama.utils.checks import brief, check_options, checked_integer, integer, number, option

# Left to itself, the system would buffer megabytes for a client that has stopped reading.
_SEND_BUFFER_BYTES = 2**16
_BACKLOG = 2048
_DAY_S = 86_400
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_USUAL_PORTS = {"http": 80, "https": 443}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerLimits:
    max_requests: int | None = option(
        None, "Open at once. More get a 429. By default, four batches, or at least 256.", integer(1)
    )
    max_body_bytes: int = option(4 * 2**20, "A larger request gets a 413.", integer(1))
    stall_timeout_s: float = option(
        30.0, "Drops a client that stalls this long.", number(0.1, _DAY_S, "seconds")
    )
    shutdown_timeout_s: float = option(
        20.0, "For open requests after SIGTERM.", number(0, _DAY_S, "seconds")
    )
    max_stored_bytes: int = option(
        256 * 2**20, "For the responses that are kept. The oldest go first.", integer(0)
    )
    store_timeout_s: float = option(
        3600.0, "How long a response is kept.", number(0, 30 * _DAY_S, "seconds")
    )

    def __post_init__(self) -> None:
        check_options(self)


def listen(host: str, port: int, limits: ServerLimits) -> socket.socket:
    """Connections inherit its options."""
    checked_integer("--port", port, 0, 2**16 - 1)
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as e:
        raise SettingError(
            f"Cannot listen on {host}:{port}: {e}. Choose another --port, and a --host that is "
            "an address of this machine."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # A closing connection waits for its client to read the rest, and a stalled one never does.
        patience_ms = round(1000 * (limits.stall_timeout_s + 10))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)
    return listener


def is_local(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def checked_origin(given: str) -> str:
    """As a browser writes it in the header Origin, with which it is compared."""
    if (text := given.strip().lower()) == "*":
        return text
    if not (found := _ORIGIN.fullmatch(text)):
        raise SettingError(
            f"--cors_origins has {brief(given)}, which is no origin. Give a scheme, a host in "
            "ASCII and any port, with no path, as in http://localhost:3000. * allows every page."
        )
    scheme, host, port = found.groups()
    is_usual = port is None or int(port) == _USUAL_PORTS.get(scheme)
    return f"{scheme}://{host}" if is_usual else f"{scheme}://{host}:{int(port)}"
