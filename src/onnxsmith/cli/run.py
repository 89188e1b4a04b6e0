"""Answer photos, text or .npz files with a bundle."""

import tempfile
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Any

from onnxsmith.cli.terminal import show, show_bytes, show_json, show_note

_SHOWN_VALUES = 6


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="or a plain .onnx file")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, a folder or a text")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=".json, .jsonl or .npz")
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="save photos with their boxes")
    parser.add_argument(
        "--min-score", type=float, default=0.4, metavar="S", help="of a box (default: 0.4)"
    )
    parser.add_argument("--prompt-name", metavar="NAME", help="one of an embedding model's prompts")
    parser.add_argument(
        "--header",
        action=BooleanOptionalAction,
        help="whether a table's first row names its columns",
    )
    parser.add_argument("--strict", action="store_true", help="fail rather than fall back")
    parser.add_argument("--remote", metavar="URL", help="or a folder that `compile -o` has filled")
    parser.add_argument("--threads", type=int, metavar="N", help="default: as it was optimized")


def execute(arguments: Namespace) -> int:
    from onnxsmith.workflows.answer_files import (
        as_json,
        check_answer_file,
        fields_of,
        write_answers,
    )
    from onnxsmith.workflows.drawing import drawn
    from onnxsmith.workflows.run import Running

    if arguments.output:
        check_answer_file(arguments.output, arguments.inputs, arguments.bundle)
    running = Running(
        arguments.bundle,
        arguments.min_score,
        arguments.strict,
        arguments.threads,
        arguments.remote,
        arguments.prompt_name,
        arguments.header,
    )
    answers = running.answers(arguments.inputs)
    if arguments.draw:
        answers = drawn(answers, running.task, arguments.draw)
    if arguments.output:
        write_answers(arguments.output, running, answers)
        show_note(f"Wrote {arguments.output}.")
        if arguments.json:
            show_json({"output": str(arguments.output), "session": running.session.info})
    elif arguments.json:
        # Held back until the last input is answered: an error must not leave half a document.
        with tempfile.TemporaryFile() as document:
            document.writelines(as_json(running, answers))
            document.seek(0)
            show_bytes(document)
    else:
        for answer in answers:
            own_id = "" if answer.id is None else f"{answer.id}: "
            show(own_id + answer.input, "bold")
            for line in _lines(fields_of(running, answer)):
                show(f"  {line}")
    if running.failures:
        show_note(
            f"No answer for {running.failures:,} of the inputs; each has an error in its place."
        )
    return 2 if running.failures else 0


def _lines(fields: dict[str, Any]) -> list[str]:
    if "error" in fields:
        return ["no answer"]
    if (boxes := fields.get("detections")) is not None:
        boxes = [box for entry in boxes for box in (entry if isinstance(entry, list) else [entry])]
        return [
            f"{box['score']:6.1%}  {box['label']}  [{', '.join(f'{x:.4g}' for x in box['box'])}]"
            for box in boxes
        ] or ["nothing found"]
    if classes := fields.get("classes"):
        best = [row[0] for row in classes] if isinstance(classes[0], list) else classes
        return [f"{each['probability']:6.1%}  {each['label']}" for each in best]
    return [_glimpse(name, value) for name, value in fields.get("outputs", fields).items()]


def _glimpse(name: str, output: Any) -> str:
    from onnxsmith.model.signature import format_shape
    from onnxsmith.tasks.outputs import as_array

    array = as_array(output)
    first = array.ravel()[:_SHOWN_VALUES].tolist()
    values = ", ".join(
        f"{value:.4g}" if isinstance(value, float) else str(value) for value in first
    )
    return f"{name} [{format_shape(array.shape)}]: {values}{', ...' * (array.size > len(first))}"
