"""What an export of a bundle tells its user."""

from collections.abc import Iterator

from onnxsmith.exporting.raw_images import TRIAL_SIZES
from onnxsmith.exporting.records import ExportedVariant
from onnxsmith.measure.timing import LEAST_DIFFERENCE

_NOISE = 3 * LEAST_DIFFERENCE
_STRIKING = 0.05


def export_sentences(result: ExportedVariant) -> Iterator[str]:
    yield f"Wrote {result.path}, from the variant {result.variant}."
    settings = ", ".join(f"{name}={value}" for name, value in result.settings.items())
    how = f"{result.engine} with {settings or 'default settings'}"
    how += f", on the CPU in place of {result.gpu}" if result.gpu else ""
    inputs = f"{result.inputs} {'samples' if result.from_samples else 'probes'}"
    yield f"It was reloaded on {how}."
    yield f"On {inputs}, its outputs' relative error to the bundle's is {result.error:.2g}."
    if not result.from_samples and result.error > _STRIKING:
        yield "Probes are made up, so INT8 errs more on them. --data compares on your samples."
    if settings:
        yield "It needs those settings: with its defaults the engine answers otherwise on this CPU."
    elif result.engine == "openvino":
        yield "On a CPU with BF16, OpenVINO uses that unless INFERENCE_PRECISION_HINT is f32."
    yield _speed(result)
    if milliseconds := result.milliseconds_with_preprocessing:
        width, height = TRIAL_SIZES[0]
        yield f"With its preprocessing, an image of {width}x{height} takes {milliseconds:.3g} ms."
    for each in result.left_out:
        yield f"Not {each.variant}{f' on {each.engine}' * bool(each.engine)}: {each.reason}."
    if not result.is_drop_measured:
        engine = result.engine
        yield f"Its drop on {engine} is not measured. A search with --engine {engine} measures one."
    if result.limits:
        yield (
            "The bundle sends other calls to the source model, which this file cannot do. Keep "
            f"to: {'; '.join(result.limits)}."
        )
    if result.text_tower:
        yield from export_sentences(result.text_tower)


def _speed(result: ExportedVariant) -> str:
    if result.speedup is None:
        return "Its speed is not measured."
    over_source = f"{result.speedup:.2f}x the source"
    if result.speed is None:
        return f"It runs at {over_source}."
    lost = (
        f"{1 - result.speed:.0%} is lost" if result.speed < 1 - _NOISE else "little or none is lost"
    )
    return f"It runs at {result.speed:.2f}x the winner's speed, so {lost}. That is {over_source}."
