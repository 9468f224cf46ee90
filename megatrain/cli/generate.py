"""`megatrain generate`: continues prompts, and streams the text to standard output or prints it as JSON.

This file checks the options and prints. The decoding itself is in `infer/generation.py`.
"""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from megatrain.cli.options import AsJson, Backend, Model, Plugins
from megatrain.cli.output import printable
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.recipes import RecipeName

if TYPE_CHECKING:
    from megatrain.infer.generation import GenerationReport
    from megatrain.infer.text import TextStream

Format = Literal["fp32", "bf16", "fp8"]


def generate(
    model: Model,
    prompt: Annotated[list[str] | None, Option(help="Text to continue. Repeat it for a batch.")] = None,
    prompts: Annotated[Path | None, Option(help='A file with a prompt a line, or records of {"prompt": ...}.')] = None,
    chat: Annotated[bool, Option("--chat", help="Reply to each prompt, by the model's chat template.")] = False,
    system: Annotated[str | None, Option(help="With --chat, a system turn before each prompt.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="For each prompt.  [default: 128]")] = None,
    temperature: Annotated[
        float | None, Option(help="0 is greedy.  [default: 0, or 1 with --top-k, --top-p or --seed]")
    ] = None,
    top_k: Annotated[int | None, Option(help="Sample from the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from the fewest tokens that hold this probability.")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end of a document.")] = False,
    speculative: Annotated[bool, Option(help="Draft with the MTP chain while that pays.")] = True,
    draft_depth: Annotated[int | None, Option(min=1, help="Always draft this many tokens.")] = None,
    precision: Annotated[
        RecipeName | None,
        Option(case_sensitive=False, help="Run this recipe.  [default: the model's, unless emulated]"),
    ] = None,
    cache: Annotated[
        Format | None, Option(case_sensitive=False, help="The cache's format.  [default: bf16, or fp32 under fp32]")
    ] = None,
    cache_gib: Annotated[
        float | None, Option(help="Cache memory on each device.  [default: 60% of a GPU's free memory; 4 on a CPU]")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Most requests in one pass.")] = 32,
    layers: Annotated[str | None, Option(help="Layers of each stage, as in 31,30.  [default: equal weights]")] = None,
    compile: Annotated[
        bool, Option("--compile", help="On a CPU, compile the decode passes. It pays only for long jobs.")
    ] = False,
    cuda_graphs: Annotated[bool, Option(help="On a GPU, replay the decode passes as CUDA graphs.")] = True,
    backend: Backend = "auto",
    plugin: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Continue prompts, with speculative decoding. Under torchrun the layers are pipelined over the ranks."""
    from megatrain.data.inputs.prompts import read_prompts

    if chat and not all(text.strip() for text in prompt or ()):
        raise UserError("a --prompt is empty; give some text to reply to")
    texts = [*(prompt or ()), *(read_prompts(expand_home(prompts), chat) if prompts else ())]
    if not texts:
        raise UserError("there is no prompt; give --prompt TEXT, or --prompts FILE with one on each line")
    if system is not None and not chat:
        raise UserError("--system is a turn of a conversation; add --chat, or leave it out")
    if layers is not None and not re.fullmatch(r" *\d{1,9} *(, *\d{1,9} *)*", layers):
        raise UserError(f"--layers {layers} must be whole numbers and commas, such as 31,30")
    if cache_gib is not None and not cache_gib > 0:
        raise UserError(f"--cache-gib {cache_gib} must be positive")

    from megatrain.infer.generation import Generator, Options
    from megatrain.infer.request import make_requests
    from megatrain.infer.sampling import Sampling
    from megatrain.infer.saved import open_model
    from megatrain.infer.text import TextStream, encode_chats, encode_prompts
    from megatrain.parallel.world import join

    if temperature is None:
        wants_sampling = any(option is not None for option in (top_k, top_p, seed))
        temperature = 1.0 if wants_sampling else 0.0
    sampling = Sampling(temperature, top_k, 1.0 if top_p is None else top_p, seed)
    split = [int(count) for count in layers.split(",")] if layers else None
    options = Options(speculative, draft_depth, precision, cache, cache_gib, batch_size, split, compile, cuda_graphs)
    saved = open_model(model, backend)
    tokenizer = saved.tokenizer()
    if chat:
        ids, stops = encode_chats(texts, system, tokenizer)
    else:
        ids, stops = encode_prompts(texts, tokenizer), {tokenizer.eos_id}
    requests = make_requests(ids, max_new_tokens, saved.model.max_position_embeddings)
    streams = [TextStream(request, tokenizer) for request in requests]
    on_tokens = None if as_json else _StreamPrinter([""] * len(texts) if chat else texts, streams).update

    with join() as world:
        generator = Generator(saved, world, options)
        report = generator.run(requests, sampling, tokenizer.vocab_size, None if ignore_eos else stops, on_tokens)
    if report and as_json:
        print(json.dumps(_as_tree(report, [stream.read() for stream in streams])))
    elif report:
        print(_summary(report), file=sys.stderr)


class _StreamPrinter:
    """Prints each prompt and its continuation as it grows. Requests run together, but are printed one after another."""

    def __init__(self, prompts: list[str], streams: list["TextStream"]) -> None:
        self._prompts = prompts
        self._streams = streams
        self._current = 0
        self._prompt_printed = False

    def update(self, _changed_request: object) -> None:
        """Prints all new text, up to the end of the first request that is still running."""
        while self._current < len(self._streams):
            if not self._prompt_printed:
                heading = f"=== prompt {self._current + 1}\n" if len(self._prompts) > 1 else ""
                _write(heading + self._prompts[self._current])
                self._prompt_printed = True
            stream = self._streams[self._current]
            _write(stream.read())
            if not stream.request.finish_reason:
                return
            _write("\n")
            self._current += 1
            self._prompt_printed = False


def _write(text: str) -> None:
    print(printable(text, controls=not sys.stdout.isatty()), end="", flush=True)


def _as_tree(report: "GenerationReport", texts: list[str]) -> dict[str, Any]:
    """What `--json` prints. With one prompt its results are plain values, and with several they are lists."""
    each: dict[str, list[Any]] = {
        "text": texts,
        "token_ids": [request.new_tokens for request in report.requests],
        "finish_reason": [request.finish_reason for request in report.requests],
    }
    totals = ("tokens_per_s", "seconds", "acceptance", "drafts", "tokens_per_pass", "replays", "most_running", "busy")
    results = {key: values[0] if len(texts) == 1 else values for key, values in each.items()}
    return results | {key: getattr(report, key) for key in totals}


def _summary(report: "GenerationReport") -> str:
    """The closing line: speed, how often MTP's drafts were kept, and how busy the pipeline's stages were."""
    facts = [f"{sum(len(r.new_tokens) for r in report.requests):,} tokens", f"{report.tokens_per_s:,.0f} tokens/s"]
    for depth, (share, drafts) in enumerate(zip(report.acceptance, report.drafts, strict=True), 1):
        if drafts:
            facts.append(f"depth {depth} kept {share:.0%} of {drafts:,} drafts")
    if len(report.busy) > 1:
        facts.append(f"stages busy {' '.join(f'{share:.0%}' for share in report.busy)}")
    return ", ".join(facts)
