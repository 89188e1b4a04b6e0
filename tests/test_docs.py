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
import toys
from docs import PAGES, ROOT, blocks, commands
from serving import STORED

# These are only parsed. Other tests cover what they do, on smaller models or on stand-ins.
NOT_RUN = {
    "pip install": "the Makefile and test_deployment.py install it",
    "--engine tensorrt": "it needs a GPU",
    "--target sm89": "it needs a bundle from a GPU",
    "onnxsmith optimize hf:microsoft": "it takes many minutes",
    "onnxsmith optimize hf:HuggingFaceTB": "it takes many minutes",
    "onnxsmith optimize hf:distilbert/distilbert-base-cased": "test_trained_tasks.py has it",
    "onnxsmith optimize hf:openai": "it takes many minutes",
    "onnxsmith optimize hf:google-t5": "it takes many minutes",
    "--unlabelled": "test_spending.py has it",
    "onnxsmith recommend": "it takes many minutes",
    "zoo": "it needs the zoo's own host",
    "ray": "clusters.py starts its cluster by these lines, where only loopback can be reached",
}


def runnable(page):
    return [line for line in commands(page) if not any(words in line for words in NOT_RUN)]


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


def follow(page, folder, then=""):
    """On free ports, with brief searches and timings, waiting for a server as a reader would."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    changes = {
        r"^(onnxsmith serve.*?)( &)?$": rf"\1 --port {port} --grpc-port 0 &",
        r"^(onnxsmith optimize.*)$": r"\1 --time-limit 30s",
        r"^(onnxsmith bench)": r"\1 --starts 2 --duration 0.1s",
        r"^(onnxsmith bench.*--baseline.*)$": r"\1 || [ $? = 1 ]",  # a busy machine is slower
        r"^curl (?=localhost)": "curl --fail --retry 90 --retry-all-errors --retry-delay 1 ",
        "localhost:8000": f"localhost:{port}",
    }
    script = "\n".join([*runnable(page), then])
    for old, new in changes.items():
        script = re.sub(old, new, script, flags=re.M)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "ONNXSMITH_REGISTRY": str(folder / f"registry-{page}"),
        "no_proxy": "localhost",
    }
    script = script.replace("~/", f"{folder}/")
    command = ["bash", "-eux", "-o", "pipefail", "-c", script]
    with (log := folder / f"{page}.log").open("w") as output:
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
def test_the_readme_and_serving(clone):
    python = re.sub(r"(session\.predict.*)", r"print(\1)", "\n".join(blocks("README", "python")))
    out = follow("README", clone, f"python - <<'END'\n{python}\nEND")
    assert "'label': 'POSITIVE'" in out and '"embedding":[' in out
    assert '"embedding":[' in follow("serving", clone)


@pytest.mark.full
def test_the_tutorial(clone):
    out = follow("tutorial", clone, then="wait")
    assert "POSITIVE" in out and "a drill" in out
    assert re.search(r'\d+ "model_version":"1"', out)


@pytest.mark.full
def test_language_models(tmp_path):
    shutil.copytree(STORED / "language", tmp_path / "SmolLM2-135M-Instruct.bundle")
    python = "\n".join(["import onnxsmith", *blocks("language", "python")])
    assert '"text_output"' in follow("language", tmp_path, f"python - <<'END'\n{python}\nEND")


@pytest.mark.full
def test_speech_and_text_to_text(tmp_path, speeds):
    for number in range(12):
        toy_sequences.record(
            tmp_path / f"clips/{number}.wav", toy_sequences.spoken(toy_sequences.saying(number))
        )
    toy_sequences.record(tmp_path / "talk.mp3", toy_sequences.spoken("BOOK"), codec="libmp3lame")
    (tmp_path / "texts.txt").write_text("\n".join(toys.sentences()))
    for model, data, name in (
        (toy_sequences.ctc(tmp_path / "ctc"), "clips", "whisper-tiny"),
        (toy_sequences.copier(tmp_path / "copier"), "texts.txt", "t5-small"),
    ):
        onnxsmith.optimize(
            model, tmp_path / data, output=tmp_path / f"{name}.bundle", precisions="fp32"
        )
    python = "\n".join(["import onnxsmith", *blocks("speech", "python")])
    assert follow("speech", tmp_path, f"python - <<'END'\n{python}\nEND").count("BOOK") == 5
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
    images = (tmp_path / "images").rename(tmp_path / "photos")
    shutil.copy(next(images.iterdir()), tmp_path / "street.jpg")
    shutil.copytree(STORED / "boxes", tmp_path / "model.bundle")
    source = next(STORED.glob("boxes/source-*/model.onnx"))
    for name in ("model", "edited", "detector"):
        shutil.copy(source, tmp_path / f"{name}.onnx")
    (tmp_path / "ort-next").symlink_to(sys.prefix)

    [feed] = generated_samples(declared_signature(source), 1).feeds()
    (recorded := tmp_path / "test_data/test_data_set_0").mkdir(parents=True)
    for kind, arrays in (("input", feed.values()), ("output", toys.reference(source, feed))):
        for number, array in enumerate(arrays):
            tensor = numpy_helper.from_array(array)
            (recorded / f"{kind}_{number}.pb").write_bytes(tensor.SerializeToString())

    for page in ("accelerators", "bench", "cache", "detection", "diagnosis", "pytorch"):
        follow(page, tmp_path)
    for made in ("baseline.json", "artifacts", "drawn", "resnet18.onnx"):
        assert (tmp_path / made).exists()
