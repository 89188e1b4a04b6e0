"""Search the model zoo, or download a model from it."""

from argparse import ArgumentParser, Namespace
from typing import Any

from rich.filesize import decimal

from onnxsmith.cli.flags import given_options, optional
from onnxsmith.cli.terminal import live_progress, show, show_json, show_table


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    search, pull = (
        actions.add_parser(name, help=words, description=words, allow_abbrev=False)
        for name, words in (
            ("search", "List the models that match."),
            ("pull", "Download one model, check its hash, and run it on its test data."),
        )
    )
    search.add_argument("words", nargs="*", metavar="WORD", help="a part of the name or the task")
    add = optional(search)
    add("--task", metavar="NAME", help="such as image-classification, detection or embedding")
    add("--max-size", metavar="SIZE", help="such as 50MB")
    add("--opset", metavar="N", help="12, 11-13, or 12+")
    add("--precision", metavar="NAME", help="fp32, fp16 or int8")

    pull.add_argument("name", metavar="NAME", help="as `zoo search` lists it")
    add = optional(pull)
    add("-o", "--output", metavar="FOLDER", help="also copy its files there")
    add("--no-validate", dest="validate", action="store_false", help="fetch and run no test data")

    for action in (search, pull):
        add = optional(action)
        add("--manifest", metavar="URL", help="or file: your own, in place of the ONNX zoo's")
        add("--mirror", metavar="URL", help="or folder: where to fetch everything from")
        add("--json", action="store_true", help="print one JSON document")


def execute(arguments: Namespace) -> int:
    options = given_options(arguments)
    is_search = options.pop("action") == "search"
    with live_progress():
        from onnxsmith.workflows.zoo import pull_model, search_zoo

        result = search_zoo(**options) if is_search else pull_model(**options)
    (show_json if arguments.json else _show_found if is_search else _show_pulled)(result)
    return int(not is_search and result["validation"]["passed"] is False)


def _show_found(result: dict[str, Any]) -> None:
    if not (models := result["models"]):
        show("No model matches.")
        return
    header = ("Name", "Task", "Size", "Opset", "Precision", "Licence", "Published score")
    rows = (
        (
            model["name"],
            model["task"],
            decimal(model["size"]),
            str(model["opset"] or "") if model["format"] == "onnx" else "PyTorch",
            model["precision"],
            model["licence"] or "",
            _published(model),
        )
        for model in models
    )
    show_table(header, rows, right=(2, 3))
    show()
    if len(models) == 1:
        _show_facts(models[0])
    show("Nothing here was measured on this machine. Use a model as zoo:NAME.", "dim")


def _show_pulled(result: dict[str, Any]) -> None:
    validation = result["validation"]
    _show_facts(result)
    line = f"Its hashes match; {validation['finding']}."
    show(line, "red" if validation["passed"] is False else "")
    show(result["path"], "bold")


def _show_facts(model: dict[str, Any]) -> None:
    show(f"{model['name']} is {model['title']}, from {model['listed_in']}.")
    show(f"Licence: {model['licence'] or 'not listed; see its own page'}.")
    show(f"Preprocessing: {model['preprocessing'] or 'not listed'}.")
    if model["answers"]:
        show(f"Answers: {model['answers']}.")


def _published(model: dict[str, Any]) -> str:
    return "{score} {value:g} on {data}".format(**model["published"]) if model["published"] else ""
