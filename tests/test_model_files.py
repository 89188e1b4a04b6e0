import shutil

import numpy as np
import onnx
import pytest

from onnxsmith.errors import InputError
from onnxsmith.model.graph_files import copy_model
from onnxsmith.model.locate import locate_model
from onnxsmith.model.traits import read_traits

import toys

FEED = {"x": toys.normal(2, toys.FEATURES)}


def with_weights_file(folder, location="any name.bin"):
    options = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    return toys.save(toys.classifier(), folder / "net.onnx", **options)


def test_weights_linked_as_in_the_hugging_face_cache_become_plain_files(tmp_path):
    blobs, snapshot = tmp_path / "cache" / "blobs", tmp_path / "cache" / "snapshot"
    with_weights_file(blobs)
    snapshot.mkdir()
    for index, blob in enumerate(list(blobs.iterdir())):
        (snapshot / blob.name).symlink_to(blob.rename(blobs / str(index)))
    copy = copy_model(snapshot / "net.onnx", tmp_path / "copy")
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(
        toys.reference(copy, FEED), toys.reference(toys.classifier(), FEED)
    )


@pytest.mark.parametrize("shared", [["net.onnx"], ["any name.bin"], ["net.onnx", "any name.bin"]])
def test_weights_in_the_blob_store_that_repositories_share(tmp_path, shared):
    blobs, snapshot = tmp_path / "hub/models--a--b/blobs", tmp_path / "hub/models--a--b/snapshots/1"
    with_weights_file(blobs)
    snapshot.mkdir(parents=True)
    for index, blob in enumerate(sorted(blobs.iterdir())):
        (snapshot / blob.name).symlink_to(f"../../blobs/{index}")
        if blob.name in shared:
            (tmp_path / f"hub/blobs/0{index}").mkdir(parents=True)
            (blobs / str(index)).symlink_to(f"../../blobs/0{index}/hash")
        blob.rename((blobs / str(index)).resolve())
    copy = copy_model(snapshot / "net.onnx", tmp_path / "copy")
    np.testing.assert_array_equal(
        toys.reference(copy, FEED), toys.reference(toys.classifier(), FEED)
    )
    weights = (blobs / "0").resolve()
    weights.symlink_to(weights.rename(tmp_path / "hub/token"))
    with pytest.raises(InputError, match="outside the model's folder"):
        copy_model(snapshot / "net.onnx", tmp_path / "other")


def test_missing_and_short_weights_are_named(tmp_path):
    path = with_weights_file(tmp_path)
    (tmp_path / "any name.bin").write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match=r"any name\.bin: has 23 bytes"):
        copy_model(path, tmp_path / "copy")
    (tmp_path / "any name.bin").unlink()
    with pytest.raises(InputError, match=r"'any name\.bin' is missing"):
        copy_model(path, tmp_path / "copy")


def test_a_model_cannot_pull_other_files_into_a_bundle(tmp_path):
    path = with_weights_file(tmp_path / "model")
    (tmp_path / "model" / "any name.bin").rename(tmp_path / "private")
    (tmp_path / "model" / "any name.bin").symlink_to(tmp_path / "private")
    with pytest.raises(InputError, match="outside the model's folder"):
        copy_model(path, tmp_path / "copy")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../private"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=r"'\.\./private' lies outside"):
        copy_model(path, tmp_path / "copy")


def test_a_model_cut_anywhere_is_refused(tmp_path):
    whole = toys.baked_in_batch([1, 8]).SerializeToString()
    for length in range(len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        with pytest.raises(InputError, match="cut short"):
            copy_model(tmp_path / "cut.onnx", tmp_path / "copy")


def test_a_folder_must_say_which_model(tmp_path):
    with pytest.raises(InputError, match=r"holds no \.onnx"):
        locate_model(tmp_path)
    for name in ("a.onnx", "b.onnx"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"several models \(a\.onnx, b\.onnx\)"):
        locate_model(tmp_path)
    (tmp_path / "model.onnx").touch()
    assert locate_model(tmp_path).graph.name == "model.onnx"


def test_a_graph_in_an_onnx_folder_finds_the_tokenizer_above(tmp_path):
    folder = toys.text_folder(tmp_path)
    model = locate_model(folder / "onnx" / "model.onnx")
    assert model.sidecar("tokenizer.json") == folder / "tokenizer.json"
    assert read_traits(model.graph).has_attention
