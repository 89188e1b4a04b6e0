"""The zoo, against a real web server on loopback."""

import hashlib
import io
import json
import random
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import onnx
import pytest

import onnxsmith
from onnxsmith.cache.location import zoo_folder
from onnxsmith.model.embedded import with_embedded_settings
from onnxsmith.progress import Progress
from onnxsmith.zoo import archives, downloads, listing
from onnxsmith.zoo.listing import Zoo, catalogue
from onnxsmith.zoo.manifests import parse_manifest

import toys

MODEL = toys.classifier().SerializeToString()
PATH, PACKED = "vision/toy/toy-17.onnx", "vision/toy/toy-17.tar.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path).lstrip("/")
        server.requests.append((name, self.headers["Range"]))
        fault = server.faults.pop(0) if server.faults and "json" not in name else None
        if isinstance(fault, int) or name not in server.files:
            self.send_error(fault or 404)
            return
        content = server.files[name]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.has_ranges else 0
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        if name.endswith(".gz"):  # as servers do that go by the suffix
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        self.wfile.write(content[start : start + 1000 if fault == "cut" else None])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)  # so that no test asks the real zoo
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.faults, server.has_ranges = {}, [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(listing, "_ONNX_ZOO_AT", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def team(server, monkeypatch):
    """Offers a model, and an archive if one is given, under a manifest of the team's."""

    def offer(archive=None, model=MODEL, **more):
        server.files |= {PATH: model, PACKED: archive}
        server.files["zoo.json"] = json.dumps([listed(model, archive, **more)]).encode()

    monkeypatch.setenv("ONNXSMITH_ZOO_MANIFEST", f"{server.url}/zoo.json")
    return offer


def sha(content):
    return hashlib.sha256(content).hexdigest()


def listed(model=MODEL, archive=None, path=PATH, **more):
    metadata = {"model_sha": sha(model), "model_bytes": len(model), "tags": ["classification"]}
    if archive:
        own = {"path": PACKED, "sha": sha(archive), "bytes": len(archive)}
        metadata |= {f"model_with_data_{key}": value for key, value in own.items()}
    return {"model": "Toy", "model_path": path, "opset_version": 17, "metadata": metadata | more}


def packed(members):
    with tarfile.open(fileobj=(written := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return written.getvalue()


def with_test_data(factor=1, model=MODEL):
    x = toys.normal(2, toys.FEATURES)
    [y] = toys.reference(toys.classifier(), {"x": x})
    saved = (onnx.numpy_helper.from_array(each).SerializeToString() for each in (x, factor * y))
    names = (f"toy/test_data_set_0/{side}_0.pb" for side in ("input", "output"))
    return packed(
        {"toy/._m.onnx": b"junk", "toy/m.onnx": model, **dict(zip(names, saved, strict=True))}
    )


def fetched(server):
    return [request for request in server.requests if "json" not in request[0]]


@pytest.fixture
def found(cli, server, shared):
    server.files[listing.MANIFEST_NAME] = (shared / "data/zoo" / listing.MANIFEST_NAME).read_bytes()

    def search(*arguments):
        models = json.loads(cli("zoo", "search", *arguments, "--json").out)["models"]
        return {model["name"]: model for model in models}

    return search


def test_search_over_the_onnx_zoo_and_the_catalogue(found, server):
    everything = found()
    assert len(everything) == 184 + len(catalogue())
    assert [name for name, model in everything.items() if model["task"] == "other"] == [
        "resnet-preproc-v1-18"
    ]
    assert list(
        found("--task=detection", "--precision=int8", "--opset=13+", "--max-size=11MB")
    ) == ["ssd_mobilenet_v1_13-qdq"]
    assert set(found("ResNet18")) == {"resnet-18", "resnet18-v1-7", "resnet18-v2-7"}
    assert set(found("mnist", "--opset", "7-8")) == {"mnist-7", "mnist-8"}
    assert {model["task"] for model in found("--task", "Classification").values()} == {
        "image-classification",
        "text-classification",
    }
    assert everything["resnet50-v1-12"]["preprocessing"]
    assert not everything["resnet50-caffe2-v1-9"]["preprocessing"]
    assert len(server.requests) == 1  # fetched once, and then cached


def test_a_name_a_title_or_a_hint(found):
    zoo = Zoo(Progress())
    assert zoo.find("zoo:MNIST-12.onnx").name == "mnist-12"
    assert zoo.find("alexnet").name == "bvlcalexnet-12"
    assert zoo.find("microsoft/resnet-50").name == "resnet-50"
    with pytest.raises(onnxsmith.InputError, match="Did you mean resnet-50"):
        zoo.find("resnet-5")
    entry = zoo.find("mnist-12")
    assert zoo.address(entry, "a/b.onnx").endswith("/legacy_models/resolve/main/a/b.onnx")


def test_without_torch_the_onnx_zoo_has_image_classifiers_to_offer(found):
    def offered(has_torch):
        entries = Zoo(Progress()).offered_for(["image-classification"], has_torch)
        return [entry for entry in entries if entry.graph and entry.preprocessing]

    assert (len(offered(has_torch=False)), len(offered(has_torch=True))) == (4, 0)


def test_the_catalogue_is_searched_when_the_manifest_cannot_be_had(cli, server):
    out, err = cli("zoo", "search", "--task", "embeddings")
    assert "minilm-l6" in out and "Only the catalogue" in err and "404" in err
    tasks = {"image-classification", "detection", "text-classification", "embedding"}
    assert {entry.task for entry in catalogue()} == tasks
    assert all(entry.licence and entry.preprocessing and entry.operations for entry in catalogue())


def test_pull_takes_the_archive_alone_validates_and_then_works_offline(cli, server, team, tmp_path):
    team(with_test_data())
    pulled = json.loads(cli("zoo", "pull", "toy-17", "-o", "out", "--json").out)
    assert pulled["validation"]["passed"] and (tmp_path / pulled["path"]).read_bytes() == MODEL
    assert fetched(server) == [(PACKED, None)]
    server.files.clear()
    out, err = cli("inspect", "zoo:Toy", "--json")
    assert json.loads(out)["model"] == "zoo:toy-17" and "Using the copy of" in err
    assert fetched(server) == [(PACKED, None)]


def test_a_model_that_fails_its_test_data_is_not_used(cli, server, team, tmp_path):
    team(with_test_data(factor=1.01, model=MODEL[::-1]))
    assert "wrongly" in cli("zoo", "pull", "toy-17", "-o", "out", status=1).out
    assert fetched(server) == [(PACKED, None), (PATH, None)]  # the archive held another model
    assert not (tmp_path / "out").exists()
    assert "wrongly" in cli("inspect", "zoo:toy-17", status=1).err


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(cli, server, team, has_ranges):
    team()
    server.has_ranges, server.faults = has_ranges, ["cut", 503, 503, 503]
    assert "go on from byte 1,000" in cli("zoo", "pull", "toy-17", status=1).err
    assert not list(zoo_folder().rglob("*.onnx"))
    server.requests.clear()
    server.faults = ["cut"]
    cli("zoo", "pull", "toy-17")
    second = "bytes=2000-" if has_ranges else "bytes=1000-"
    assert fetched(server) == [(PATH, "bytes=1000-"), (PATH, second)]
    assert next(zoo_folder().rglob("*.onnx")).read_bytes() == MODEL


def test_damage_in_the_cache_is_mended(cli, team):
    team()
    cli("zoo", "pull", "toy-17")
    (model := next(zoo_folder().rglob("*.onnx"))).write_bytes(MODEL[::-1])
    model.with_name(f"{model.name}.partial").write_bytes(b"not its start")
    cli("zoo", "pull", "toy-17")
    assert model.read_bytes() == MODEL


@pytest.mark.parametrize(
    ("served", "message"),
    [(MODEL[::-1], "SHA-256"), (MODEL * 9, "more than"), (b"version https://git-lfs", "23 of")],
    ids=["other", "longer", "shorter"],
)
def test_a_wrong_file_is_not_kept(cli, server, team, served, message):
    team()
    server.files[PATH] = served
    assert message in cli("zoo", "pull", "toy-17", status=1).err
    assert not list(zoo_folder().rglob("*.onnx*"))


@pytest.mark.parametrize(
    "members",
    [
        {"../../../../escaped.onnx": MODEL},
        {"{outside}/escaped.onnx": MODEL},
        {"..\\..\\escaped.onnx": MODEL},
        {"test_data_set_0": (tarfile.SYMTYPE, "{outside}"), "test_data_set_0/input_0.pb": b"x"},
        {"test_data_set_0/input_0.pb": (tarfile.LNKTYPE, "{outside}/secret")},
        {"test_data_set_0/input_0.pb": (tarfile.FIFOTYPE, "")},
        {"test_data_set_0/input_0.pb": bytes(200_000)},
    ],
)
def test_an_archive_writes_nothing_outside_its_folder(cli, team, tmp_path, monkeypatch, members):
    def placed(value):
        if isinstance(value, tuple):
            return value[0], placed(value[1])
        return value.format(outside=tmp_path) if isinstance(value, str) else value

    monkeypatch.setattr(archives, "SPARE_BYTES", 100_000)
    monkeypatch.setenv("ONNXSMITH_CACHE", str(tmp_path / "a/b/c/cache"))
    team(packed({placed(name): placed(content) for name, content in members.items()}))
    assert "archive is refused" in cli("zoo", "pull", "toy-17", status=1).err
    files = {path.suffix for path in tmp_path.rglob("*") if not path.is_dir()}
    assert files <= {".json", ".lock"}


def test_a_folder_as_manifest_and_mirror_with_further_files(cli, tmp_path):
    settings = b'{"id2label": {"0": "a"}}'
    extra = [{"path": "config.json", "sha": sha(settings).upper(), "bytes": len(settings)}]
    (mirror := tmp_path / "mirror/vision/toy").mkdir(parents=True)
    (mirror / "toy-17.onnx").write_bytes(MODEL)
    (mirror / "config.json").write_bytes(settings)
    text = json.dumps([listed(extra_files=extra, license="[bold]MIT")], indent=1)
    (tmp_path / "zoo.json").write_text(text, encoding="utf-16", newline="\r\n")
    flags = ("toy-17", "--manifest", "zoo.json", "--mirror", "mirror", "-o", "out")
    assert "Licence: [bold]MIT" in cli("zoo", "pull", *flags).out
    assert (tmp_path / "out/config.json").read_bytes() == settings
    (tmp_path / "out/config.json").write_text("the user's own")
    assert "is another file" in cli("zoo", "pull", *flags, status=2).err
    assert (tmp_path / "out/config.json").read_text() == "the user's own"


def test_a_password_in_the_address_is_never_shown(cli, server):
    address = server.url.replace("//", "//me:s3cret@") + "/zoo.json?token=s3cret"
    out, err = cli("zoo", "search", "--manifest", address, "--json", status=1)
    assert "404" in err and "s3cret" not in out + err


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([listed(path="../toy.onnx")], "not a path below"),
        ([listed(path="/toy.onnx")], "not a path below"),
        ([listed(extra_files=[{"path": "../x", "sha": sha(b""), "bytes": 0}])], "not a path below"),
        ([listed(path="toy.pt")], "no .onnx file"),
        (
            [listed(), listed(path="other/TOY-17.onnx")],
            "entry 2, 'other/TOY-17.onnx': vision/toy/toy-17.onnx has that name",
        ),
        ([listed(model_sha="abc")], "model_sha"),
        ([listed(model_with_data_path="toy.tar.gz")], "lacks its hash"),
        ({"models": []}, "Expected `array`"),
    ],
)
def test_a_bad_manifest_is_refused(cli, tmp_path, entries, message):
    (tmp_path / "zoo.json").write_text(json.dumps(entries))
    assert message in cli("zoo", "search", "--manifest", "zoo.json", status=2).err


def test_a_model_onnx_is_named_after_its_folder():
    content = json.dumps([listed(path=f"{name}/model.onnx") for name in "ab"]).encode()
    assert [entry.name for entry in parse_manifest(content, "zoo.json")] == ["a", "b"]


def test_a_damaged_manifest_gives_entries_or_an_input_error():
    chance, whole = random.Random(0), json.dumps([listed(archive=b"x")]).encode()
    refused = 0
    for _ in range(2000):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.choice(b'"\\/.{}[],:09 \x00\xff')
        try:
            [entry] = parse_manifest(bytes(damaged), "zoo.json")
            assert ".." not in f"{entry.folder}/{entry.graph}".split("/")
        except onnxsmith.InputError:
            refused += 1
    assert 500 < refused < 2000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task", "cooking"], "Choose from"),
        (["--opset", "new"], "11-13"),
        (["--max-size", "5"], "unit"),
        (["--manifest", "absent.json"], "no such file"),
        (["--mirror", "http://me:ab/cd@127.0.0.1/zoo"], "%2F"),
        (["--mirror", "ftp://127.0.0.1"], "http"),
    ],
)
def test_mistakes(cli, flags, message):
    assert message in cli("zoo", "search", *flags, status=2).err


@pytest.mark.full
@pytest.mark.exports
def test_a_catalogue_model_from_the_hub_is_as_listed(cli, tmp_path):
    from onnxsmith.data.image_preprocessing import ImageOptions
    from onnxsmith.data.preprocessing import choose_preprocessing
    from onnxsmith.model.graph_files import declared_signature
    from onnxsmith.model.locate import locate_model

    entry = Zoo(Progress()).find("mobilenet-v3")
    graph = onnxsmith.export("zoo:mobilenet-v3", tmp_path / "m.onnx")
    files = with_embedded_settings(locate_model(graph), tmp_path)
    options = (declared_signature(graph), ImageOptions(), None)
    assert (
        choose_preprocessing(files, *options, data_needs_it=True).describe() == entry.preprocessing
    )
    assert onnxsmith.inspect(graph)["operations"]["count"] == pytest.approx(entry.operations, 0.01)
