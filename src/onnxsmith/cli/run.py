"""Answer texts, images, videos, recordings, tables or arrays with a model."""

import sys
import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from onnxsmith.cli import flags
from onnxsmith.cli.terminal import show, show_bytes, show_json, show_note
from onnxsmith.quantities import format_figure

if TYPE_CHECKING:
    from onnxsmith.workflows.run import Answer, Running

_FOR_LOAD = ("strict", "threads", "remote", "preprocess", "postprocess")
_FIRST_NOTE, _LONGEST_SILENCE = 3.0, 30  # seconds
_WORTH_TIMING = 10  # answers


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="or a plain .onnx file")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, a folder or a text")
    parser.add_argument("--text", action="store_true", help="take every INPUT for a text")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help=".json, .jsonl, .npz or .srt"
    )
    parser.add_argument(
        "--draw", type=Path, metavar="FOLDER", help="save each image or video with its answer"
    )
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
    add = flags.add_decoding_flags(parser)
    add("--timestamps", action="store_true", help="give a transcript's segments, with their times")
    add("--temperature", type=float, metavar="T", help="above 0, tokens are drawn by chance")
    flags.add_column_flags(parser)
    flags.add_function_flags(parser)


def execute(arguments: Namespace) -> int:
    from onnxsmith.bundle.loading import load
    from onnxsmith.data.decoding import DecodingOptions
    from onnxsmith.data.delimited import RowRules, column_names
    from onnxsmith.workflows import answer_files
    from onnxsmith.workflows.drawing import drawn
    from onnxsmith.workflows.run import GivenText, Running, RunOptions

    given, output = vars(arguments), arguments.output
    if output:
        answer_files.check_answer_file(output, arguments.inputs, arguments.bundle)
    rules = RowRules(every_row=True, header=arguments.header, columns=column_names(given))
    wants_arrays = bool(output) and output.suffix.lower() == ".npz"
    wants_times = {"timestamps": True} if output and output.suffix.lower() == ".srt" else {}
    decoding = DecodingOptions.among(given | wants_times)
    options = RunOptions(arguments.min_score, arguments.prompt_name, rules, wants_arrays, decoding)
    session = load(arguments.bundle, **{name: given[name] for name in _FOR_LOAD if name in given})
    inputs = [GivenText(each) if arguments.text else each for each in arguments.inputs]
    running = Running(session, inputs, options)
    answers = _with_progress(running)
    if arguments.draw:
        answers = drawn(answers, running.task, arguments.draw)
    if output:
        answer_files.write_answers(output, running, answers)
        show_note(f"Wrote {output}.")
        if arguments.json:
            timing = running.timing.document()
            show_json({"output": str(output), "session": session.info, "timing": timing})
    elif arguments.json:
        for piece in answer_files.as_json(running, answers):
            arguments.json = False  # from here on, that document itself tells of an error
            show_bytes([piece])
            sys.stdout.flush()
    else:
        for answer in answers:
            own_id = "" if answer.id is None else f"{answer.id}: "
            show(own_id + answer.input, "bold")
            fields = answer_files.fields_of(answer)
            for line in ["no answer"] if answer.error else answer.task.lines(fields):
                show(f"  {line}")
    if running.failures:
        show_note(
            f"No answer for {running.failures:,} of the inputs; each has an error in its place."
        )
    return 2 if running.failures else 0


def _with_progress(running: "Running") -> Iterator["Answer"]:
    """Lines on stderr, ever more rarely, and at the end where the time went."""
    timing, started, due = running.timing, time.monotonic(), _FIRST_NOTE
    for answer in running.answers():
        yield answer
        if (seconds := time.monotonic() - started) > due:
            rate = format_figure(timing.answers / seconds)
            show_note(f"Answered {timing.answers:,} in {seconds:.0f} s, {rate} a second.", "dim")
            due = seconds + min(seconds, _LONGEST_SILENCE)
    if timing.answers >= _WORTH_TIMING:
        whole, model = map(format_figure, timing.document().values())
        show_note(
            f"Answered {timing.answers:,}, in {whole} ms each from raw input to answer; the model "
            f"took {model} ms of that.",
            "dim",
        )
