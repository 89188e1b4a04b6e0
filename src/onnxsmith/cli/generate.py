"""Stream a language model's reply to a prompt."""

import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from onnxsmith.cli.flags import given_options, optional
from onnxsmith.cli.terminal import show_json, show_note, show_piece
from onnxsmith.errors import InputError

_MOST_BYTES = 20_000_000  # beyond any context


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE")
    parser.add_argument("prompt", metavar="PROMPT", help="a text, or - for standard input")
    add = optional(parser)
    add("--system", metavar="TEXT", help="a system message to go before it")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-tokens", type=int, metavar="N", help="default: 1024")
    add("--stop", action="append", metavar="TEXT", help="end before this text; repeatable")
    add("--threads", type=int, metavar="N", help="default: as it was optimized")
    add("--strict", action="store_true", help="fail rather than fall back")
    sampling = parser.add_argument_group("sampling (default: the model's own settings)")
    add = optional(sampling)
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token")
    add("--top-p", type=float, metavar="P", help="choose among the tokens that make up this share")
    add("--top-k", type=int, metavar="K", help="choose among so many tokens; 0 for all")
    add("--repetition-penalty", type=float, metavar="R", help="1 is none")
    add("--seed", type=int, metavar="N", help="for the same reply again")


def execute(arguments: Namespace) -> None:
    from onnxsmith.bundle.loading import load

    options = given_options(arguments)
    prompt = _read_input() if options.pop("prompt") == "-" else arguments.prompt
    if "system" in options:
        turns = (("system", options.pop("system")), ("user", prompt))
        prompt = [{"role": role, "content": content} for role, content in turns]
    loading = {name: options.pop(name) for name in ("threads", "strict") if name in options}
    session = load(options.pop("bundle"), **loading)
    started, first = time.perf_counter(), None
    for piece in (reply := session.generate(prompt, **options)):
        first = first or (time.perf_counter(), len(reply.tokens))
        if not arguments.json:
            show_piece(piece)
    later = len(reply.tokens) - first[1] if first else 0
    rate = later / (time.perf_counter() - first[0]) if first and later else None
    if arguments.json:
        show_json(
            {
                "text": reply.text,
                "finish_reason": reply.finish_reason,
                "prompt_tokens": reply.prompt_tokens,
                "tokens": reply.tokens,
                "first_token_milliseconds": first and 1000 * (first[0] - started),
                "tokens_per_second": rate,
                "session": session.info,
            }
        )
        return
    show_piece("\n")
    if reply.finish_reason == "length":
        show_note(f"Cut off after {len(reply.tokens):,} tokens, by --max-tokens or the context.")


def _read_input() -> str:
    if len(content := sys.stdin.buffer.read(_MOST_BYTES + 1)) > _MOST_BYTES:
        raise InputError(f"The prompt has over {_MOST_BYTES:,} bytes. Shorten it.")
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise InputError("The prompt is not UTF-8.") from error
