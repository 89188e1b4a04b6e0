"""Bring one entry's files into a folder of the cache, and keep them whole."""

import hashlib
import json
import re
import shutil
from pathlib import Path, PurePosixPath

from filelock import FileLock
from rich.filesize import decimal

from onnxsmith.cache.location import zoo_folder
from onnxsmith.errors import OnnxsmithError
from onnxsmith.files import write_whole
from onnxsmith.progress import Progress
from onnxsmith.zoo.archives import unpack
from onnxsmith.zoo.downloads import download, is_whole
from onnxsmith.zoo.entries import Entry, File
from onnxsmith.zoo.listing import Zoo

TEST_DATA = "test-data"  # a folder beside the model


def pull(zoo: Zoo, entry: Entry, with_test_data: bool, progress: Progress) -> Path:
    """Each file is hashed every time, and fetched only if it is missing or damaged."""
    content = hashlib.sha256(repr((entry.files, entry.archive)).encode()).hexdigest()[:12]
    name = re.sub(r"[^\w.-]", "_", entry.name, flags=re.ASCII)[:80]
    folder = zoo_folder() / f"{name}-{content}"
    folder.mkdir(parents=True, exist_ok=True)

    def fetch(file: File, path: str, target: Path) -> None:
        def show(count: int) -> None:
            amounts = f"{decimal(count)} of {decimal(file.size)}"
            progress.working_on(f"Downloading {PurePosixPath(path).name} ({amounts})")

        if not is_whole(target, file):
            download(zoo.address(entry, path), file, target, show)

    progress.working_on(f"Fetching {entry.name}")
    with FileLock(folder.with_name(f"{folder.name}.lock")):
        if entry.archive and with_test_data and not (folder / TEST_DATA).is_dir():
            fetch(entry.archive, entry.archive.path, archive := folder / ".archive")
            _unpack(entry, archive, folder)
        for file in entry.files:
            fetch(file, str(PurePosixPath(entry.folder, file.path)), folder / file.path)
        for name, settings in entry.settings.items():
            write_whole(folder / name, json.dumps(settings, indent=2).encode())
    return folder


def _unpack(entry: Entry, archive: Path, folder: Path) -> None:
    """Its copy of the model saves a second download, if that is the listed one."""
    [graph] = (file for file in entry.files if file.path == entry.graph)
    shutil.rmtree(unfinished := folder / ".unpacking", ignore_errors=True)
    unfinished.mkdir()
    try:
        for model in unpack(archive, unfinished, graph.size):
            if is_whole(model, graph):
                model.replace(folder / graph.path)
            model.unlink(missing_ok=True)
        unfinished.rename(folder / TEST_DATA)
    except OnnxsmithError as error:
        raise OnnxsmithError(f"{entry.name}: {error}.") from error
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        archive.unlink()
