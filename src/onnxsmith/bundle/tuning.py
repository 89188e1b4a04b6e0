"""Add a search on further hardware to a bundle."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from onnxsmith.bundle.answering import bundled_preprocessing
from onnxsmith.bundle.checksums import verify_files
from onnxsmith.bundle.hardware import hardware_name
from onnxsmith.bundle.manifest import REPORT_NAME, Manifest, read_manifest
from onnxsmith.bundle.writing import Staging
from onnxsmith.data.inputs import Preprocessing
from onnxsmith.errors import OnnxsmithError
from onnxsmith.model.locate import ModelFiles


@dataclass(frozen=True)
class EarlierBundle:
    """It settles the model, its preprocessing and its task, so that all machines answer alike."""

    folder: Path
    manifest: Manifest

    @property
    def model(self) -> ModelFiles:
        verify_files(self.folder, self.manifest, (source := self.manifest.variants[-1]).files)
        graph = self.folder / source.graph
        return ModelFiles(self.folder.stem, self.manifest.model, graph, (graph.parent,))

    @property
    def preprocessing(self) -> Preprocessing | None:
        return bundled_preprocessing(self.folder, self.manifest)

    @property
    def text_tower(self) -> "EarlierBundle | None":
        return EarlierBundle(self.folder, tower) if (tower := self.manifest.text_tower) else None

    def joined(self, new: Manifest, stage: Staging, say: Callable[[str], None]) -> Manifest:
        """With its searches, but for one on the same hardware, which the new one replaces."""
        now = read_manifest(self.folder)  # another machine may have added its own meanwhile
        if _identity(now) != _identity(self.manifest):
            raise OnnxsmithError(f"{self.folder}: was replaced during the search. Run it again.")
        kept, own = [], hardware_name(new.variants[0])
        for search in now.searches:
            if hardware_name(search.variants[0]) == own:
                self._check_replacing(search, new, stage.destination)
                say(f"It replaces the earlier winner here, {search.variants[0].recipe}.")
                continue
            stage.add_files(self.folder, now, search.used_files)
            if search is now and (page := self.folder / REPORT_NAME).is_file():
                part = stage.add_part("report", {REPORT_NAME: page})
                search = replace(search, report=f"{part}/{REPORT_NAME}")
            files = {name: stage.files[name] for name in search.used_files}
            kept.append(replace(search, files=files, other_hardware=()))
        return replace(new, other_hardware=tuple(kept), files=stage.files)

    def _check_replacing(self, old: Manifest, new: Manifest, destination: Path) -> None:
        before, now = (each.variants[0].speedup or 0 for each in (old, new))
        is_better = new.search.objective in ("latency", "throughput") and now > before
        is_in_place = destination.resolve() == self.folder.resolve()
        if new.search.stopped_by and is_in_place and not is_better:
            raise OnnxsmithError(
                "The search was stopped before it bettered the earlier one on this hardware, so "
                f"{self.folder} stays as it was. Give it more time, or -o for a new bundle."
            )


def _identity(manifest: Manifest) -> object:
    source = [manifest.files[name] for name in manifest.variants[-1].files]
    return source, manifest.preprocessing, manifest.task
