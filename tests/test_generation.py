"""A language model's bundle in use, and the parts that need no PyTorch."""

import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special, stats
from tokenizers import Tokenizer

import onnxsmith
from onnxsmith.errors import InputError, visible
from onnxsmith.model.decoders import read_decoder_config
from onnxsmith.passes.blocks import round_blocks
from onnxsmith.progress import Progress
from onnxsmith.tasks.language.chat import Message, render_chat
from onnxsmith.tasks.language.passages import read_passages
from onnxsmith.tasks.language.replies import Reply
from onnxsmith.tasks.language.task import NLL, LanguageModel, divergences

from serving import STORED

pytestmark = pytest.mark.filterwarnings("ignore::onnxsmith.OnnxsmithWarning")  # other hardware
BUNDLE = STORED / "language"  # a token is a byte, and its context holds 512
TOKENIZER = next(BUNDLE.glob("tokenizer-*/tokenizer.json"))


@pytest.fixture(scope="module")
def session():
    return onnxsmith.load(BUNDLE, strict=True, use_cache=False)


@pytest.mark.parametrize("prompt", ["The kettle", "A long one. " * 30])
def test_decoding_through_the_cache_picks_what_a_whole_pass_would(session, prompt):
    (reply := session.generate(prompt, raw=True, max_tokens=12)).read()
    [given] = read_tokens(prompt)
    [logits] = session.run(None, {"input_ids": np.array([[*given, *reply.tokens]])})
    rows = logits[0, len(given) - 1 : -1]
    assert rows[np.arange(12), reply.tokens] == pytest.approx(rows.max(axis=1), abs=0.05)
    assert (reply.prompt_tokens, reply.finish_reason) == (len(prompt), "length")


def read_tokens(*texts):
    return [Tokenizer.from_file(str(TOKENIZER)).encode(text).ids for text in texts]


def test_a_seed_repeats_a_reply_also_among_threads(session):
    def write(seed):
        return session.generate("The", max_tokens=40, temperature=1, seed=seed).read()

    with ThreadPoolExecutor(4) as threads:
        texts = list(threads.map(write, [0, 1, 2**70, -1] * 2))
    assert texts[:4] == texts[4:] and len(set(texts[:2])) == 2
    greedy = session.generate("The", max_tokens=40).read()
    for options in ({"top_k": 1}, {"temperature": 1e-30}, {"top_p": 1e-6}):
        assert session.generate("The", max_tokens=40, **options).read() == greedy
    assert session.generate("The", max_tokens=40, repetition_penalty=5).read() != greedy


def test_a_special_token_in_a_message_stays_text(session):
    around = session.generate("x").prompt_tokens - 1
    assert around == len("user\nassistant\n") + 3
    assert session.generate("</s>").prompt_tokens - around >= len("</s>")
    assert session.generate("</s>", raw=True).prompt_tokens == 1


def test_a_template_cannot_reach_python_and_may_refuse():
    def render(template):
        return render_chat(template, [Message("user", "é{{")], {}, re.compile("(?!)"))

    marked = "{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}"
    assert render(marked) == '"é{{"'
    for template in ("{{ ''.__class__.__mro__ }}", "{{ raise_exception('roles') }}", "{% if"):
        with pytest.raises(InputError, match="chat template"):
            render(template)


@pytest.mark.parametrize("seed", range(50))
def test_a_reply_ends_before_its_first_stop_however_it_is_cut(seed):
    chance = random.Random(seed)
    words = ["".join(chance.choices("abc", k=chance.randint(0, 3))) for _ in range(12)]
    stop = "".join(chance.choices("abc", k=chance.randint(1, 4)))
    reply = Reply((n for n in range(12)), words.__getitem__, 1, 12, [stop])
    whole = "".join(words)
    assert "".join(reply) == reply.text == whole.partition(stop)[0]
    assert reply.finish_reason == ("stop" if stop in whole else "length")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("x" * 512, {"raw": True}, "has 512 tokens, and the model's context holds 512"),
        ("x" * 10**7, {}, "characters, and the model's context"),
        ("", {}, "is empty"),
        ("\ud800", {}, "not UTF-8"),
        ([{"role": "king", "content": "x"}], {}, "role"),
        ("x", {"temperature": float("nan")}, "temperature"),
        ("x", {"max_tokens": 0}, "max_tokens"),
        ("x", {"stop": [""]}, "stop"),
    ],
    ids=range(8),
)
def test_a_bad_request_is_refused_at_once(session, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        session.generate(prompt, **options)


def test_a_token_outside_the_vocabulary_loads_no_fallback():
    with pytest.raises(InputError, match=r"int8.* from 0 to 257"):
        onnxsmith.load(BUNDLE).run(None, {"input_ids": np.array([[1, 258]])})


def test_a_reply_is_cut_off_where_the_context_ends(session):
    (reply := session.generate("the " * 127, raw=True)).read()
    assert (len(reply.tokens), reply.finish_reason) == (4, "length")


def test_the_command_streams_and_others_point_to_it(cli, session):
    flags = ("--max-tokens=9", "--system=Be brief", "--temperature=1", "--seed=1")
    document = json.loads(cli("generate", BUNDLE, "Hi", *flags, "--json").out)
    assert len(document["tokens"]) == 9 and document["tokens_per_second"] > 0
    out, err = cli("generate", BUNDLE, "Hi", *flags)
    assert (
        out.split("\n") == [*map(visible, document["text"].split("\n")), ""]
        and "Cut off after 9" in err
    )
    assert "nothing to compile" in cli("compile", BUNDLE).err
    assert "no language model" in cli("generate", STORED / "text", "Hi", status=2).err


def test_run_replies_to_each_text(cli, session, tmp_path):
    (tmp_path / "prompts.txt").write_text(f"Hi\n{'x' * 600}\nThe kettle\n")
    first, long, last = json.loads(cli("run", BUNDLE, "prompts.txt", "--json", status=2).out)[
        "answers"
    ]
    assert [first["text"], last["text"]] == [
        session.generate(t).read() for t in ("Hi", "The kettle")
    ]
    assert "line 2" in long["error"] and "context holds 512" in long["error"]
    cli("run", BUNDLE, "Hi", "-o", "replies.npz")
    assert np.load("replies.npz")["text"].tolist() == [first["text"]]


def test_compare_scores_two_bundles_by_perplexity(tmp_path):
    float_only = shutil.copytree(BUNDLE, tmp_path / "float")
    manifest = json.loads((float_only / "manifest.json").read_text())
    manifest["variants"] = manifest["variants"][-1:]
    (float_only / "manifest.json").write_text(json.dumps(manifest))
    (text := tmp_path / "text.txt").write_text("The kettle has just boiled. " * 60)
    [result] = onnxsmith.compare(float_only, BUNDLE, text, max_drop="50%")["comparisons"]
    assert result["passed"] and result["drop"]["score"] == "1 / perplexity"
    assert result["error"] > 0 and result["drop"]["source"] != result["drop"]["candidate"]


def test_bench_times_replies():
    result = onnxsmith.bench(BUNDLE, batches=[1, 2], concurrency=1, starts=2, duration="0.1s")
    assert "each call generates 16 tokens" in result["models"][0]["inputs"]
    assert "takes no batches" in json.dumps(result)


def test_a_damaged_winner_gives_way_to_the_float_decoder(tmp_path):
    copy = shutil.copytree(BUNDLE, tmp_path / "copy")
    next(copy.glob("graph-*/genai_config.json")).write_text("{}")
    session = onnxsmith.load(copy)
    assert session.info.precision == "fp32" and "checksum" in session.info.fallback
    assert session.generate("The", max_tokens=3).read()


def test_a_config_that_names_a_library_is_refused(tmp_path):
    config = json.loads(next(BUNDLE.glob("source-*/genai_config.json")).read_bytes())
    config["model"]["decoder"]["session_options"]["custom_ops_library"] = "mine.so"
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="custom_ops_library"):
        read_decoder_config(tmp_path / "model.onnx")


def test_a_text_gives_the_same_passages_however_it_was_saved(tmp_path):
    def passages(name, content):
        (tmp_path / name).write_bytes(content.encode())
        return [each.tokens for each in read_passages(tmp_path / name, TOKENIZER, 512, Progress())]

    lines = [f"Line {number} of the café's menu." for number in range(60)]
    clean = passages("a.txt", "\n\n".join(lines))
    assert len(clean) >= 40 and len(set(map(len, clean))) == 1
    assert passages("b.TXT", "\ufeff" + "\r\n\r\n".join(lines) + "\r\n") == clean
    assert passages("c.jsonl", "\n".join(json.dumps({"text": each}) for each in lines)) == clean
    with pytest.raises(InputError, match="holds 5 tokens"):
        passages("d.txt", "Hello")


@pytest.mark.parametrize("seed", range(6))
def test_a_reading_has_the_exact_surprise_and_nearly_all_the_divergence(seed):
    chance, task = np.random.default_rng(seed), LanguageModel(8, None, {})
    logits = chance.normal(50, 5, (1, 40, 300)).astype(np.float32)
    other = logits + chance.normal(0, 0.2, logits.shape).astype(np.float32)
    feed = {"input_ids": chance.integers(0, 300, (1, 40))}
    first, second = task.read(feed, [logits]), task.read(feed, [other])
    p, q = (special.softmax(each[0, :-1].astype(float), axis=1) for each in (logits, other))
    assert first[NLL] == pytest.approx(-np.log(p[range(39), feed["input_ids"][0, 1:]]), 1e-3)
    exact = stats.entropy(p, q, axis=1).mean()
    assert 0.95 * exact < divergences(first, second).mean() < 1.001 * exact
    assert divergences(first, first).max() < 1e-9


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [1, 32, 75])
def test_rounded_blocks_are_no_worse_than_the_plain_grid(bits, width):
    rows = np.random.default_rng(width).standard_t(3, (20, width)).astype(np.float32)
    rows[0], rows[1] = 0, np.abs(rows[1])
    codes, scales, zeros = round_blocks(rows, bits, 32)
    back = ((codes - zeros[..., None].astype(float)) * scales[..., None]).reshape(20, -1)
    step = 2 * np.abs(rows).max(axis=1) / (2**bits - 2)
    assert codes.max() < 2**bits and not back[:, width:].any()
    assert (np.sqrt(np.square(back[:, :width] - rows).mean(axis=1)) <= step / 2).all()
