"""The command line. Each command is the function of that name in the module of that name."""

import atexit
import gc
import sys
from importlib import import_module

import typer

from megatrain.errors import UserError
from megatrain.parallel.launchers import read_launch

COMMANDS = ("train", "prepare", "batch", "eval", "generate", "export", "plan", "place", "report", "doctor")


def build_app(commands: tuple[str, ...]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="Pretrain DeepSeek-style models (MLA, MoE, MTP) in fine-grained FP8.")(lambda: None)
    for name in commands:
        app.command(name)(getattr(import_module(f"megatrain.cli.{name}"), name))
    return app


def main(argv: list[str] | None = None) -> None:
    args = sys.argv[1:] if argv is None else argv
    # The deepspeed launcher adds this flag; it also sets LOCAL_RANK, which is what we read.
    if args and args[0].startswith("--local_rank="):
        args = args[1:]
    app = build_app((args[0],) if args and args[0] in COMMANDS else COMMANDS)
    if read_launch().size == 1:  # process groups must be collected, so that their threads end before the interpreter
        atexit.register(gc.freeze)  # or leaving takes a quarter of a second, to collect all that torch imported
    try:
        app(args, prog_name="megatrain")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
