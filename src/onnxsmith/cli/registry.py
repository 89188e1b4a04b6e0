"""Keep bundles as versions: publish, promote, roll back, retire."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from onnxsmith.cli.flags import given_options
from onnxsmith.cli.terminal import live_progress, plain, show, show_json, show_note, show_table
from onnxsmith.quantities import format_share

Document = dict[str, Any]


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, purpose: str, *, changes: bool = True) -> ArgumentParser:
        sub = actions.add_parser(
            name, help=purpose, description=purpose, allow_abbrev=False, argument_default=SUPPRESS
        )
        sub.add_argument("--json", action="store_true", help="print one JSON document")
        if changes:
            sub.add_argument("name", metavar="NAME")
            sub.add_argument("--reason", metavar="TEXT", help="for the history")
        return sub

    add = action("publish", "Add a bundle as a candidate, if it passes the gates.").add_argument
    add("bundle", type=Path, metavar="BUNDLE")
    add("--max-drop", metavar="DROP", help="such as 1%% or 0.5pt")
    add("--max-latency", metavar="TIME", help="of the median call here, such as 20ms")
    add("--max-memory", metavar="SIZE", help="of a process that runs it, such as 500MB")
    add("--new-ports", action="store_true", help="it need not suit the live version's clients")
    _add_promotion(action("promote", "Make a version live, or try it beside the live one."))
    purpose = "End a canary or a shadow, or else return to the former live version."
    action("rollback", purpose).add_argument(
        "--from", dest="leaving", type=_version, metavar="VERSION", help="only if this one serves"
    )
    add = action("retire", "Take a version out of use.").add_argument
    add("version", type=_version, metavar="VERSION")
    add("--successor", type=_version, metavar="VERSION", help="default: whichever is live")
    action("list", "Show the versions.", changes=False).add_argument(
        "name", nargs="?", metavar="NAME"
    )
    action("history", "Show what changed, when and why.", changes=False).add_argument(
        "name", metavar="NAME"
    )
    action("prune", "Delete the bundles that only retired versions refer to.", changes=False)


def _add_promotion(parser: ArgumentParser) -> None:
    parser.add_argument("version", type=_version, metavar="VERSION")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--canary", metavar="SHARE", help="it answers this share of the requests, such as 10%%")
    add("--shadow", action="store_true", help="it gets copies, and its answers are only compared")
    add("--new-ports", action="store_true", help="it need not suit the live version's clients")
    add = parser.add_argument_group("a canary's policy").add_argument
    add("--steps", metavar="SHARES", help="before it goes live (default: 25%%,50%%)")
    add("--manual", action="store_true", help="never advance, only roll back: an A/B test")
    add("--min-requests", type=int, metavar="N", help="on each side, at each step (default: 200)")
    add("--min-time", metavar="TIME", help="at each step (default: 1m)")
    add = partial(add, metavar="SHARE")
    add("--max-extra-errors", help="of its requests, beyond the live version's (default: 1%%)")
    add("--max-slowdown", help="of the median and the 95th percentile (default: 50%%)")
    add("--max-outcome-drop", help="of the outcomes that clients report (default: 1%%)")
    add("--min-agreement", help="with the live version's answers (default: 70%%)")


def execute(arguments: Namespace) -> int:
    from onnxsmith.workflows import registry

    actions: dict[str, tuple[Callable[..., Document], Callable[[Document], None]]] = {
        "publish": (registry.publish, _show_published),
        "promote": (registry.promote, _show_change),
        "rollback": (registry.rollback, _show_change),
        "retire": (registry.retire, _show_change),
        "list": (registry.list_models, _show_models),
        "history": (registry.history, _show_history),
        "prune": (registry.prune, lambda result: show(f"Freed {decimal(result['freed'])}.")),
    }
    options = given_options(arguments)
    work, describe = actions[options.pop("action")]
    with live_progress():
        result = work(**options)
    (show_json if arguments.json else describe)(result)
    if failed := [gate for gate in result.get("gates", ()) if not gate["passed"]]:
        findings = "; ".join(f"{gate['name']} ({gate['finding']})" for gate in failed)
        show_note(f"error: Not published. It failed on {findings}.", "red")
    return 1 if failed else 0


def _version(written: str) -> int:
    digits = written.strip().lower().removeprefix("v")
    if not digits.isdecimal() or len(digits) > 9:
        raise ArgumentTypeError(f"{written!r} is not a version's number, such as 2")
    return int(digits)


def _show_published(result: Document) -> None:
    for gate in result["gates"]:
        verdict, style = ("passed", "") if gate["passed"] else ("FAILED", "red")
        show(f"{verdict}  {gate['name']}: {gate['finding']}", style)
    name, number = result["model"], result["version"]
    if result["new"]:
        show(f"Published version {number} of {name}, a candidate until you `promote` it.")
    elif number:
        show(f"This bundle is version {number} of {name} already.")


def _show_change(result: Document) -> None:
    live = f"version {result['live']}" if result["live"] else "no version"
    change = result["change"]["change"] if result["change"] else f"Nothing to do; {live} is live"
    show(f"{result['model']}: {change}.")


def _show_models(result: Document) -> None:
    rows = [
        (
            model["model"],
            str(version["version"]),
            _state(model, version),
            _time(version["published"]),
            version["description"],
            version["digest"][:12],
        )
        for model in result["models"]
        for version in model["versions"]
    ]
    if not rows:
        show(f"{result['folder']}: is empty. Add a bundle with `onnxsmith registry publish`.")
        return
    header = ("Model", "Version", "State", "Published (UTC)", "Bundle", "Digest")
    show_table(header, ([plain(cell) for cell in row] for row in rows), right=[1])


def _state(model: Document, version: Document) -> str:
    state, rollout = str(version["state"]), model["rollout"]
    if rollout and rollout["version"] == version["version"]:
        share = f", {format_share(rollout['share'])}" if rollout["mode"] == "canary" else ""
        return f"{state} ({rollout['mode']}{share})"
    if version["version"] == model["rollback_to"]:
        return f"{state} (live before)"
    return f"{state} (see {version['successor']})" if version["successor"] else state


def _show_history(result: Document) -> None:
    rows = (
        (_time(event["at"]), event["action"], event["change"], event["by"], event["reason"])
        for event in result["history"]
    )
    header = ("When (UTC)", "Action", "Change", "By", "Reason")
    show_table(header, ([plain(cell) for cell in row] for row in rows))


def _time(stamp: str) -> str:
    return stamp[:19].replace("T", " ")
