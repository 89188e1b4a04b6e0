"""From a causal language model's weights to a bundle."""

import json
import shutil

import numpy as np
import pytest

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.split import split_samples
from onnxsmith.model.layer_weights import layer_weights
from onnxsmith.progress import Progress
from onnxsmith.tasks.language.passages import read_passages

from conftest import fix_speeds
from serving import STORED

pytestmark = [pytest.mark.full, pytest.mark.exports]
torch = pytest.importorskip("torch", reason="`make test-full` installs the llm extra")

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Config  # noqa: E402

import toy_language  # noqa: E402

TEXT = toy_language.TEXT
# The toy as it was trained once: another CPU would train it to other weights.
DECODER = next(STORED.glob("language/source-*"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ByBits(dict):
    def get(self, name, _):
        return 0.5 if "threads" in name else 3 if "int8=" in name else 4 if "int4" in name else 2


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return toy_language.save(tmp_path_factory.mktemp("weights"), tie_word_embeddings=True)


def optimized(model, folder, **options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        fix_speeds(monkeypatch, ByBits())
        return onnxsmith.optimize(model, TEXT, output=folder / "toy.bundle", **options)


def greedy_in_transformers(name, messages, count):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    given = AutoTokenizer.from_pretrained(name).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    prompt = given["input_ids"].shape[1]
    tokens = model.generate(**given, max_new_tokens=count, do_sample=False)[0, prompt:].tolist()
    return prompt, [token for token in tokens if token != model.config.eos_token_id]


def test_the_output_layer_runs_on_the_last_token_unless_more_are_scored(weights, tmp_path):
    import onnxruntime_genai as genai

    bundle = optimized(weights, tmp_path, precisions="int8", max_drop="50%")
    tokens = np.arange(40, 70)
    [scored] = onnxsmith.load(bundle).run(None, {"input_ids": tokens[None]})
    model = genai.Model(str((bundle.path / read_manifest(bundle.path).variants[0].graph).parent))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(tokens)
    assert (scored.shape[1], generator.get_output("kept_logits").shape[1]) == (30, 1)
    np.testing.assert_allclose(generator.get_output("logits"), scored[:, -1:], atol=0.05)


def test_a_mix_wins_where_int4_loses_too_much_and_is_reported(tmp_path):
    bundle = optimized(DECODER, tmp_path, max_drop="1%", keep_samples=True)
    manifest = read_manifest(bundle.path)
    best, source = manifest.variants
    tried = {trial.recipe.passes: trial for trial in reversed(manifest.trials)}
    assert {name for [name] in filter(None, tried)} == {
        f"int{bits}-block{size}" for bits in (4, 8) for size in (32, 64, 128)
    }
    assert tried["int8-block32",].distance < tried["int4-block32",].distance / 10
    assert tried["int4-block32",].tuning_drop.value > 0.01 > best.drop.value
    assert source.recipe.precision == "fp32"

    layers = {each.name: each for each in layer_weights(bundle.path / best.graph)}
    spared = {name for name, each in layers.items() if each.precision == "int8"}
    assert set() < spared == set(best.recipe.float_layers) < set(layers)
    sensitivities = {
        region.name: region.sensitivity / region.weights for region in manifest.regions
    }
    assert (
        max(sensitivities, key=sensitivities.get) in spared
        and min(sensitivities, key=sensitivities.get) not in spared
    )
    assert 0.9 < best.drop.remarks["next-token agreement"] < 1

    page = bundle.report.read_text()
    for words in ("Tokens/s", "INT4 throughout lost", "they expect next", "MatMulNBits"):
        assert words in page.replace("&#39;", "'")


def test_the_perplexity_is_that_of_transformers(weights, tmp_path):
    manifest = read_manifest(optimized(weights, tmp_path, precisions="int8", max_drop="20%").path)
    passages = read_passages(TEXT, weights / "tokenizer.json", 512, Progress())
    held_out = split_samples(passages, 0, 60, Progress()).held_out
    tokens = torch.tensor([each.tokens for each in held_out])
    with torch.inference_mode():
        loss = AutoModelForCausalLM.from_pretrained(weights)(tokens, labels=tokens).loss
    assert 1 / manifest.variants[0].drop.source == pytest.approx(np.exp(float(loss)), rel=1e-4)


def test_the_smallest_wins_and_pins_stay_float(tmp_path, cli):
    flags = ("--data", TEXT, "--objective=size", "--precision=int8", "--keep-float=lm_head")
    out, _ = cli("optimize", DECODER, *flags, "--no-samples", "-o", "small")
    assert "Tokens/s" in out and "perplexity" in out and "onnxsmith generate small" in out
    manifest = read_manifest(tmp_path / "small")
    layers = layer_weights(tmp_path / "small" / manifest.variants[0].graph)
    assert [each.name for each in layers if each.precision != "int8"] == ["/lm_head/MatMul"]
    assert all(t.first_token_milliseconds > 0 < t.milliseconds for t in manifest.trials)
    assert "kettle" not in (tmp_path / "small/report.html").read_text()


def test_smollm_in_float_writes_what_transformers_does(shared, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text((shared / "data/wikitext/test.txt").read_text()[:3000])
    bundle = onnxsmith.optimize(f"hf:{SMOL}", text, output=tmp_path / "smol", precisions="fp32")
    session = onnxsmith.load(bundle, strict=True)
    chats = (
        [{"role": "user", "content": "Name the capital of France."}],
        [
            {"role": "system", "content": "Antworte kurz. 你好 🙂"},
            {"role": "user", "content": f"Summarise this: {text.read_text()[:2000]}"},
        ],
    )
    for messages in chats:
        (reply := session.generate(messages, max_tokens=48, temperature=0)).read()
        assert (reply.prompt_tokens, reply.tokens) == greedy_in_transformers(SMOL, messages, 48)
    reply = session.generate(chats[0])
    assert "Paris" in reply.read() and reply.finish_reason == "stop"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "Give --data"),
        (("--data", TEXT, "--max-drop=1pt"), "has no points"),
        (("--data", TEXT, "--engine=tensorrt"), "not on tensorrt"),
        (("--data", TEXT, "--shape=input_ids=1x8"), "no use for --shape"),
    ],
)
def test_what_does_not_suit_a_language_model_is_refused_first(tmp_path, cli, flags, cause):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    (tmp_path / "model.safetensors").touch()
    assert cause in cli("optimize", tmp_path, *flags, status=2).err


@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
def test_a_text_may_outgrow_a_sliding_window(weights, tmp_path, architecture):
    folder = shutil.copytree(weights, tmp_path / architecture)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "vocab_size": 258}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        architecture, **sizes, sliding_window=16, max_position_embeddings=512, eos_token_id=257
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    bundle = onnxsmith.optimize(folder, TEXT, output=tmp_path / "bundle", precisions="fp32")
    messages = [{"role": "user", "content": TEXT.read_text()[:300]}]
    (reply := onnxsmith.load(bundle).generate(messages, max_tokens=40)).read()
    assert (reply.prompt_tokens, reply.tokens) == greedy_in_transformers(folder, messages, 40)


def test_an_architecture_without_a_decoder_is_named(weights, tmp_path, cli):
    folder = shutil.copytree(weights, tmp_path / "gpt")
    config = GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=258)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    assert "--task outputs" in cli("optimize", folder, "--data", TEXT, status=2).err
