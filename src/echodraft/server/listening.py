"""Taking the server's addresses. It is done before the model is loaded, so that a clash shows at once."""

import errno
import os
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from echodraft.config.server import ServerConfig
from echodraft.util.errors import EchodraftError


@contextmanager
def bound(config: ServerConfig) -> Iterator[list[socket.socket]]:
    """Yield a socket for each host. Connections are refused until they listen."""
    _check_tls(config)
    with ExitStack() as stack:
        listeners = []
        for host in config.host:
            try:
                if host.endswith(".sock"):
                    listeners.append(_unix(Path(host), stack))
                else:
                    listeners.append(_tcp(host, config.port, stack))
            except (OSError, UnicodeError) as error:
                cause = getattr(error, "strerror", None) or error
                raise EchodraftError(
                    f"Cannot listen on {host}:{config.port}: {cause}. Choose another --host or --port."
                ) from None
        yield listeners


def url_of(listener: socket.socket, config: ServerConfig) -> str:
    address = listener.getsockname()
    if isinstance(address, str):
        return f"unix:{address}"
    host, port = address[:2]
    if ":" in host:  # IPv6
        host = f"[{host}]"
    scheme = "https" if config.ssl_key_file else "http"
    return f"{scheme}://{host}:{port}{config.api_prefix}"


def _tcp(host: str, port: int, stack: ExitStack) -> socket.socket:
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = stack.enter_context(socket.socket(family, kind, protocol))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
    listener.bind(address)
    return listener


def _unix(path: Path, stack: ExitStack) -> socket.socket:
    if not hasattr(socket, "AF_UNIX"):
        raise EchodraftError(f"Cannot listen on {path}: Python has no Unix sockets here. Give --host an address.")
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # a killed server left it
            path.unlink()
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(path))
    stack.callback(path.unlink, missing_ok=True)
    return listener


def _check_tls(config: ServerConfig) -> None:
    try:
        if config.ssl_cert_file:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.ssl_cert_file, config.ssl_key_file, "")
    except OSError as error:
        raise EchodraftError(
            f"Cannot use {config.ssl_key_file} and {config.ssl_cert_file} for TLS ({error.strerror}). "
            "They must be a PEM key with no passphrase, and its certificate."
        ) from None
