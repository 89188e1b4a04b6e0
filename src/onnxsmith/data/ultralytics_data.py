"""The images and the class names that Ultralytics' data.yaml lists."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from onnxsmith.data.delimited import opened_text, text_lines
from onnxsmith.data.folders import visible_files
from onnxsmith.data.images import is_image
from onnxsmith.errors import InputError, one_line

YAML_SUFFIXES = (".yaml", ".yml")
_MOST_BYTES = 1_000_000
_Places = str | list[str] | None


class _Dataset(Struct):
    """Its `download`, which is a script, is never run."""

    path: str | None = None
    val: _Places = None
    test: _Places = None
    train: _Places = None
    names: list[str | int | bool] | dict[int, str | int | bool] = []


def listed_images(path: Path) -> Iterator[Path]:
    """Those of `val`; without that, of `test` or `train`."""
    dataset = _read(path)
    if not (places := dataset.val or dataset.test or dataset.train):
        raise InputError(
            f"{path}: names no `val`, `test` or `train` images. Add a folder as `val`."
        )
    for written in [places] if isinstance(places, str) else places:
        place = _found(written, dataset, path)
        if place.is_dir():
            images = list(filter(is_image, visible_files(place)))
        else:
            names = filter(None, map(str.strip, text_lines(place)))
            images = [place.parent / name.replace("\\", "/") for name in names]
        if not images:
            raise InputError(f"{place}: holds no images, though {path.name} names it.")
        yield from images


def listed_names(path: Path) -> dict[int, str]:
    names = _read(path).names
    numbered = names.items() if isinstance(names, dict) else enumerate(names)
    return {number: str(name) for number, name in numbered}


def _read(path: Path) -> _Dataset:
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path}: is over 1 MB, and so no data.yaml of Ultralytics'.")
    with opened_text(path) as file:
        text = file.read()
    try:
        return msgspec.yaml.decode(text, type=_Dataset, strict=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(
            f"{path}: is not a data.yaml of Ultralytics' ({one_line(error, 160)}). Correct it."
        ) from error


def _found(written: str, dataset: _Dataset, path: Path) -> Path:
    """`path` is often that of another machine, and Roboflow writes a needless ../ in front."""
    folder, name = path.parent, written.replace("\\", "/")
    root = Path((dataset.path or "").replace("\\", "/")).expanduser()
    roots = (folder / root, folder, folder / "datasets" / root, root)
    places = (each / own for own in (name, name.removeprefix("../")) for each in roots)
    if found := next((each for each in places if each.exists()), None):
        return found
    raise InputError(f"{path}: names {written!r}, which is not in {roots[0]}. Correct its `path`.")
