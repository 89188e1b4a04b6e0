"""A folder or a web address that files are fetched from."""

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
        if (url := urlsplit(written)).scheme in ("http", "https") and url.hostname:
            return written
    raise InputError(f"{what} is neither a path nor an http:// or https:// URL.")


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
