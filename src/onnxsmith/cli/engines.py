"""Show what this machine can run, and how to get the rest."""

from argparse import ArgumentParser, Namespace

import msgspec

from onnxsmith.cli.terminal import live_progress, show, show_json, show_table


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def execute(arguments: Namespace) -> None:
    from onnxsmith.host import this_host
    from onnxsmith.kernels.library import status
    from onnxsmith.workflows.engines import list_engines

    with live_progress():
        host, engines, kernels = this_host(), list_engines(), status()
    if arguments.json:
        listed = msgspec.to_builtins(engines)
        for engine in listed:
            del engine["kernels"]  # the search's own words, which may change
        show_json({"host": host, "engines": listed, "fused_kernels": kernels})
        return
    show(f"{host.cpu}, {host.cores} cores: {' '.join(host.features) or 'no known vector units'}")
    show()
    rows = (
        (
            engine.name,
            engine.version or "",
            engine.hardware,
            ", ".join(engine.precisions),
            "ready" + ", if named" * (":" in engine.name and not engine.is_accelerator),
        )
        for engine in engines
        if engine.available
    )
    header = ("Engine", "Version", "Hardware", "Precisions", "Status")
    show_table(header, rows)
    for engine in engines:
        if engine.available and engine.problem:
            show(f"{engine.problem}.", "yellow")
    if kernels.available:
        show(f"Fused INT8 kernels: {kernels.instruction_set}, from {kernels.library}")
    else:
        show(f"No fused INT8 kernels: {kernels.problem}.", "yellow")
    show()
    missing = ((engine.name, engine.problem or "") for engine in engines if not engine.available)
    show_table(("Not usable", "Why"), missing)
