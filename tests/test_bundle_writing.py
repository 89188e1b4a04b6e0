import itertools
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from onnxsmith.bundle.checksums import verify_files
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.bundle.writing import check_destination, staging
from onnxsmith.errors import InputError


class Killed(BaseException):
    pass


def write_other_bundle(destination, like, weights):
    manifest = read_manifest(like)
    with staging(destination) as stage:
        graph = f"{stage.add_part('source', {'model.onnx': weights})}/model.onnx"
        variant = replace(manifest.variants[-1], graph=graph, files=(graph,), probes=None)
        stage.commit(replace(manifest, model="other", variants=(variant,), files=stage.files))


def test_a_kill_at_any_step_leaves_one_whole_bundle(int8_bundle, tmp_path, monkeypatch):
    (weights := tmp_path / "weights").write_bytes(b"other weights")
    found = []
    for last_step in itertools.count():
        folder = shutil.copytree(int8_bundle, tmp_path / str(last_step))
        (folder / "notes.txt").write_text("the user's own")
        steps = itertools.count()

        def mortal(function, steps=steps, last_step=last_step):
            def call(*arguments, **options):
                if next(steps) >= last_step:  # and so for the clean-up too
                    raise Killed
                return function(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for owner, name in ((Path, "replace"), (shutil, "rmtree"), (shutil, "copyfile")):
                patch.setattr(owner, name, mortal(getattr(owner, name)))
            try:
                write_other_bundle(folder, int8_bundle.path, weights)
            except Killed:
                pass
            else:
                break
        manifest = read_manifest(folder)
        verify_files(folder, manifest, manifest.files)
        found.append(manifest.model)
    assert set(found) == {"source.onnx", "other"}
    kinds = sorted(path.name.partition("-")[0] for path in folder.glob("[!.]*"))
    assert kinds == ["manifest.json", "notes.txt", "source"]


def test_a_new_bundle_appears_whole_or_not_at_all(tmp_path):
    (weights := tmp_path / "weights").touch()
    with pytest.raises(Killed), staging(tmp_path / "new") as stage:
        stage.add_part("source", {"model.onnx": weights})
        assert not (tmp_path / "new").exists()
        raise Killed
    assert list(tmp_path.iterdir()) == [weights]


def test_only_a_bundle_or_an_empty_folder_is_written_over(tmp_path):
    check_destination(tmp_path)
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(InputError, match="holds files that are not a bundle"):
        check_destination(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        check_destination(tmp_path / "manifest.json")
    with pytest.raises(InputError, match="cannot be written"):
        check_destination(tmp_path / "manifest.json" / "below")
