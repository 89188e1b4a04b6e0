"""Answer images, text or .npz files with a bundle."""

import tempfile
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from onnxsmith.cli.terminal import show, show_bytes, show_json, show_note


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="or a plain .onnx file")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, a folder or a text")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help=".json, .jsonl or .npz")
    parser.add_argument("--draw", type=Path, metavar="FOLDER", help="save images with their boxes")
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
    from onnxsmith.bundle.loading import load
    from onnxsmith.workflows import answer_files
    from onnxsmith.workflows.drawing import drawn
    from onnxsmith.workflows.run import Running

    if arguments.output:
        answer_files.check_answer_file(arguments.output, arguments.inputs, arguments.bundle)
    loading = {name: getattr(arguments, name) for name in ("strict", "threads", "remote")}
    session = load(arguments.bundle, **loading)
    running = Running(session, arguments.min_score, arguments.prompt_name, arguments.header)
    answers = running.answers(arguments.inputs)
    if arguments.draw:
        answers = drawn(answers, running.task, arguments.draw)
    if arguments.output:
        answer_files.write_answers(arguments.output, running, answers)
        show_note(f"Wrote {arguments.output}.")
        if arguments.json:
            show_json({"output": str(arguments.output), "session": session.info})
    elif arguments.json:
        # Held back until the last input is answered: an error must not leave half a document.
        with tempfile.TemporaryFile() as document:
            document.writelines(answer_files.as_json(running, answers))
            document.seek(0)
            show_bytes(document)
    else:
        for answer in answers:
            own_id = "" if answer.id is None else f"{answer.id}: "
            show(own_id + answer.input, "bold")
            fields = answer_files.fields_of(running, answer)
            for line in ["no answer"] if answer.error else running.task.lines(fields):
                show(f"  {line}")
    if running.failures:
        show_note(
            f"No answer for {running.failures:,} of the inputs; each has an error in its place."
        )
    return 2 if running.failures else 0
