"""A language model's bundle beside transformers in FP32 and onnxruntime-genai's plain INT4 build.

Each decodes in a process of its own, in turn, with all the cores. The timing and the perplexity
are taken here, from the caller's side, and are not the search's figures.
"""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
from cases import DATA, RESULTS, optimize, print_header, print_row, with_interval

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest
from onnxsmith.data.split import split_samples
from onnxsmith.engines.catalogue import DECODER_ENGINE
from onnxsmith.engines.loading import get_engine, load_runner
from onnxsmith.engines.recipe import Recipe
from onnxsmith.execution.clock import Clock
from onnxsmith.execution.executor import open_executor
from onnxsmith.host import this_host, usable_cores
from onnxsmith.measure.timing import speed_ratio, time_in_turn, wait_until_quiet
from onnxsmith.model.decoding import GREEDY
from onnxsmith.model.locate import locate_model
from onnxsmith.progress import Progress
from onnxsmith.tasks.language.passages import read_passages

TEXT = DATA / "wikitext/test.txt"
PROMPT_TOKENS, REPLY_TOKENS, ROUNDS, TIMEOUT = 128, 64, 15, 3600


class Side:
    def reply(self, prompt):
        """Seconds to the first token, and for each further one."""
        started, moments = time.perf_counter(), self.moments(prompt)
        wait_until_quiet()
        return moments[0] - started, (moments[-1] - moments[0]) / (len(moments) - 1)

    def perplexity(self, passages):
        nlls = []
        for tokens in passages:
            logits = self.logits(np.array([tokens]))[0, :-1]
            logits -= logits.max(axis=1, keepdims=True)
            own = logits[np.arange(len(logits)), tokens[1:]]
            nlls.append(np.mean(np.log(np.exp(logits).sum(axis=1)) - own))
        return float(np.exp(np.mean(nlls)))


class Transformers(Side):
    def __init__(self, folder):
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(usable_cores())
        self.torch = torch
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def moments(self, prompt):
        class Stopwatch(list):
            def put(self, _):
                self.append(time.perf_counter())

            def end(self):
                del self[0]  # it is shown the prompt first

        length = {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
        with self.torch.inference_mode():
            given, watch = self.torch.tensor([prompt]), Stopwatch()
            self.model.generate(given, **length, do_sample=False, streamer=watch)
        return watch

    def logits(self, tokens):
        with self.torch.inference_mode():
            return self.model(self.torch.from_numpy(tokens)).logits.numpy()


class PlainInt4(Side):
    def __init__(self, graph):
        signature = get_engine(DECODER_ENGINE).read_signature(graph)
        self.decoder = load_runner(graph, Recipe(DECODER_ENGINE, "int4"), signature)

    def moments(self, prompt):
        tokens = self.decoder.tokens(prompt, REPLY_TOKENS, GREEDY, may_stop=False)
        return [time.perf_counter() for _ in tokens]

    def logits(self, tokens):
        return self.decoder(None, {"input_ids": tokens})[0]


class Ours(Side):
    """Through the public interface, so with the tokenizer's work too."""

    def __init__(self, bundle, passage):
        self.session, self.text_of = onnxsmith.load(bundle, strict=True), passage.text_of

    def reply(self, prompt):
        text, started, moments = self.text_of(prompt), time.perf_counter(), {}
        for _ in (reply := self.session.generate(text, raw=True, max_tokens=REPLY_TOKENS)):
            moments.setdefault(len(reply.tokens), time.perf_counter())
        wait_until_quiet()
        first, last = min(moments), max(moments)
        return moments[first] - started, (moments[last] - moments[first]) / (last - first)

    def logits(self, tokens):
        return self.session.run(None, {"input_ids": tokens})[0]


def main():
    import language  # by its name, so that the workers find the classes

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    model, folder = parser.parse_args().model, RESULTS / "language"
    bundle, weights = folder / "bundle", locate_model(model, prefer_torch=True).path
    summary, seconds, _ = optimize(model, TEXT, bundle, "--max-drop", "2%")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    builder += ["-i", weights, "-o", folder / "int4", "-c", folder / "unpacked"]
    subprocess.run([*builder, "--extra_options", "hf_token=false"], check=True, capture_output=True)

    manifest = read_manifest(bundle)
    tokenizer, context = bundle / manifest.preprocessing.tokenizer, manifest.task.context_length
    passages = read_passages(TEXT, tokenizer, context, Progress())
    held_out = split_samples(passages, manifest.search.seed, TIMEOUT, Progress()).held_out.items
    sides = {
        "transformers, FP32": (language.Transformers, weights),
        "onnxruntime-genai, plain INT4": (language.PlainInt4, folder / "int4/model.onnx"),
        f"onnxsmith, {manifest.variants[0].recipe}": (language.Ours, bundle, held_out[0]),
    }
    with open_executor(Clock(None), Progress()) as executor:
        workers = [executor.new_worker() for _ in sides]
        for worker, order in zip(workers, sides.values(), strict=True):
            worker.hold(TIMEOUT, *order)

        def block(worker, side, number):
            return worker.ask(TIMEOUT, side.reply, held_out[number].tokens[:PROMPT_TOKENS])

        blocks = [
            partial(block, w, side) for w, (side, *_) in zip(workers, sides.values(), strict=True)
        ]
        time_in_turn(blocks, 0, min_rounds=1)
        laps = np.array(time_in_turn(blocks, 0, ROUNDS))
        tokens = [each.tokens for each in held_out]
        perplexities = [w.ask(TIMEOUT, language.Side.perplexity, tokens) for w in workers]

    print(f"{this_host().cpu}, {usable_cores()} cores; {len(held_out)} held-out passages")
    print_header(
        "", "Tokens a second", "Over transformers", "First token, ms", "Perplexity", "Drop"
    )
    for name, own, perplexity in zip(sides, laps, perplexities, strict=True):
        ratio = speed_ratio(own[:, 1], against=laps[0, :, 1])
        low, high = (ratio.value * np.exp(sign * 2 * ratio.error) for sign in (-1, 1))
        print_row(
            name,
            f"{1 / statistics.median(own[:, 1]):.0f}",
            f"{ratio.value:.2f}x ({low:.2f} to {high:.2f})",
            f"{1000 * statistics.median(own[:, 0]):.0f}",
            f"{perplexity:.2f}",
            f"{1 - perplexities[0] / perplexity:.2%}",
        )
    drop = manifest.variants[0].drop
    print(f"The search took {seconds / 60:.0f} min: {with_interval(drop)}, {summary['verdict']}")
    print(drop.remarks)


if __name__ == "__main__":
    main()
