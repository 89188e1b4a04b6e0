"""Everything that is printed. Users' text stays text: no markup, and no control characters."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout

import msgspec
from rich import box
from rich import progress as live
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from onnxsmith.errors import visible
from onnxsmith.progress import Progress, reporting_to

_PIPE_WIDTH = 160

_stdout = Console(highlight=False)
_stderr = Console(stderr=True, highlight=False)


def plain(text: str, style: str = "") -> Text:
    escaped = visible(text)
    encoding = _stdout.encoding
    return Text(escaped.encode(encoding, "backslashreplace").decode(encoding), style)


def show(text: str = "", style: str = "") -> None:
    _stdout.print(plain(text, style), soft_wrap=True)


def show_piece(text: str) -> None:
    """Of a text that is still being written. Its lines and tabs stay."""
    parts = re.split(r"([\n\t])", text.replace("\r", ""))
    sys.stdout.write("".join(p if p in ("\n", "\t") else plain(p).plain for p in parts))
    sys.stdout.flush()


def show_note(text: str, style: str = "") -> None:
    _stderr.print(plain(text, style), soft_wrap=True)


def show_warning(message: str) -> None:
    show_note(f"warning: {message}", "yellow")


def show_error(message: str, as_json: bool) -> None:
    show_note(f"error: {message}", "red")
    if as_json:
        show_json({"error": plain(message).plain})


def show_json(document: object) -> None:
    show_bytes([msgspec.json.format(msgspec.json.encode(document)), b"\n"])


def show_bytes(pieces: Iterable[bytes]) -> None:
    sys.stdout.buffer.writelines(pieces)


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[str | Text]], right: Sequence[int] = ()
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, title in enumerate(header):
        if index in right:
            table.add_column(plain(title), justify="right", no_wrap=True)
        else:
            table.add_column(plain(title), overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell) if isinstance(cell, str) else cell for cell in row))
    # A log or a pipe has no width to keep to.
    console = _stdout if _stdout.is_terminal else Console(width=_PIPE_WIDTH)
    with console.capture() as rendered:
        console.print(table)
    print(*(line.rstrip() for line in rendered.get().splitlines()), sep="\n", flush=True)


def prints_aside() -> AbstractContextManager[object]:
    """Ray prints its news to stdout, which is for the result."""
    return redirect_stdout(sys.stderr)


class _LiveProgress(Progress):
    def __init__(self, display: live.Progress) -> None:
        super().__init__()
        self._display = display
        self._line = display.add_task("Starting", total=None)

    def working_on(self, activity: str) -> None:
        self._display.update(self._line, description=plain(activity).plain)

    def say(self, message: str) -> None:
        show_note(message)

    def show_warning(self, message: str) -> None:
        show_warning(message)


@contextmanager
def live_progress() -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would tear the display
    display = live.Progress(
        live.SpinnerColumn("line"),
        live.TimeElapsedColumn(),
        live.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        console=_stderr,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,  # rarely, since it shares the cores with what is being timed
        disable=not _stderr.is_terminal,
    )
    with display, reporting_to(_LiveProgress(display)):
        yield
