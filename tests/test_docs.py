"""The docs' commands are run as they stand, on small stand-ins for the reader's own files."""

import argparse
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from onnx import numpy_helper

import onnxsmith
from onnxsmith.cli.main import _parser
from onnxsmith.data.generated import generated_samples
from onnxsmith.model.graph_files import declared_signature

import toy_detectors
import toy_sequences
import toy_tasks
import toys
from conftest import lacking
from docs import PAGES, ROOT, blocks, commands, lines_of
from serving import STORED

# These are only parsed. Other tests cover what they do, on smaller models or on stand-ins.
NOT_RUN = {
    "pip install": "the Makefile and test_deployment.py install it",
    "--engine tensorrt": "it needs a GPU",
    "onnxsmith optimize hf:microsoft": "it takes many minutes",
    "onnxsmith optimize hf:HuggingFaceTB": "it takes many minutes",
    "onnxsmith optimize hf:distilbert/distilbert-base-cased": "test_trained_tasks.py has it",
    "onnxsmith optimize hf:google-t5": "it takes many minutes",
    "--unlabelled": "test_spending.py has it",
    "onnxsmith recommend": "it takes many minutes",
    "zoo": "it needs the zoo's own host",
    "ray": "clusters.py starts its cluster by these lines, where only loopback can be reached",
}


def script_of(page, python):
    """In the page's order. Without a `python`, its Python is left out."""
    for language, code in blocks(page):
        if language == "sh":
            yield from (line for line in lines_of(code) if not any(w in line for w in NOT_RUN))
        elif language == "python" and python:
            yield f"{python} - <<'END'\nimport onnxsmith\n{code}END"


def parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from parsers(each)


def test_every_command_is_one_that_onnxsmith_takes():
    lines = [line for page in PAGES for line in commands(page) if line.startswith("onnxsmith")]
    assert len(lines) > 40
    for line in lines:
        _parser().parse_args(shlex.split(re.sub(r" [&>].*", "", line))[1:])


def test_every_flag_is_in_the_docs():
    written = set(re.findall(r"--[a-z][a-z-]+", "".join(p.read_text() for p in PAGES.values())))
    actions = (each for parser in parsers(_parser()) for each in parser._actions)
    named = {each.option_strings[-1] for each in actions if len(each.option_strings) == 1}
    assert named - written <= {"--version"}


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                page,
                file,
                anchor,
            )
    assert all(
        f"docs/{name}.md" in PAGES["README"].read_text() for name in PAGES.keys() - {"README"}
    )


def follow(page, folder, then="", python=None, stand_ins=()):
    """On free ports, with brief searches and timings, waiting for a server as a reader would."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    changes = {
        **dict(stand_ins),
        r"^(onnxsmith serve.*?)( &)?$": rf"\1 --port {port} --grpc-port 0 &",
        r"^(onnxsmith optimize.*)$": r"\1 --time-limit 30s",
        r"^(onnxsmith bench)": r"\1 --starts 2 --duration 0.1s",
        r"^(onnxsmith bench.*--baseline.*)$": r"\1 || [ $? = 1 ]",  # a busy machine is slower
        r"^curl (?=localhost)": "curl --fail --retry 90 --retry-all-errors --retry-delay 1 ",
        "localhost:8000": f"localhost:{port}",
    }
    script = "\n".join([*script_of(page, python), then])
    for old, new in changes.items():
        script = re.sub(old, new, script, flags=re.M)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "ONNXSMITH_REGISTRY": str(folder / f"registry-{Path(page).name}"),
        "no_proxy": "localhost",
    }
    script = script.replace("~/", f"{folder}/")
    command = ["bash", "-eux", "-o", "pipefail", "-c", script]
    with (log := folder / f"{Path(page).name}.log").open("w") as output:
        shell = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, start_new_session=True
        )
        try:
            assert shell.wait() == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    return log.read_text()


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    return tmp_path


@pytest.mark.full
def test_the_readme_and_the_guide_to_embeddings(clone):
    if not (with_optimum := ROOT / "build/encoders/onnx/bin/python").exists():
        lacking("it needs the environment with Optimum that `make test-full` sets up")
    assert "(2, 384)" in follow("README", clone, python="python")
    assert '"embedding":[' in follow("serving", clone)
    rows = [("query", "passage", "label"), *toy_tasks.judged_pairs()]
    (clone / "judged.tsv").write_text("\n".join("\t".join(map(str, row)) for row in rows))
    toy = {r"hf:cross-encoder/\S+": str(toy_tasks.reranker(clone / "reranker"))}
    out = follow("guides/embeddings", clone, python=with_optimum, stand_ins=toy)
    for printed in (
        "cosine 0.",
        "corpus_id",
        "relevance_score",
        "dimensions 384",
        "shape (1, 384)",
    ):
        assert printed in out


@pytest.mark.full
def test_the_guide_to_serving(clone):
    out = follow("guides/serving", clone, then="wait", python="python")
    assert "POSITIVE" in out and "'input_ids'" in out and "a drill" in out
    assert re.search(r'\d+ "model_version":"1"', out)


@pytest.mark.full
def test_the_guide_to_detectors(tmp_path):
    pytest.importorskip("tensorrt_rtx", reason="`make test-full` installs it")
    toy_detectors.scenes(tmp_path)
    shutil.copy(STORED / "scene.png", tmp_path / "street.jpg")
    # test_export.py exports D-FINE itself.
    toy = {r"onnxsmith export hf:\S+ -o": f"cp {next(STORED.glob('boxes/source-*/model.onnx'))}"}
    out = follow("guides/detection", tmp_path, python="python", stand_ins=toy)
    assert re.search(r"^blue 0\.\d+ \[", out, re.M) and re.search(
        "runs on (onnxr|openv|tensorrt)", out
    )
    for made in ("drawn/*", "engines/*/0.engine", "detector.onnx", "models/dfine/config.pbtxt"):
        assert list(tmp_path.glob(made))


@pytest.mark.full
def test_language_models(tmp_path):
    shutil.copytree(STORED / "language", tmp_path / "SmolLM2-135M-Instruct.bundle")
    assert '"text_output"' in follow("language", tmp_path, python="python")


@pytest.mark.full
def test_speech_and_text_to_text(tmp_path, speeds):
    for number in range(12):
        toy_sequences.record(
            tmp_path / f"clips/{number}.wav", toy_sequences.spoken(toy_sequences.saying(number))
        )
    toy_sequences.record(tmp_path / "talk.mp3", toy_sequences.spoken("BOOK"), codec="libmp3lame")
    (tmp_path / "texts.txt").write_text("\n".join(toys.sentences()))
    toy = {"hf:openai/whisper-tiny": f"{toy_sequences.ctc(tmp_path / 'ctc')} --precision fp32"}
    assert follow("guides/speech", tmp_path, python="python", stand_ins=toy).count("BOOK") == 4
    assert "BOOK" in (tmp_path / "talk.srt").read_text()
    copier, output = toy_sequences.copier(tmp_path / "copier"), tmp_path / "t5-small.bundle"
    onnxsmith.optimize(copier, tmp_path / "texts.txt", output=output, precisions="fp32")
    assert "<unk>" in follow("encoder-decoders", tmp_path)


@pytest.mark.full
def test_the_registry(tmp_path, int8_bundle):
    shutil.copytree(int8_bundle, tmp_path / "second.bundle")
    manifest = shutil.copytree(int8_bundle, tmp_path / "first.bundle") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"created": "2', '"created": "1'))
    assert '"counted"' in follow("registry", tmp_path)


@pytest.mark.full
def test_the_pages_on_images(tmp_path):
    toy_detectors.scenes(tmp_path)
    (tmp_path / "images").rename(tmp_path / "photos")
    shutil.copytree(STORED / "boxes", tmp_path / "model.bundle")
    source = next(STORED.glob("boxes/source-*/model.onnx"))
    for name in ("model", "edited"):
        shutil.copy(source, tmp_path / f"{name}.onnx")
    (tmp_path / "ort-next").symlink_to(sys.prefix)

    [feed] = generated_samples(declared_signature(source), 1).feeds()
    (recorded := tmp_path / "test_data/test_data_set_0").mkdir(parents=True)
    for kind, arrays in (("input", feed.values()), ("output", toys.reference(source, feed))):
        for number, array in enumerate(arrays):
            tensor = numpy_helper.from_array(array)
            (recorded / f"{kind}_{number}.pb").write_bytes(tensor.SerializeToString())

    for page in ("accelerators", "bench", "cache", "diagnosis", "pytorch"):
        follow(page, tmp_path)
    for made in ("baseline.json", "artifacts", "resnet18.onnx"):
        assert (tmp_path / made).exists()
