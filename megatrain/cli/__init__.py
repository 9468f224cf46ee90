"""The command line. Each command is the function of that name in the module of that name.

Only the module of the command that is run gets imported, and it imports torch inside its function, if at all. That
keeps `--help` and refusals quick.
"""

import sys
from importlib import import_module
from typing import Annotated

import typer

import megatrain
from megatrain.cli.shutdown import prepare_exit
from megatrain.errors import TemporaryError, UserError

COMMANDS = ("train", "prepare", "batch", "eval", "generate", "average", "export", "plan", "place", "report", "doctor")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"megatrain {megatrain.__version__}")
        raise typer.Exit


def _top_level(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Pretrain DeepSeek-style models (MLA, MoE, MTP) in fine-grained FP8."""


def build_app(commands: tuple[str, ...]) -> typer.Typer:
    """Returns the Typer application with just these commands."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_top_level)
    for name in commands:
        app.command(name)(getattr(import_module(f"megatrain.cli.{name}"), name))
    return app


def main(argv: list[str] | None = None) -> None:
    """Runs a command and raises SystemExit. Without `argv`, it runs the process's command line and ends the process."""
    try:
        _run(sys.argv[1:] if argv is None else argv)
    except SystemExit as end:
        if argv is None and isinstance(end.code, int):
            prepare_exit(end.code)
        raise


def _run(args: list[str]) -> None:
    """Runs a command, and turns the errors that a user can mend into a message and an exit code."""
    # The deepspeed launcher adds this flag; it also sets LOCAL_RANK, which is what we read.
    if args and args[0].startswith("--local_rank="):
        args = args[1:]
    app = build_app((args[0],) if args and args[0] in COMMANDS else COMMANDS)
    try:
        app(args, prog_name="megatrain")
    except (UserError, TemporaryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, TemporaryError) else 2)
