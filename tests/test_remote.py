"""`compile -o` and `load(remote=...)`, against a real web server on loopback."""

import base64
import json
import shutil
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

import onnxsmith
from onnxsmith import OnnxsmithWarning
from onnxsmith.cache import keys, remote
from onnxsmith.cache.digests import seal, unseal
from onnxsmith.cache.location import compiled_folder
from onnxsmith.cache.records import Record, sync_files
from onnxsmith.engines import open_vino
from onnxsmith.tasks.relative_error import answer_error

import toys

pytestmark = pytest.mark.filterwarnings("error::onnxsmith.OnnxsmithWarning")


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        suffix, fault = self.server.fault
        if not fault or not self.path.partition("?")[0].endswith(suffix):
            return super().do_GET()
        with open(self.translate_path(self.path), "rb") as file:  # noqa: PTH123
            content = file.read()
        with suppress(ConnectionError):
            self.misbehave(fault, content)
        return None

    def misbehave(self, fault, content):
        if isinstance(fault, int):
            self.send_error(fault)
            return
        if fault == "silent":
            self.server.done.wait(60)
            return
        self.send_response(200)
        if fault in ("cut off", "stalled", "dripping"):
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        half = content[: len(content) // 2]
        if fault == "flipped":
            self.wfile.write(half + bytes([content[len(half)] ^ 1]) + content[len(half) + 1 :])
        elif fault == "a login page":
            self.wfile.write(b"<html>Sign in</html>")
        elif fault == "endless":
            while not self.server.done.is_set():
                self.wfile.write(content)
        elif fault == "dripping":
            while not self.server.done.wait(0.05):
                self.wfile.write(b" ")
        else:
            self.wfile.write(half)
            self.server.done.wait(60 if fault == "stalled" else 0)

    def log_message(self, *_):
        pass


@pytest.fixture
def fleet(int8_bundle, tmp_path, cli):
    """The bundle's artifacts, for a machine whose own cache is empty."""
    cli("compile", int8_bundle.path, "-o", tmp_path / "fleet")
    shutil.rmtree(compiled_folder())
    return tmp_path / "fleet"


@pytest.fixture
def server(fleet):
    handler = partial(Handler, directory=fleet.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.requests, server.fault, server.done = [], ("", None), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/fleet"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.done.set()
        server.shutdown()


def loaded(bundle, **options):
    session = onnxsmith.load(bundle, strict=True, **options)
    for rows in (1, 3):
        feed = {"x": toys.normal(rows, toys.FEATURES)}
        expected = toys.reference(toys.classifier(), feed)
        assert 1e-4 < answer_error(expected, session.run(None, feed)) < 0.25
    return session.info


def downloads(server):
    return [path for path, _ in server.requests if ".blob" in path]


def test_compile_fills_the_cache_for_every_shape(int8_bundle, cli, monkeypatch):
    assert cli("compile", int8_bundle.path).out.count(": compiled") == 2
    again = json.loads(cli("compile", int8_bundle.path, "--json").out)
    assert [artifact["cache"] for artifact in again["artifacts"]] == ["hit", "hit"]
    monkeypatch.delattr(open_vino, "_compilers")
    assert loaded(int8_bundle).cache == "hit"


def test_compile_fails_if_it_cannot_keep_the_result(int8_bundle, cli, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    assert "is a file" in cli("compile", int8_bundle.path, "-o", "file", status=2).err
    assert "its own engine" in cli("compile", int8_bundle.path, "--engine", "x", status=2).err
    assert "is a URL" in cli("compile", int8_bundle.path, "-o", "s3://bucket", status=2).err
    model = toys.save(toys.classifier(), tmp_path / "model.onnx")
    assert "no device" in cli("compile", model, "--engine", "onnxruntime:qnn", status=2).err
    monkeypatch.setenv("ONNXSMITH_CACHE", str(tmp_path / "file"))
    assert "nothing was kept" in cli("compile", int8_bundle.path, status=1).err


def test_the_metadata_is_small_and_says_what_it_is_for(int8_bundle, fleet, cli, tmp_path):
    (fleet / "notes.txt").touch()
    cli("compile", int8_bundle.path, "-o", fleet)  # another build of the same adds nothing
    paths = list(fleet.glob("*-*.json"))
    assert len(paths) == len(list(fleet.glob("*/"))) == 2
    for path in paths:
        record = unseal(path.read_bytes(), Record)
        record.verify(fleet / record.folder)
        assert record.host == keys.this_host()
        assert record.compatibility
        assert path.stat().st_size < 4000
        assert str(tmp_path.parent) not in path.read_text()
    assert (fleet / "notes.txt").exists()


@pytest.mark.parametrize("kind", ["folder", "URL"])
def test_a_suitable_artifact_is_fetched_once(int8_bundle, fleet, server, kind, monkeypatch):
    monkeypatch.delattr(open_vino, "_compilers")
    place = fleet if kind == "folder" else server.url
    info = loaded(int8_bundle, remote=place)
    assert (info.cache, info.cache_reason) == ("hit", f"downloaded from {place}")
    assert len(downloads(server)) == (kind == "URL") * 2
    server.requests.clear()
    assert loaded(int8_bundle, remote=place).cache_reason is None
    assert not server.requests


def test_what_does_not_suit_this_host_is_not_downloaded(int8_bundle, server, monkeypatch):
    monkeypatch.setattr(keys, "instruction_sets", lambda: ("sse2",))
    info = loaded(int8_bundle, remote=server.url)
    assert (info.cache, info.cache_reason) == ("miss", "the instruction sets changed")
    assert any(path.endswith(".index.json") for path, _ in server.requests)
    assert not downloads(server)


def test_several_kinds_of_host_share_a_folder(int8_bundle, fleet, server, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(keys, "instruction_sets", lambda: ("sse2",))
        cli("compile", int8_bundle.path, "-o", fleet)
        shutil.rmtree(compiled_folder())
        assert loaded(int8_bundle, remote=server.url).cache == "hit"
    assert loaded(int8_bundle, remote=server.url).cache == "hit"
    assert len(set(downloads(server))) == 4


@pytest.mark.parametrize(
    ("suffix", "fault", "cause"),
    [
        (".json", 500, "answers 500"),
        (".json", 401, "answers 401"),
        (".json", "silent", "timed out"),
        (".json", "a login page", "metadata cannot be read"),
        (".json", "flipped", "metadata cannot be read"),
        (".json", "endless", "larger than it should be"),
        (".blob", 404, "answers 404"),
        (".blob", 503, "answers 503"),
        (".blob", "cut off", "closed connection"),
        (".blob", "cut off, with no length given", "does not match its checksum"),
        (".blob", "stalled", "timed out"),
        (".blob", "dripping", "less than 100 kB a second"),
        (".blob", "flipped", "does not match its checksum"),
        (".blob", "endless", "larger than it should be"),
    ],
)
def test_a_remote_that_fails_costs_only_a_compilation(
    int8_bundle, server, suffix, fault, cause, monkeypatch
):
    if fault in ("silent", "stalled", "dripping"):
        monkeypatch.setattr(remote, "TIMEOUT", 1)
    server.fault = (suffix, fault)
    with pytest.warns(OnnxsmithWarning, match=cause) as caught:
        assert loaded(int8_bundle, remote=server.url).cache == "miss"
    assert len(caught) == 1  # and it is not waited for again, for the next variant
    assert len(list(compiled_folder().glob("*-*/"))) == 2
    assert loaded(int8_bundle, remote=server.url).cache == "hit"


def test_a_remote_that_is_not_there(int8_bundle, server, tmp_path):
    server.shutdown(), server.server_close()
    for place, cause in ((server.url, "refused"), (tmp_path / "typo", "no such folder")):
        shutil.rmtree(compiled_folder(), ignore_errors=True)
        with pytest.warns(OnnxsmithWarning, match=cause):
            assert loaded(int8_bundle, remote=place).cache == "miss"


def test_credentials_are_sent_and_never_shown(int8_bundle, server):
    server.fault = (".blob", 500)
    url = server.url.replace("://", "://me:s3cret@") + "/?token=s3cret"
    with pytest.warns(OnnxsmithWarning) as caught:
        info = loaded(int8_bundle, remote=url)
    assert "s3cret" not in f"{info}{caught[0].message}"
    basic = f"Basic {base64.b64encode(b'me:s3cret').decode()}"
    assert {(path.partition("?")[2], sent) for path, sent in server.requests} == {
        ("token=s3cret", basic)
    }


def rewrite_records(fleet, change):
    for path in fleet.glob("*-*.json"):
        path.write_bytes(seal(change(unseal(path.read_bytes(), Record))))


def test_a_wrong_artifact_with_the_right_checksum_fails_the_probes(int8_bundle, fleet, tmp_path):
    other = toys.save(toys.classifier(seed=1), tmp_path / "other.onnx")
    onnxsmith.compile(other, engine="openvino")

    def swapped(record):
        shutil.copy(next(compiled_folder().glob("*/0.blob")), fleet / record.folder)
        return replace(record, files=sync_files(fleet / record.folder))

    rewrite_records(fleet, swapped)
    with pytest.warns(OnnxsmithWarning, match="answers a probe wrongly"):
        assert loaded(int8_bundle, remote=fleet).cache == "miss"


def test_metadata_cannot_name_a_file_outside_its_folder(int8_bundle, fleet):
    rewrite_records(fleet, lambda record: replace(record, files={"../x": record.files["0.blob"]}))
    with pytest.warns(OnnxsmithWarning, match="inside its folder"):
        assert loaded(int8_bundle, remote=fleet).cache == "miss"
