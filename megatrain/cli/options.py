"""Defines the arguments and options that several commands take."""

from typing import Annotated, Literal

from typer import Argument, Option

from megatrain.export_formats import ExportFormatName


def _import_plugins(names: list[str] | None) -> None:
    if names:
        from megatrain.config.plugins import import_plugins

        import_plugins(names)


Settings = Annotated[list[str] | None, Argument(metavar="[CONFIG] [section.key=value]...")]
Model = Annotated[str, Argument(metavar="MODEL", help="A run folder, checkpoint, Hugging Face folder or hub name.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Plugins = Annotated[
    list[str] | None,
    Option("--plugin", callback=_import_plugins, help="A .py file or module with the model's own layers. Repeatable."),
]
Format = Annotated[
    ExportFormatName, Option(case_sensitive=False, help="mxfp4 is fp8 with FP4 experts; vLLM needs mxfp4-vllm.")
]
SplitOn = Annotated[str | None, Option(help="What separates documents in a text file, such as '\\n\\n'.")]
Backend = Annotated[
    Literal["auto", "torch", "triton"],
    Option(case_sensitive=False, help="The kernels. auto takes Triton's on a GPU, if they pass their self-check."),
]
