"""A model on the ONNX Runtime of another environment, as a runner like any other."""

import json
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith.errors import InputError, OnnxsmithError, one_line
from onnxsmith.model.signature import Feed, Outputs

_GUEST = Path(__file__).with_name("guest.py")


def find_python(given: str) -> str:
    """An interpreter, or an environment's folder. A link is not followed out of its environment."""
    path = Path(given).expanduser()
    places = [path / "bin/python", path / "Scripts/python.exe"] if path.is_dir() else [path]
    if found := next(filter(None, map(shutil.which, places)), None):
        return found
    raise InputError(f"{given}: is no Python. Give --python an interpreter or its environment.")


class Guest:
    def __init__(self, process: "subprocess.Popen[str]", folder: Path) -> None:
        self._process = process
        self._folder = folder
        try:
            self.version = str(self._reply()["version"])
        except OnnxsmithError as error:
            raise InputError(
                f"{process.args[0]}: cannot start ONNX Runtime ({error}). Install it there."  # type: ignore[index,str-bytes-safe]
            ) from error

    def __call__(self, names: Sequence[str] | None, feed: Feed, /) -> Outputs:
        assert self._process.stdin is not None and names is None
        arrays = (array.astype(str) if array.dtype == object else array for array in feed.values())
        np.savez(self._folder / "feed.npz", *arrays)
        with suppress(BrokenPipeError):  # its last reply says why
            print(json.dumps(list(feed)), file=self._process.stdin, flush=True)
        others = self._reply()["others"]
        with np.load(self._folder / "answer.npz") as tensors:
            return [tensors.get(str(index), other) for index, other in enumerate(others)]

    def _reply(self) -> Any:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line.startswith("{"):
            raise OnnxsmithError(f"it ended with status {self._process.wait()}")
        if "error" in (reply := json.loads(line)):
            raise OnnxsmithError(one_line(reply["error"]))
        return reply


@contextmanager
def in_other_python(python: str, graph: Path, folder: Path) -> Iterator[Guest]:
    # Isolated, so that neither this environment's packages nor the script's neighbours are seen.
    command = [python, "-I", str(_GUEST), str(graph), str(folder)]
    pipe = subprocess.PIPE
    process = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
    )
    try:
        yield Guest(process, folder)
    finally:
        process.kill()
        with suppress(OSError, ValueError):
            process.communicate()
