"""All the models on offer, and where each one's files are."""

import difflib
import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib import resources
from pathlib import Path, PurePosixPath

import msgspec

from onnxsmith.cache.location import zoo_folder
from onnxsmith.errors import InputError, OnnxsmithError
from onnxsmith.files import write_whole
from onnxsmith.places import Address, below, parent_of, parse_address, shown
from onnxsmith.progress import Progress
from onnxsmith.zoo.downloads import DownloadError, read_small
from onnxsmith.zoo.entries import Entry, ZooTask
from onnxsmith.zoo.manifests import ONNX_ZOO, parse_manifest, with_known_preprocessing

MANIFEST_NAME = "ONNX_HUB_MANIFEST.json"
# The zoo is closed to new models, and this is its last commit. Its files have moved to the hub.
_ONNX_ZOO_AT = (
    "https://raw.githubusercontent.com/onnx/models/b1eeaa1ac722dcc1cd1a8284bde34393dab61c3d"
)
_ONNX_ZOO_REPOSITORY = "onnxmodelzoo/legacy_models"
_WITHOUT_TORCH = ("squeezenet1.1-7", "mobilenetv2-12", "resnet18-v2-7", "resnet50-v2-7")
_MOST_BYTES = 50_000_000


@cache
def catalogue() -> list[Entry]:
    content = resources.files(__package__).joinpath("catalogue.json").read_bytes()
    return msgspec.json.decode(content, type=list[Entry])


class Zoo:
    """A team's manifest takes the place of the ONNX Model Zoo's. A mirror has everyone's files."""

    def __init__(
        self, progress: Progress, manifest: str | None = None, mirror: str | None = None
    ) -> None:
        manifest = manifest or os.environ.get("ONNXSMITH_ZOO_MANIFEST")
        mirror = mirror or os.environ.get("ONNXSMITH_ZOO_MIRROR")
        self._progress = progress
        self._own = parse_address(manifest, "The manifest") if manifest else None
        self._mirror = parse_address(mirror, "The mirror") if mirror else None

    @property
    def own_entries(self) -> list[Entry]:
        """Those of the team's manifest."""
        return self._listed if self._own else []

    def entries(self) -> list[Entry]:
        try:
            listed = self._listed
        except DownloadError as error:
            if self._own or self._mirror:
                raise
            self._progress.warn(f"Only the catalogue is searched: {error}")
            listed = []
        names = {entry.name.casefold() for entry in listed}
        return [*(each for each in catalogue() if each.name.casefold() not in names), *listed]

    def offered_for(self, tasks: Sequence[ZooTask], has_torch: bool) -> list[Entry]:
        """Those that can take users' images or text: the catalogue's, and the team's own."""
        offered = {each.name.casefold(): each for each in (*catalogue(), *self.own_entries)}
        found = [entry for entry in offered.values() if entry.task in tasks]
        if "image-classification" in tasks and not has_torch and not self._own:
            found += [entry for entry in self.entries() if entry.name in _WITHOUT_TORCH]
        return found

    def find(self, written: str) -> Entry:
        """By its name, or else by a title: of its versions, the one with the newest opset."""
        wanted = written.strip().removeprefix("zoo:").casefold().removesuffix(".onnx")
        near = [*self.own_entries, *catalogue()]  # the zoo's manifest need not be fetched for these
        if found := next((each for each in near if each.name.casefold() == wanted), None):
            return found
        entries = [*catalogue(), *self._listed]
        named = [each for each in entries if each.name.casefold() == wanted]
        named = named or [each for each in entries if each.title.casefold() == wanted]
        if named:
            return max(named, key=lambda entry: entry.opset or 0)
        names = {each.name.casefold(): each.name for each in entries}
        alike = [names[name] for name in difflib.get_close_matches(wanted[:100], names)]
        hint = f"Did you mean {' or '.join(alike)}?" if alike else "Try `onnxsmith zoo search`."
        raise InputError(f"The zoo has no model {written!r}. {hint}")

    def address(self, entry: Entry, path: str) -> Address:
        """Of a path from the top of the entry's repository, or from its manifest's folder."""
        if self._mirror:
            return below(self._mirror, str(PurePosixPath(entry.repository or "", path)))
        if self._own and not entry.repository:
            return below(parent_of(self._own), path)
        from huggingface_hub import hf_hub_url  # which knows HF_ENDPOINT

        return hf_hub_url(entry.repository or _ONNX_ZOO_REPOSITORY, path, revision=entry.revision)

    @cached_property
    def _listed(self) -> list[Entry]:
        if self._own:
            return self._read(self._own, shown(self._own), is_final=False)
        address = below(self._mirror or _ONNX_ZOO_AT, MANIFEST_NAME)
        entries = self._read(address, ONNX_ZOO, is_final=not self._mirror)
        return list(map(with_known_preprocessing, entries))

    def _read(self, address: Address, name: str, is_final: bool) -> list[Entry]:
        """One that may change is fetched each time, and its last copy serves when that fails."""
        if isinstance(address, Path):
            return parse_manifest(read_small(address, _MOST_BYTES), name)
        copy = zoo_folder() / f"{hashlib.sha256(shown(address).encode()).hexdigest()[:16]}.json"
        earlier = None
        with suppress(OSError, OnnxsmithError):
            earlier = parse_manifest(copy.read_bytes(), name)
        if earlier is not None and is_final:
            return earlier
        self._progress.working_on(f"Fetching the manifest of {name}")
        try:
            content = read_small(address, _MOST_BYTES)
        except DownloadError as error:
            if earlier is None:
                raise
            day = time.strftime("%Y-%m-%d", time.localtime(copy.stat().st_mtime))
            self._progress.warn(f"{error} Using the copy of {day}.")
            return earlier
        entries = parse_manifest(content, name)
        with suppress(OSError):
            copy.parent.mkdir(parents=True, exist_ok=True)
            write_whole(copy, content)
        return entries
