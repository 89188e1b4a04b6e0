"""Recordings as people save them, through a CTC model and a classifier."""

import json
import struct
import tracemalloc

import numpy as np
import pytest

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.audio_preprocessing import AudioPreprocessing
from onnxsmith.data.recordings import open_recording, stated_seconds
from onnxsmith.errors import InputError
from onnxsmith.tasks.speech.ctc import Alphabet
from onnxsmith.tasks.speech.scores import word_errors
from onnxsmith.tasks.speech.transcripts import Segment, as_srt, as_vtt

import toy_sequences
from toy_sequences import RATE, record, saying, spoken

TEXT = "BOOK DOK KOB"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toy_sequences.ctc(tmp_path_factory.mktemp("ctc"))


@pytest.fixture(scope="module")
def session(model):
    return onnxsmith.load(model, use_cache=False)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.WAV", "pcm_s24le", 44_100, "stereo"),
        ("a.wav", "pcm_f32le", 96_000, "7.1"),
        ("a.wav", "pcm_mulaw", 8000, "mono"),
        ("a.flac", "flac", 22_050, "5.1"),
        ("a.mp3", "libmp3lame", 44_100, "stereo"),
        ("a.ogg", "libopus", 48_000, "stereo"),
        ("a.m4a", "aac", 32_000, "mono"),
        ("a.webm", "libopus", 48_000, "mono"),
    ],
)
def test_any_format_rate_and_channel_count_gives_the_same(
    session, tmp_path, name, codec, rate, layout
):
    path = record(tmp_path / name, spoken(TEXT, rate), rate, codec, layout)
    answer = session.predict(path)
    assert answer == {"text": TEXT, "duration": pytest.approx(2.4, abs=0.05)}
    assert session.predict(path.read_bytes()) == answer
    with open_recording(path, RATE) as recording:  # the mean of the channels, and not their sum
        assert recording.peek(10 * RATE).std() == pytest.approx(spoken(TEXT).std(), rel=0.1)


def test_samples_in_memory(session):
    samples, fast = spoken(TEXT), spoken(TEXT, 48_000)
    forms = [samples, samples.astype(float), (samples * 2**15).astype(np.int16)]
    forms += [np.stack([samples] * 2, axis) for axis in (0, 1)]
    forms += [{"array": fast, "sampling_rate": 48_000}, {"raw": fast, "sampling_rate": 48e3}]
    assert [each["text"] for each in session.predict(forms)] == [TEXT] * 7
    assert session.predict(samples[:1])["text"] == ""
    for given, cause in [
        ({"array": samples}, "sampling_rate"),
        (np.stack([samples] * 3), "several recordings as a list"),
        (samples[:0], "holds no sound"),
        (samples * np.nan, "NaN"),
        (samples * 32767, "outside -1..1"),
    ]:
        with pytest.raises(InputError, match=cause):
            session.predict(given)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.wav", None),
        ("a.flac", "flac"),
        ("a.mp3", "libmp3lame"),
        ("a.m4a", "aac"),
        ("a.aiff", "pcm_s16be"),
    ],
)
def test_a_file_that_is_cut_short_is_named(session, tmp_path, name, codec):
    path = record(tmp_path / name, spoken(saying(0, 10)), codec=codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name}: (ends after|has only|cannot be read as audio)"):
        session.predict(path)


def test_each_page_of_an_ogg_file_must_be_whole(session, tmp_path):
    text = saying(0, 10)
    whole = record(tmp_path / "a.ogg", spoken(f"{text} "), codec="libopus").read_bytes()
    last = whole.rfind(b"OggS")
    for size in (last // 2, last + 2, last + 10, last + 28, last + 100, len(whole) - 9):
        cut = whole[:size]
        for content in (cut, cut.ljust(len(whole), b"\0"), cut + whole, whole + cut):
            with pytest.raises(InputError, match="is cut short or damaged"):
                session.predict(content)
    (path := tmp_path / "a.ogg").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match=r"a\.ogg: is cut short"):
        session.predict(path)
    for extra in (b"TAG" + bytes(125), bytes(512)):
        assert session.predict(whole + extra)["text"] == text
    assert session.predict(whole[:last])["text"].startswith(text[:10])  # as a live recording ends


def test_joined_ogg_files_are_read_if_they_are_alike(session, tmp_path):
    first, second, stereo = (
        record(tmp_path / "a.ogg", spoken(f"{TEXT} "), codec="libopus", layout=layout).read_bytes()
        for layout in ("mono", "mono", "stereo")
    )
    assert session.predict(first + second)["text"] == f"{TEXT} {TEXT}"
    with pytest.raises(InputError, match="joins 2 recordings"):
        session.predict(first + stereo)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("hertz", [0, 50, 60])
def test_an_offset_or_hum_does_not_decide_a_channels_sign(tmp_path, sign, hertz):
    voice = 0.02 * spoken("BOOK")[: 3 * RATE // 4]  # a pause may come out with either sign
    hum = 0.3 * np.cos(2 * np.pi * hertz * np.arange(len(voice)) / RATE)
    stereo = (np.outer(voice, [1, sign]) + np.outer(hum, [1, -sign])).astype("f")
    path = record(tmp_path / "a.wav", stereo, codec="pcm_f32le", layout="stereo")
    with open_recording(path, RATE) as recording:
        np.testing.assert_allclose(recording.peek(10 * RATE), voice, atol=1e-6)


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame")])
def test_channels_of_opposite_sign_do_not_cancel(session, tmp_path, name, codec):
    voice = spoken(f"{TEXT} ")
    stereo = np.concatenate([np.outer(voice, [1, gain]) for gain in (-1, 1, -0.9)])
    stereo = (stereo + np.random.default_rng(0).normal(0, 0.003, stereo.shape)).astype("f")
    path = record(tmp_path / name, stereo, codec=codec, layout="stereo")
    for answer in session.predict([path, stereo, stereo.T]):
        assert answer["text"] == f"{TEXT} {TEXT} {TEXT}"


@pytest.mark.parametrize("seed", range(5))
def test_other_stereo_is_exactly_the_mean_of_its_channels(tmp_path, seed):
    random = np.random.default_rng(seed)
    mixing = random.uniform(0, 0.1, (3, 2))  # three sources, each somewhere between left and right
    stereo = (random.normal(size=(random.integers(RATE, 2 * RATE), 3)) @ mixing).astype("f")
    path = record(tmp_path / "a.wav", stereo, codec="pcm_f32le", layout="stereo")
    with open_recording(path, RATE) as recording:
        np.testing.assert_array_equal(recording.peek(10 * RATE), stereo.mean(axis=1))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp3", "libmp3lame"), ("a.ogg", "libopus"), ("a.webm", "libopus")]
)
def test_a_hole_in_the_middle_is_named(session, tmp_path, name, codec):
    path = record(tmp_path / name, spoken(saying(0, 40)), codec=codec)
    third = len(content := path.read_bytes()) // 3
    path.write_bytes(content[:third] + bytes(third) + content[2 * third :])
    cause = "is cut short or damaged" if name == "a.ogg" else "(has only|cannot be read as audio)"
    with pytest.raises(InputError, match=f"{name}: {cause}"):
        session.predict(path)


def test_whole_pages_that_are_missing_from_an_ogg_file_are_named(session, tmp_path):
    path = record(tmp_path / "a.ogg", spoken(saying(0, 40)), codec="libopus")
    pages = path.read_bytes().split(b"OggS")
    path.write_bytes(b"OggS".join(pages[:8] + pages[12:]))
    with pytest.raises(InputError, match=r"a\.ogg: has only"):
        session.predict(path)


def test_a_stream_that_states_no_length_is_measured(session, tmp_path):
    path = record(tmp_path / "a.webm", spoken(TEXT), codec="libopus", live="1")
    assert stated_seconds(path) == pytest.approx(2.4, abs=0.05)
    assert session.predict(path)["text"] == TEXT


def test_damage_is_named_but_a_tag_a_join_or_a_piped_header_is_none(session, tmp_path):
    flac = bytearray(record(tmp_path / "a.flac", spoken(TEXT), codec="flac").read_bytes())
    flac[-3000] ^= 1
    for content in (flac, b"#EXTM3U\na.flac\n", b"RIFF"):
        with pytest.raises(InputError, match="Input 0: "):
            session.predict(content)
    first, second = (
        record(tmp_path / "a.mp3", spoken(TEXT + " ", rate), rate, "libmp3lame").read_bytes()
        for rate in (16_000, 44_100)
    )
    assert session.predict(first + b"APETAGEX" + bytes(200) + b"TAG" + bytes(125))["text"] == TEXT
    assert session.predict(first + second)["text"] == f"{TEXT} {TEXT}"
    piped = bytearray(record(tmp_path / "a.wav", spoken(TEXT)).read_bytes())
    for unknown in (0, 0x7FFFF000, 0xFFFFFFFF):
        piped[4:8] = piped[40:44] = struct.pack("<I", unknown)
        assert session.predict(piped)["text"] == TEXT


def test_a_recording_past_the_limit_is_refused_by_its_header(session, tmp_path):
    content = bytearray(record(tmp_path / "a.flac", spoken(TEXT), codec="flac").read_bytes())
    content[22:26] = struct.pack(">I", 13 * 3600 * RATE)
    with pytest.raises(InputError, match="longer than the limit of 12 hours"):
        session.predict(content)


def test_a_long_recording_is_cut_at_its_pauses_in_flat_memory(session, tmp_path):
    def peak(sentences):
        said = [saying(seed) for seed in range(sentences)]
        pause = np.zeros(RATE, np.float32)
        path = record(
            tmp_path / "a.wav",
            np.concatenate([np.append(spoken(f"{each} "), pause) for each in said]),
        )
        tracemalloc.start()
        answer = session.predict(path, timestamps=True)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert [each["text"] for each in answer["segments"]] == said
        starts = [each["start"] for each in answer["segments"]]
        assert starts == pytest.approx(3.4 * np.arange(sentences), abs=0.05)
        return most

    assert peak(120) < 1.2 * peak(25)


def test_a_letter_counts_twice_only_across_a_blank():
    assert Alphabet(0, ("", " ", "a", "b")).text(np.array([1, 2, 2, 0, 2, 1, 0, 1, 3])) == "aa b"


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("Mr. Brown's 21 colours!", "MISTER BROWN'S TWENTY ONE COLORS", (0, 5)),
        ("the cat sat", "the black cat stood", (2, 4)),
        ("Schon, danke.", "schön danke", (1, 2)),
        ("今天天汽好。", "今天天气好", (1, 5)),
        ("hello", "", (1, 0)),
    ],
)
def test_word_errors(text, reference, expected):
    assert word_errors(text, reference) == expected


def test_subtitles_keep_their_text_as_text():
    segments = [Segment(3661.9996, 3662.5, "<b>a</b> -->\n\n{\\an8} & b")]
    assert as_srt(segments) == (
        "1\n01:01:02,000 --> 01:01:02,500\n\u2039b\u203aa\u2039/b\u203a --\u203a  (\\an8) & b\n\n"
    )
    assert as_vtt(segments).endswith("500\n&lt;b&gt;a&lt;/b&gt; --&gt;  {\\an8} &amp; b\n\n")


def test_run_writes_subtitles_and_names_a_bad_file_among_good_ones(model, cli, tmp_path):
    record(tmp_path / "clips/a.wav", spoken(TEXT))
    cli("run", model, "clips/a.wav", "-o", "a.srt")
    assert (tmp_path / "a.srt").read_text() == f"1\n00:00:00,000 --> 00:00:02,300\n{TEXT}\n\n"
    (tmp_path / "clips/b.mp3").write_text("no sound")
    good, bad = json.loads(cli("run", model, "clips", "--json", status=2).out)["answers"]
    assert good["text"] == TEXT and "b.mp3" in bad["error"]
    assert "one recording" in cli("run", model, "clips", "-o", "a.srt", status=2).err
    assert "no use for language" in cli("run", model, "clips", "--language", "de", status=2).err
    cli("run", model, "clips/a.wav", "-o", "a.npz")
    assert np.load(tmp_path / "a.npz")["text"].tolist() == [TEXT]


@pytest.mark.reports
@pytest.mark.usefixtures("int8_is_fast")
def test_a_folder_with_transcripts_is_scored_by_its_word_error_rate(model, optimize, tmp_path):
    rows = ["file_name,transcription"]
    for seed in range(40):
        record(tmp_path / f"data/clips/{seed}.wav", spoken(text := saying(seed, 4)))
        rows.append(f"{seed}.wav,{'Dodo' + text[3:].lower()}.")
    (tmp_path / "data/metadata.csv").write_text("\n".join(rows))
    bundle = optimize(model, tmp_path / "data", engines="onnxruntime", keep_samples=True)
    drop = bundle.summary()["drop"]
    assert (bundle.precision, drop["score"], drop["source"]) == ("int8", "1 - WER", 0.75)
    assert "WER 25.00% to 25.00%" in bundle.report.read_text()
    assert onnxsmith.load(bundle).predict(spoken(TEXT))["text"] == TEXT


@pytest.mark.usefixtures("int8_is_fast")
def test_one_long_recording_gives_a_sample_for_each_window(model, optimize, tmp_path):
    path = record(tmp_path / "talk.wav", spoken(saying(0, 400)))
    manifest = read_manifest(optimize(model, path, engines="onnxruntime").path)
    assert 11 <= manifest.search.tuning_samples + manifest.search.checking_samples <= 15
    assert manifest.variants[0].drop.score == "1 - WER against the source's text"


def test_every_whole_window_is_heard_at_one_length(model, monkeypatch):
    """An engine's memory grows with each new length."""
    lengths, feed_for = [], AudioPreprocessing.feed_for

    def noted(steps, samples):
        lengths.append(len(samples))
        return feed_for(steps, samples)

    session, text = onnxsmith.load(model), saying(1, 160)
    session.predict(spoken(TEXT))
    monkeypatch.setattr(AudioPreprocessing, "feed_for", noted)
    assert session.predict(spoken(text))["text"].replace(" ", "") == text.replace(" ", "")
    assert len(lengths) > 4 and set(lengths[:-1]) == {30 * toy_sequences.RATE}


@pytest.mark.usefixtures("speeds")
def test_recordings_are_classified_by_all_their_windows(optimize, transcript, tmp_path):
    for letter in "BDKO":
        for count in range(1, 5):
            record(tmp_path / f"data/{letter}/{count}.wav", spoken(letter * count))
    model = toy_sequences.tone_classifier(tmp_path / "model")
    session = onnxsmith.load(optimize(model, tmp_path / "data", engines="onnxruntime"))
    assert any("top-1; the source has 1 " in each for each in transcript.said)
    [best, second, *_] = session.predict(spoken("B" * 150 + "K" * 250 + "O" * 50))["classes"]
    assert (best["label"], second["label"]) == ("K", "B")


def test_a_model_without_settings_is_told_what_it_lacks(optimize, tmp_path):
    (model := toy_sequences.ctc(tmp_path / "model")).with_name("preprocessor_config.json").unlink()
    with pytest.raises(InputError, match=r"holds recordings.*preprocessor_config"):
        optimize(model, record(tmp_path / "data/a.wav", spoken(TEXT)).parent)
