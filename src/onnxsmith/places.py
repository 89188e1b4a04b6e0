"""A folder or a web address that files are fetched from."""

import ipaddress
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from onnxsmith.errors import InputError

Address = Path | str  # a file, or a URL


def parse_address(given: str | os.PathLike[str], what: str) -> Address:
    written = os.fspath(given).strip()
    if "://" not in written:
        return Path(written).expanduser().absolute()
    with suppress(ValueError):
        url = urlsplit(written)
        # A slash in a password ends the host early, and the rest would be shown as the path.
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return written
    raise InputError(
        f"{what} is neither a path nor an http:// or https:// URL. In a password, write / as %2F."
    )


def below(address: Address, name: str) -> Address:
    """A URL keeps its query, which may be a token."""
    if isinstance(address, Path):
        return address / name
    url = urlsplit(address)
    return url._replace(path=f"{url.path.rstrip('/')}/{quote(name)}").geturl()


def parent_of(address: Address) -> Address:
    if isinstance(address, Path):
        return address.parent
    url = urlsplit(address)
    return url._replace(path=url.path.rpartition("/")[0]).geturl()


def shown(address: Address) -> str:
    """Without the password or the token that a URL may hold."""
    if isinstance(address, Path):
        return str(address)
    url = urlsplit(address)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"
