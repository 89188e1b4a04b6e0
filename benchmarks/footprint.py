"""What `--objective size` and `--objective memory` make of ResNet-50."""

import tempfile
from pathlib import Path

from cases import CASES, optimize, print_header, print_row, with_interval

from onnxsmith.bundle.manifest import read_manifest


def main():
    case = CASES["resnet-50"]
    print_header("Objective", "Winner", "Source", "Winner's", "Share", "Drop (95%)", "Search")
    for objective in ("size", "memory"):
        with tempfile.TemporaryDirectory() as scratch:
            bundle = Path(scratch) / "bundle"
            _, seconds, _ = optimize(case.onnx, case.data, bundle, "--objective", objective)
            trials = read_manifest(bundle).trials
        winner = next(trial for trial in trials if trial.outcome == "winner")
        before, after = (getattr(trial, objective) for trial in (trials[0], winner))
        sizes = (f"{before / 1e6:.0f} MB", f"{after / 1e6:.0f} MB", f"{after / before:.0%}")
        print_row(objective, winner.recipe, *sizes, with_interval(winner.drop), f"{seconds:.0f} s")


if __name__ == "__main__":
    main()
