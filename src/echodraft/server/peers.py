"""Where a request comes from."""

import ipaddress
from urllib.parse import urlsplit

from fastapi import Request

_LOCAL_NAMES = (".localhost", ".internal")  # neither can be registered; containers reach their host by the second
_PROXY_HEADERS = (
    "forwarded",
    "via",
    "x-forwarded-",
    "x-real-ip",
    "x-client-ip",
    "true-client-ip",
    "cf-connecting-ip",
    "x-envoy-",
    "tailscale-",
)


def is_remote(request: Request) -> bool:
    """Tell whether the response may cross a network: its client is on another machine, or is a proxy.

    A proxy that adds no header still shows itself by the name that it was asked for or, as nginx does, by HTTP/1.0.
    """
    if not request.client or not is_loopback(request.client.host):
        return True
    name = host_name(f"//{request.headers.get('host', 'localhost')}")
    names_this_machine = is_loopback(name) or name in ("0.0.0.0", "::") or f".{name}".endswith(".localhost")
    has_proxy_header = any(header.startswith(_PROXY_HEADERS) for header in request.headers)
    return has_proxy_header or not names_this_machine or request.scope["http_version"] == "1.0"


def host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(name: str) -> bool:
    address = ip_address(name)
    return address is not None and address.is_loopback


def is_local_name(name: str) -> bool:
    return f".{name}".endswith(_LOCAL_NAMES)
