"""The peak memory of `optimize` on a tenth of the samples, and on all of them."""

import tempfile
from pathlib import Path

from cases import CASES, optimize, print_header, print_row, some_samples


def main():
    print_header("Model", "Samples", "Memory", "Samples", "Memory", "Ratio")
    for case in (CASES["deimv2-femto"], CASES["resnet-50"]):
        with tempfile.TemporaryDirectory() as scratch:
            folder, cells, peaks = Path(scratch), [], []
            tenth = some_samples(case.data, folder, lambda number: number % 10 == 0)
            for data in (tenth, case.data):
                summary, _, peak = optimize(case.onnx, data, folder / "bundle")
                used = summary["search"]["tuning_samples"] + summary["search"]["checking_samples"]
                cells += [f"{used:,}", f"{peak / 1e9:.2f} GB"]
                peaks.append(peak)
            print_row(case.name, *cells, f"{peaks[1] / peaks[0]:.2f}")


if __name__ == "__main__":
    main()
