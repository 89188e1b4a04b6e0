"""Two graphs as one model: the search, the bundle, the server, and Whisper's own rules."""

import json

import msgspec
import numpy as np
import openai
import pytest

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.engines.generation.runner import EncoderDecoder, Layout
from onnxsmith.errors import InputError
from onnxsmith.evaluation.loaded_model import Timing
from onnxsmith.evaluation.timer import Timer
from onnxsmith.model.generation import Generation, WhisperTokens, control_feed
from onnxsmith.registry.records import Policy
from onnxsmith.registry.registry import Registry
from onnxsmith.tasks.speech.whisper import _parts

import toy_sequences
import toys
from conftest import fix_speeds
from serving import WHY, published, serving, until
from toy_sequences import END, LONGEST, VOCABULARY, record, spoken

TEXT = "w7 w3 w7 w3 w20"
KERNELS = "onnxruntime int8-kernels decoder(onnxruntime int8-kernels)"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy_sequences.copier(tmp_path_factory.mktemp("copier"))


@pytest.fixture(scope="module")
def pairs(model):
    rows = (f"{text},{text}" for text in toys.sentences())
    (path := model.with_name("pairs.csv")).write_text("\n".join(["source,target", *rows]))
    return path


@pytest.fixture(scope="module")
def bundle(model, pairs):
    with pytest.MonkeyPatch.context() as monkeypatch:
        fix_speeds(monkeypatch, {KERNELS: 4, KERNELS.replace("kernels", "weights"): 2})
        options = {"engines": "onnxruntime", "use_cache": False, "keep_samples": True}
        return onnxsmith.optimize(model, pairs, output=model.with_name("copy.bundle"), **options)


def test_both_graphs_get_the_kernels_and_standard_ones_stand_behind(bundle, monkeypatch):
    best, standard, source = read_manifest(bundle.path).variants
    assert (str(best.recipe), best.drop.score, best.drop.candidate) == (KERNELS, "chrF", 1)
    assert "chrF 1.0000 to 1.0000" in bundle.report.read_text()
    assert all(toys.operators(bundle.path / each)["Blocks"] for each in best.files)
    assert len(source.files) == 2 and not standard.recipe.needs_kernels
    for cache in ("miss", "hit"):
        session = onnxsmith.load(bundle, strict=True)
        assert session.predict(TEXT) == {"text": TEXT, "finish_reason": "stop"}
        assert session.info.cache == cache
    monkeypatch.setenv("ONNXSMITH_KERNELS", "off")
    with pytest.warns(onnxsmith.OnnxsmithWarning, match="int8-weights"):
        assert onnxsmith.load(bundle).predict(TEXT, beams=3)["text"] == TEXT


def test_each_graph_gets_the_engine_that_is_fastest_for_it(model, pairs, optimize, monkeypatch):
    def timing(recipe):
        encoder = 0.1 if recipe.engine == "openvino" else 0.5
        decoder = 0.1 if recipe.decoder.passes == ("int8-kernels",) else 0.5
        return Timing(1e-3 * (encoder + decoder), 0, encoder / (encoder + decoder))

    monkeypatch.setattr(
        Timer, "measure", lambda _, each, *__: [[timing(p.recipe)] * 9 for p in each]
    )
    best = read_manifest((made := optimize(model, pairs)).path).variants[0]
    assert (best.recipe.engine, str(best.recipe.decoder)) == (
        "openvino",
        "onnxruntime int8-kernels",
    )
    assert best.speedup == pytest.approx(5)
    assert onnxsmith.load(made, strict=True).predict(TEXT)["text"] == TEXT


def test_options_and_limits(model):
    session = onnxsmith.load(model, use_cache=False)
    assert session.predict(TEXT, max_tokens=2) == {"text": "w7 w3", "finish_reason": "length"}
    assert session.predict(["w1", "w2"], prompt="w9 ")[1]["text"] == "w9 w2"
    hot = [session.predict(TEXT, temperature=50)["text"] for _ in range(2)]
    assert hot[0] == hot[1] != TEXT
    for given, options, cause in [
        ("w1 " * LONGEST, {}, "more than the 24 tokens"),
        (TEXT, {"beams": 0}, "beams is not valid"),
        (TEXT, {"language": "de"}, "no use for language"),
    ]:
        with pytest.raises(InputError, match=cause):
            session.predict(given, **options)
    for controls in (control_feed([99], 1, 5), control_feed([0], 1000, 5), control_feed([], 1, 5)):
        with pytest.raises(InputError, match="takes"):
            session.run(None, {"input_ids": np.array([[5, END]]), **controls})


def test_a_changed_decoder_is_never_taken_from_the_cache(tmp_path):
    assert onnxsmith.load(path := toy_sequences.copier(tmp_path)).predict(TEXT)["text"] == TEXT
    decoder = tmp_path / "copier.decoder.onnx"
    decoder.write_bytes(
        decoder.read_bytes().replace(np.float32(0.1).tobytes(), np.float32(9).tobytes())
    )
    assert onnxsmith.load(path).predict(TEXT)["text"] != TEXT


def test_the_other_commands(bundle, model, pairs, cli):
    compared = json.loads(cli("compare", model, bundle.path, "--data", pairs, "--json").out)
    assert compared["passed"] and compared["comparisons"][0]["drop"]["score"] == "chrF"
    brief = ("--starts", 2, "--duration", "0.05s")
    assert "copy.bundle" in cli("bench", bundle.path, "--data", pairs, *brief).out
    assert "Give --data" in cli("optimize", model, status=2).err
    assert (
        "task is text-to-text"
        in cli("optimize", model, "--data", pairs, "--task", "embedding", status=2).err
    )


def test_the_server_transcribes_for_openai_and_rolls_a_canary(
    bundle, model, pairs, tmp_path, speeds
):
    clips = [record(tmp_path / f"data/{n}.wav", spoken(toy_sequences.saying(n))) for n in range(12)]
    listener, bundles = toy_sequences.ctc(tmp_path / "ctc"), []
    for name in ("right", "wrong"):
        options = {"output": tmp_path / name, "engines": "onnxruntime", "precisions": "fp32"}
        bundles.append(onnxsmith.optimize(listener, clips[0].parent, **options).path)
        (letters := listener.with_name("vocab.json")).write_text(
            letters.read_text().lower().translate({98: 120, 107: 121, 111: 122})
        )
    registry = published(
        published(Registry(tmp_path / "registry"), "copy", bundle.path), "hear", *bundles
    )
    long = record(
        tmp_path / "long.mp3",
        spoken(said := toy_sequences.saying(1, 12) + " " * 150 + "BOK"),
        codec="libmp3lame",
    )
    with serving(tmp_path) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def transcribe(file=clips[0], model="hear", **options):
            return client.audio.transcriptions.create(model=model, file=file, **options)

        assert transcribe(
            model="whisper-1", language="en", temperature=0
        ).text == toy_sequences.saying(0)
        whole = transcribe(long, response_format="verbose_json")
        assert whole.text.split() == said.split() and whole.segments[-1].start > 30
        assert transcribe(response_format="srt").startswith("1\n00:00:00,000 --> ")
        for options in (
            {"file": b"no sound"},
            {"model": "copy"},
            {"timestamp_granularities": ["word"]},
        ):
            with pytest.raises(openai.BadRequestError):
                transcribe(**options)
        with pytest.raises(openai.BadRequestError, match="no use for translate"):
            client.audio.translations.create(model="hear", file=clips[0])
        assert server.http.post("/v1/audio/transcriptions", json={}).status_code == 400
        reply = server.http.post(
            "/v1/models/hear:predict?timestamps=true", content=clips[0].read_bytes()
        )
        assert reply.json()["answers"][0]["segments"][0]["text"] == toy_sequences.saying(0)
        reply = server.http.post("/v1/models/copy:predict?beams=2&max_tokens=3", content=TEXT)
        assert reply.json()["answers"] == [{"text": "w7 w3 w7", "finish_reason": "length"}]

        registry.roll_out("hear", 2, "canary", 0.3, Policy(), WHY)
        until(lambda: server.version("hear", 2).get("state") == "ready")
        until(lambda: transcribe() and not server.version("hear", 2))
        assert transcribe().text == toy_sequences.saying(0)


ZERO = 100  # the first timestamp, of which there are 50 a second


@pytest.mark.parametrize(
    ("tokens", "times", "done"),
    [
        ([5, 6], [(0, 30)], 30),
        ([], [], 30),
        ([100, 5, 200, 250, 6, 400], [(0, 2), (3, 6)], 30),
        ([100, 5, 200, 250, 6], [(0, 2)], 2),
        ([100, 5, 200, 250], [(0, 2)], 2),
        ([100, 5, 101, 101, 6], [(0, 0.02), (0.02, 30)], 30),
    ],
)
def test_a_segment_that_the_window_cuts_off_is_heard_again(tokens, times, done):
    parts, found = _parts(tokens, ZERO, 30)
    assert ([(start, end) for start, end, _ in parts], found) == (times, done)


def test_what_follows_the_limit_of_tokens_is_heard_again():
    assert _parts([100, 5, 200], ZERO, 30, has_ended=False) == ([(0, 2, [5])], 2)


def scripted_whisper(model, next_logits):
    """The toy's tokens, of which the last few stand for Whisper's special ones."""
    last = len(VOCABULARY) - 1
    whisper = WhisperTokens(last - 2, last - 1, last, None, {}, {}, {})
    generation = Generation(last - 3, (last - 4,), 200, 100, whisper=whisper)
    own = Layout.of(model)
    layout = Layout(
        own.encoder, own.decoder, msgspec.json.encode(generation).decode(), own.tokenizer
    )

    def decode(names, feed):
        logits, cache = np.zeros((1, last + 1), np.float32), feed["past.0.keys"]
        for token, logit in next_logits(cache.shape[2], last - 4, last - 1).items():
            logits[0, token] = logit
        return [logits, np.zeros((1, 1, cache.shape[2] + 1, 64))]

    runner = EncoderDecoder(lambda *_: [None, None], decode, layout)
    return runner(["text"], control_feed([last - 3, last], 1, 100))[0][0]


def test_whispers_guards(model):
    assert scripted_whisper(model, lambda at, end, _: {5: 30, end: 29.9}).count("w2") < 20
    assert scripted_whisper(model, lambda at, end, _: {5: 30}).count("w2") == 100  # it is sure
    assert scripted_whisper(model, lambda at, end, _: {5: 2}).count("w2") < 50  # as on noise
    assert (
        scripted_whisper(model, lambda at, end, silence: {[silence, 5, end][at]: 2 + 9 * (not at)})
        == ""
    )
    assert scripted_whisper(model, lambda at, end, silence: {[silence, 5, end][at]: 11}) == "w2"
