"""Join a running Ray cluster, with a token and without usage statistics."""

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from urllib.parse import urlsplit

from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.places import is_loopback

NAMESPACE = "onnxsmith"
NODE_ID = "ray.io/node-id"  # the label that Ray gives each node
_CONNECT_SECONDS = 10  # Ray itself would keep trying for minutes


class ClusterError(OnnxsmithError):
    """The cluster cannot go on, whatever the model."""


@contextmanager
def connected(address: str, warn: Callable[[str], None]) -> Iterator[None]:
    """A connection that the caller's own program has made is used, and left open."""
    _check_address(address := address.strip())
    if not find_spec("ray"):
        raise InputError("--ray needs Ray. Install onnxsmith's extra `ray`.")
    # Ray reads these when it is imported.
    if is_loopback(urlsplit(f"//{address}").hostname or ""):
        # Despite its name, this is what keeps Ray from swapping loopback for the network's address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if os.environ.setdefault("RAY_AUTH_MODE", "token").lower() != "token":
        warn("RAY_AUTH_MODE is not `token`, so whoever reaches the cluster can run code on it.")
    import ray

    if ray.is_initialized():
        yield
        return
    if address != "auto":
        _knock(address)
    try:
        quiet = {"log_to_driver": False, "logging_level": logging.CRITICAL}
        ray.init(address, namespace=NAMESPACE, **quiet)
    except Exception as error:  # Ray raises its own types, and several built-in ones
        raise InputError(
            f"Cannot join Ray at {address}: {one_line(error, 1000).removesuffix('.')}. Run this on "
            "one of the cluster's nodes, with its token in RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    """Given nothing or "local", Ray would start a cluster of its own, open to the network."""
    try:
        parts = urlsplit(f"//{address}")
        if address == "auto" or (parts.hostname and parts.port and not parts.path):
            return
    except ValueError:
        pass
    raise InputError(f"--ray is {address!r}. Give the head's HOST:PORT, or auto.")


def _knock(address: str) -> None:
    parts = urlsplit(f"//{address}")
    try:
        socket.create_connection((parts.hostname, parts.port or 0), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({one_line(error)}). Start one with `ray start`."
        ) from error
