"""Does `recommend` pick by the latency limit, and does `bench` then find the pick within it?"""

import math

from cases import IMAGES, RESULTS, print_header, print_row

import onnxsmith

MODELS = ("zoo:resnet-18", "zoo:resnet-50", "zoo:vit-base")
LOOSE = 1000  # milliseconds


def recommend(models, milliseconds, name):
    limit = f"{milliseconds:.1f}ms"
    result = onnxsmith.recommend(*models, data=IMAGES, max_latency=limit, output=RESULTS / name)
    print(f"\n--max-latency {limit}: {result['seconds']:.0f} s, {result['samples']} samples")
    print_header("Model", "Engine", "top-1", "Median ms", "Memory, MB", "Standing")
    for each in result["measured"]:
        score = "{value:.3f} ({low:.3f} to {high:.3f})".format(**each["score"])
        latency = "{value:.1f} ({low:.1f} to {high:.1f})".format(**each["latency"])
        engine, memory = f"{each['engine']} {each['precision']}", round(each["memory"] / 1e6)
        print_row(each["name"], engine, score, latency, memory, each["standing"])
    print(*result["sentences"], *result["warnings"], sep="\n")
    [pick] = (each for each in result["measured"] if each["name"] == result["pick"])
    [again] = onnxsmith.bench(pick["bundle"], data=IMAGES, batches=1, concurrency=1)["models"]
    median = again["latency"]["p50"]["value"]
    print(f"bench: {median:.1f} ms, {'within' if median <= milliseconds else 'OVER'} the limit")
    return result


if __name__ == "__main__":
    loose = recommend(MODELS, LOOSE, "loose")
    # Halfway between the two fastest, so that the limit is tight on any machine.
    tight = math.sqrt(math.prod(each["latency"]["value"] for each in loose["measured"][:2]))
    recommend(MODELS, tight, "tight")
