"""Show what this machine can run, and how to get the rest."""

from argparse import ArgumentParser, Namespace

from onnxsmith.cli.terminal import plain, show, show_json, show_table


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def execute(arguments: Namespace) -> None:
    from onnxsmith.host import this_host
    from onnxsmith.workflows.engines import list_engines

    host, engines = this_host(), list_engines()
    if arguments.json:
        show_json({"host": host, "engines": engines})
        return
    show(f"{host.cpu}, {host.cores} cores: {' '.join(host.features) or 'no known vector units'}")
    show()
    rows = (
        (
            engine.name,
            engine.version or "",
            ", ".join(engine.devices),
            ", ".join(engine.precisions),
            engine.problem or "ready",
        )
        for engine in engines
    )
    header = ("Engine", "Version", "Devices", "Precisions", "Status")
    show_table(header, ([plain(cell) for cell in row] for row in rows))
