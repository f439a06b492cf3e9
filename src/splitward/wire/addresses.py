"""HOST:PORT."""

import ipaddress
import re

from splitward.errors import InputError


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise InputError(f"address {address!r} must be HOST:PORT")
    return found[1], int(found[2])


def is_loopback(host: str) -> bool:
    """Whether dialling `host` stays on this machine, by its spelling alone."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return f".{host}".lower().rstrip(".").endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
