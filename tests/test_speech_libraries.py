"""Features, tokens and scores beside those of transformers, sacreBLEU and jiwer."""

import csv

import numpy as np
import pytest

import onnxsmith
from onnxsmith.data.log_mel import LogMel
from onnxsmith.data.recordings import open_recording
from onnxsmith.engines.generation.rules import Rules
from onnxsmith.errors import InputError
from onnxsmith.model.generation import Generation, WhisperTokens
from onnxsmith.tasks.speech.scores import error_rate, word_errors
from onnxsmith.tasks.text_to_text.scores import character_counts, chrf

import toys

torch = pytest.importorskip("torch", reason="`make test-full` installs the torch extra")
transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.full,
    pytest.mark.exports,
    pytest.mark.usefixtures("transcript", "one_core"),
]
RATE = 16_000


@pytest.fixture
def clips(shared):
    with (shared / "data/speech/metadata.csv").open() as file:
        return [shared / "data/speech" / row["file_name"] for row in csv.DictReader(file)][::25]


def samples_of(path):
    with open_recording(path, RATE) as recording:
        return recording.peek(60 * RATE)


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("length", [1, 399, 16_007, 479_900, 480_000])
def test_log_mel(bands, length):
    samples = toys.normal(length, scale=0.1) * np.linspace(1, 0.01, length, dtype="f")
    [expected] = transformers.WhisperFeatureExtractor(bands)(
        samples, sampling_rate=RATE
    ).input_features
    np.testing.assert_allclose(
        LogMel(bands, 400, 160)(samples, 30 * RATE, RATE), expected, atol=1e-4
    )


def test_the_scores():
    import jiwer
    import sacrebleu

    texts, references = (
        [*toys.sentences(40)[:20], "", "w1"],
        [*toys.sentences(40)[20:], "w2 w3", "w"],
    )
    expected = sacrebleu.corpus_chrf(texts, [references]).score / 100
    assert chrf(sum(map(character_counts, texts, references))) == pytest.approx(expected)
    texts, references = (
        [each.translate(str.maketrans("0123456789", "bcdfghjklp")) for each in own]
        for own in (texts, references)
    )
    assert error_rate(list(map(word_errors, texts, references))) == jiwer.wer(references, texts)


@pytest.mark.parametrize("seed", range(20))
def test_timestamps_follow_the_librarys_rules(seed):
    random, prompt, end, no_timestamps = np.random.default_rng(seed), [11], 10, 14
    settings = Generation(
        11, (end,), 99, 99, whisper=WhisperTokens(12, 13, no_timestamps, 5, {}, {}, {})
    )
    config = transformers.GenerationConfig(
        no_timestamps_token_id=no_timestamps, eos_token_id=end, max_initial_timestamp_index=5
    )
    theirs, new = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1), []
    for _ in range(12):
        scores = random.normal(size=80).astype("f") - np.arange(80, dtype="f") / 5
        scores[end : no_timestamps + 1] = -9
        [expected] = theirs(torch.tensor([prompt + new]), torch.tensor(scores[None])).numpy()
        Rules(settings, prompt, 99).apply(scores, new)
        np.testing.assert_array_equal(scores, expected)
        new.append(int(scores.argmax()))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4, "no_repeat_ngram_size": 2, "min_length": 5, "length_penalty": 2.0}
        | {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "early_stopping": True},
        {
            "num_beams": 2,
            "repetition_penalty": 1.5,
            "bad_words_ids": [[7]],
            "forced_eos_token_id": None,
        },
    ],
)
def test_bart_writes_what_transformers_does_with_any_number_of_beams(tmp_path, settings):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<s>", "<pad>", "</s>", *toys.WORDS]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", pad_token="<pad>", eos_token="</s>"
    )
    torch.manual_seed(0)
    sizes = {
        f"{half}_{name}": size
        for half in ("encoder", "decoder")
        for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
    }
    config = transformers.BartConfig(
        vocab_size=len(words), d_model=16, max_position_embeddings=64, init_std=0.5, **sizes
    )
    model = transformers.BartForConditionalGeneration(config).eval()
    model.final_logits_bias[0, 2] = 3  # so that some texts end early
    model.generation_config.update(max_length=14, **settings)
    model.save_pretrained(tmp_path / "bart")
    tokenizer.save_pretrained(tmp_path / "bart")
    session = onnxsmith.load(onnxsmith.export(tmp_path / "bart", tmp_path / "bart.onnx"))
    lengths = set()
    for text in toys.sentences(12):
        ids = tokenizer(text, return_tensors="pt").input_ids
        for beams in (None, 1, 5):
            [tokens] = model.generate(ids, **{"num_beams": beams} if beams else {})
            expected = tokenizer.decode(tokens, skip_special_tokens=True)
            assert session.predict(text, beams=beams)["text"] == expected
            lengths.add(len(tokens))
    assert len(lengths) > 2


def test_t5(tmp_path):
    name, prefix = "google-t5/t5-small", "translate English to German: "
    session = onnxsmith.load(onnxsmith.export(f"hf:{name}", tmp_path / "t5.onnx"), use_cache=False)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text in ("The kettle has just boiled.", "Is it raining in Paris, or isn't it? " * 4):
        for beams in (1, 4):
            given = tokenizer(prefix + text, return_tensors="pt")
            [tokens] = model.generate(**given, num_beams=beams, max_new_tokens=256)
            expected = tokenizer.decode(tokens, skip_special_tokens=True)
            assert session.predict(text, prompt=prefix, beams=beams)["text"] == expected


def test_wav2vec2(tmp_path, clips):
    name = "facebook/wav2vec2-base-960h"
    session = onnxsmith.load(onnxsmith.export(f"hf:{name}", tmp_path / "w.onnx"), use_cache=False)
    theirs = transformers.pipeline("automatic-speech-recognition", name, device="cpu")
    for clip in clips[:3]:
        assert session.predict(clip)["text"] == theirs(samples_of(clip))["text"]


def test_whisper(tmp_path, clips):
    name = "openai/whisper-tiny"
    session = onnxsmith.load(onnxsmith.export(f"hf:{name}", tmp_path / "w.onnx"), use_cache=False)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)

    def theirs(samples, **options):
        padding = "longest" if len(samples) > 30 * RATE else "max_length"
        given = processor(
            samples,
            sampling_rate=RATE,
            return_tensors="pt",
            truncation=False,
            padding=padding,
            return_attention_mask=True,
        )
        return model.generate(**given, **options)

    def text_of(tokens):
        return processor.decode(tokens, skip_special_tokens=True).strip()

    context = processor.get_prompt_ids("Hugh and Hilda", return_tensors="pt")
    for clip, ours, own in zip(
        clips,
        [
            {},
            {"language": "German"},
            {"language": "fr", "translate": True},
            {"beams": 3},
            {"prompt": "Hugh and Hilda"},
        ],
        [
            {},
            {"language": "de"},
            {"language": "fr", "task": "translate"},
            {"num_beams": 3},
            {"prompt_ids": context},
        ],
        strict=False,
    ):
        assert session.predict(clip, **ours)["text"] == text_of(theirs(samples_of(clip), **own)[0])
    long = np.concatenate([samples_of(each) for each in clips + clips])
    assert len(long) > 35 * RATE  # more than one window
    answer = session.predict(long, timestamps=True)
    [segments] = theirs(long, return_timestamps=True, return_segments=True)["segments"]
    assert (answer["language"], answer["duration"]) == ("en", len(long) / RATE)
    # Later windows are scaled and padded on their own, and so may be cut elsewhere.
    first = [each for each in segments if each["end"] < 29]
    assert len(first) > 3
    for ours, own in zip(answer["segments"], first, strict=False):
        assert ours["text"] == text_of(own["tokens"])
        assert ours["start"] == pytest.approx(float(own["start"]), abs=0.05)
    text = " ".join(text_of(each["tokens"]) for each in segments)
    assert error_rate([word_errors(answer["text"], text)]) < 0.05
    assert session.predict(np.zeros(5 * RATE))["text"] == ""
    with pytest.raises(InputError, match="Unknown language 'klingon'"):
        session.predict(clips[0], language="klingon")
