"""The `onnxsmith` command: parse, dispatch, and turn failures into a message and a status."""

import argparse
import errno
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from onnxsmith import __version__
from onnxsmith.cli import (
    bench,
    cache,
    compare,
    compile,
    engines,
    export,
    generate,
    inspect,
    optimize,
    recommend,
    registry,
    run,
    serve,
    zoo,
)
from onnxsmith.cli.terminal import show_error, show_warning
from onnxsmith.errors import InputError, OnnxsmithError, OnnxsmithWarning
from onnxsmith.scratch import remove_abandoned

_COMMANDS = {
    "optimize": optimize,
    "run": run,
    "generate": generate,
    "export": export,
    "inspect": inspect,
    "compare": compare,
    "bench": bench,
    "compile": compile,
    "cache": cache,
    "engines": engines,
    "registry": registry,
    "serve": serve,
    "zoo": zoo,
    "recommend": recommend,
}
_INTERRUPTED = 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    # As an exception, so that workers and temporary files are cleaned up. `nohup` is respected.
    previous = {
        number: signal.signal(number, lambda received, _: sys.exit(128 + received))
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        remove_abandoned()
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("always", OnnxsmithWarning)
            warnings.showwarning = lambda message, *_, **__: show_warning(str(message))
            status: int | None = _COMMANDS[arguments.command].execute(arguments)
            sys.stdout.flush()
    except OnnxsmithError as error:
        show_error(str(error), arguments.json)
        return 2 if isinstance(error, InputError) else 1
    except ModuleNotFoundError as error:  # as with requirements-runtime.txt
        message = f"This install lacks {error.name}. Install onnxsmith with its dependencies."
        show_error(message, arguments.json)
        return 1
    except BrokenPipeError:  # as in `onnxsmith run ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        show_error(
            f"{error.filename}: {error.strerror}." if error.filename else str(error), arguments.json
        )
        return 1 if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM) else 2
    except KeyboardInterrupt:
        show_error("Interrupted.", arguments.json)
        return _INTERRUPTED
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return status or 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnxsmith",
        description="Make a trained model faster, within an accuracy budget that is measured.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"onnxsmith {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON document")
    return parser
