"""Defines the arguments and options that several commands take."""

from typing import Annotated, Literal

from typer import Argument, Option

Settings = Annotated[list[str] | None, Argument(metavar="[CONFIG] [section.key=value]...")]
Model = Annotated[str, Argument(metavar="MODEL", help="A run folder, checkpoint, Hugging Face folder or hub name.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
SplitOn = Annotated[str | None, Option(help="What separates documents in a text file, such as '\\n\\n'.")]
Backend = Annotated[
    Literal["auto", "torch", "triton"],
    Option(case_sensitive=False, help="The kernels. auto takes Triton's on a GPU, if they pass their self-check."),
]
