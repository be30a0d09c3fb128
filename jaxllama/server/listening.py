"""The server's socket."""

import ipaddress
import socket

from jaxllama.errors import SettingError
from jaxllama.server.limits import ServerLimits
from jaxllama.utils.checks import checked_integer

# Left to itself, the system would buffer megabytes for a client that has stopped reading.
_SEND_BUFFER_BYTES = 2**16
_BACKLOG = 2048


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
