"""Serve bundles, or the registry, over the Open Inference Protocol."""

import logging
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from onnxsmith.cli.flags import add_function_flags, add_ray_flag, given_options, name_and_value
from onnxsmith.cli.terminal import plain, prints_aside, show, show_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "bundles", nargs="*", type=Path, metavar="BUNDLE", help="with none, the registry"
    )

    def group(title: str) -> Any:
        return partial(parser.add_argument_group(title).add_argument, default=SUPPRESS)

    add = group("address and access")
    add("--host", help="default: 127.0.0.1; any but loopback needs a token or --no-auth")
    add("--port", type=int, help="for HTTP (default: 8000); 0 takes a free one")
    add("--grpc-port", type=int, metavar="PORT", help="default: the next")
    add("--token-file", type=Path, metavar="FILE", help="or set ONNXSMITH_TOKEN")
    add("--no-auth", action="store_true", help="let anyone call")
    add("--tls-cert", type=Path, metavar="FILE", help="PEM, for both ports")
    add("--tls-key", type=Path, metavar="FILE")
    add("--tls-client-ca", type=Path, metavar="FILE", help="demand certificates that it signed")

    add = group("models")
    add(
        "--model",
        dest="models",
        action="append",
        metavar="NAME",
        help="of the registry's, only this",
    )
    add("--standby", type=int, metavar="N", help="former live versions kept warm (default: 1)")
    pairs = partial(add, action="append", type=partial(name_and_value, "large=small"))
    pairs("--fallback", dest="fallbacks", metavar="NAME=LIGHTER", help="answers when NAME cannot")
    add("--streams", type=int, metavar="N", help="calls side by side (default: by the load)")

    add_ray_flag(several := parser.add_argument_group("several machines"), "the models")
    several.add_argument(
        "--replicas", type=int, default=SUPPRESS, metavar="N", help="of each version (default: 1)"
    )

    add_function_flags(parser)

    add = group("limits")
    add("--max-batch", type=int, metavar="ROWS", help="default: 32; 1 joins no requests")
    add("--max-queue", type=int, metavar="N", help="requests waiting for a version (default: 128)")
    add("--max-body", metavar="SIZE", help="default: 64MB")
    add("--timeout", metavar="TIME", help="the longest that a request may take (default: 30s)")
    add("--drain-delay", metavar="TIME", help="go on serving for this long after SIGTERM")

    add = group("watching")
    add("--replay", metavar="SHARE", help="of requests, on the source model (default: 1%%)")
    pairs = partial(add, action="append", type=partial(name_and_value, "latency=200ms"))
    pairs("--alert", dest="alerts", metavar="NAME=LIMIT", help="errors=5%%, latency=1s, memory=2GB")
    add("--webhook", metavar="URL", help="is sent each alert; or set ONNXSMITH_WEBHOOK")


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record)).plain  # a name cannot forge a line


def execute(arguments: Namespace) -> None:
    from onnxsmith.workflows.serve import serve

    stdout = sys.stdout

    def announce(addresses: dict[str, Any]) -> None:
        with redirect_stdout(stdout):
            if arguments.json:
                show_json(addresses)
            else:
                http, grpc = addresses["http"], addresses["grpc"]
                show(f"Ready on {http} (HTTP and status) and {grpc} (gRPC).")
        stdout.flush()

    handler = logging.StreamHandler()
    handler.setFormatter(_TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger().addHandler(handler)
    logging.getLogger("onnxsmith.serve").setLevel(logging.INFO)
    try:
        with prints_aside():
            serve(on_ready=announce, **given_options(arguments))
    finally:
        logging.getLogger().removeHandler(handler)
