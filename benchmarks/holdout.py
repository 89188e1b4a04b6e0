"""Withhold a third of the samples from `optimize`, and measure the bundle's drop on them."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

from cases import (
    open_job,
    optimize,
    parse_arguments,
    print_header,
    print_row,
    some_samples,
    with_interval,
)
from peers import on_onnx_runtime
from scoring import Referee

import onnxsmith
from onnxsmith.bundle.manifest import read_manifest


def main():
    cases, _ = parse_arguments(argparse.ArgumentParser(description=__doc__))
    print_header("Model", "Winner", "Samples", "Stated drop (95%)", "Withheld", "Drop on them")
    found = []
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            given = some_samples(case.data, folder / "given", lambda number: number % 3)
            withheld = some_samples(case.data, folder / "withheld", lambda number: not number % 3)
            optimize(case.onnx, given, bundle := folder / "bundle")
            with open_job(case, withheld) as job:
                fresh = job.split.held_out.select([*job.split.calibration, *job.split.held_out])
                referee = Referee(job, fresh, on_onnx_runtime(job.source.build.graph, job))
                drop = referee.drop(partial(onnxsmith.load(bundle, strict=True).run, None))
            winner = read_manifest(bundle).variants[0]
            stated = (winner.drop.samples if winner.drop else "", with_interval(winner.drop))
            print_row(case.name, winner.recipe, *stated, drop.samples, with_interval(drop))
            if winner.drop:
                found.append((drop.value, winner.drop.high))
    within = sum(value <= bound for value, bound in found)
    mean = statistics.mean(value for value, _ in found)
    print(f"\n{within} of {len(found)} are within their stated bound. Their mean is {mean:.2%}.")


if __name__ == "__main__":
    main()
