"""Take a model and its test data out of a tar archive.

No member's own path is ever written to, and nothing but plain files is read.
"""

import re
import shutil
import tarfile
import zlib
from pathlib import Path, PurePosixPath

from onnxsmith.errors import OnnxsmithError, one_line
from onnxsmith.files import leaves_its_folder

MOST_MEMBERS = 10_000
SPARE_BYTES = 2_000_000_000  # that an archive may unpack to, beyond its model
_TEST_FILE = re.compile(r"test_data_set_\d{1,6}/(input|output)_\d{1,6}\.pb", re.ASCII)


def unpack(archive: Path, folder: Path, model_bytes: int) -> list[Path]:
    """The test data goes into `folder`. Returns the ONNX files, which get numbers for names."""
    models: list[Path] = []
    room = model_bytes + SPARE_BYTES
    try:
        with tarfile.open(archive, "r|*") as members:
            for count, member in enumerate(members, 1):
                if leaves_its_folder(member.name) or not (member.isfile() or member.isdir()):
                    raise ValueError(f"{member.name!r} is a link, a device or a way out of it")
                if count > MOST_MEMBERS or (room := room - member.size) < 0:
                    raise ValueError("it unpacks to far more than its model")
                parts = PurePosixPath(member.name).parts
                if not member.isfile():
                    continue
                if _TEST_FILE.fullmatch(name := "/".join(parts[-2:])):
                    target = folder / name
                elif name.lower().endswith(".onnx") and member.size == model_bytes:
                    models.append(target := folder / f"{len(models)}.onnx")
                else:
                    continue
                target.parent.mkdir(parents=True, exist_ok=True)
                content = members.extractfile(member)
                assert content is not None
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (tarfile.TarError, EOFError, zlib.error, ValueError) as error:
        raise OnnxsmithError(f"its archive is refused: {one_line(error, 200)}") from error
    return models
