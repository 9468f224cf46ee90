"""`megatrain generate`: continue prompts."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from megatrain.cli.options import AsJson, Backend, Model
from megatrain.cli.output import printable
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.recipes import RecipeName

if TYPE_CHECKING:
    from megatrain.infer.generation import GenerationReport

MAX_PROMPTS_BYTES = 256 << 20
Format = Literal["fp32", "bf16", "fp8"]


def generate(
    model: Model,
    prompt: Annotated[list[str] | None, Option(help="Text to continue. Repeat it for a batch.")] = None,
    prompts: Annotated[Path | None, Option(help='A file with a prompt a line, or .jsonl of {"prompt": ...}.')] = None,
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
    backend: Backend = "auto",
    as_json: AsJson = False,
) -> None:
    """Continue prompts, with speculative decoding. Under torchrun the layers are pipelined over the ranks."""
    texts = [*(prompt or ()), *(_read_prompts(expand_home(prompts)) if prompts else ())]
    if not texts:
        raise UserError("there is no prompt; give --prompt TEXT, or --prompts FILE with one on each line")
    if layers is not None and not re.fullmatch(r" *\d{1,9} *(, *\d{1,9} *)*", layers):
        raise UserError(f"--layers {layers} must be whole numbers and commas, such as 31,30")
    if cache_gib is not None and not cache_gib > 0:
        raise UserError(f"--cache-gib {cache_gib} must be positive")

    from megatrain.infer.generation import Generator, Options
    from megatrain.infer.request import Request, make_requests
    from megatrain.infer.sampling import Sampling
    from megatrain.infer.saved import open_model
    from megatrain.infer.text import TextStream, encode_prompts
    from megatrain.parallel.world import join

    if temperature is None:
        temperature = 0.0 if top_k is top_p is seed is None else 1.0
    sampling = Sampling(temperature, top_k, 1.0 if top_p is None else top_p, seed)
    split = [int(count) for count in layers.split(",")] if layers else None
    options = Options(speculative, draft_depth, precision, cache, cache_gib, batch_size, split)
    saved = open_model(model, backend)
    tokenizer = saved.tokenizer()
    requests = make_requests(encode_prompts(texts, tokenizer), max_new_tokens, saved.model.max_position_embeddings)
    streams, shown = [TextStream(request, tokenizer) for request in requests], -1

    def show(_: Request) -> None:
        """Streams the first unfinished request. The others wait their turn."""
        nonlocal shown
        while shown < len(requests):
            if shown >= 0:
                _write(streams[shown].read() + "\n" * bool(requests[shown].finish_reason))
                if not requests[shown].finish_reason:
                    return
            if (shown := shown + 1) < len(requests):
                _write(f"=== prompt {shown + 1}\n" * (len(requests) > 1) + texts[shown])

    with join() as world:
        eos_id = None if ignore_eos else tokenizer.eos_id
        generator = Generator(saved, world, options)
        report = generator.run(requests, sampling, tokenizer.vocab_size, eos_id, None if as_json else show)
    if report and as_json:
        print(json.dumps(_as_tree(report, [stream.read() for stream in streams])))
    elif report:
        print(_summary(report), file=sys.stderr)


def _read_prompts(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_PROMPTS_BYTES + 1)
        if len(content) > MAX_PROMPTS_BYTES:
            raise ValueError("it is larger than 256 MiB")
        if "\0" in (text := content.decode("utf-8-sig")):
            raise ValueError("it is not UTF-8 text")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read prompts from {path}: {error}. Give a UTF-8 file") from None
    lines = {number: line for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()}
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return list(lines.values())
    for number, line in lines.items():
        try:
            lines[number] = json.loads(line)["prompt"] + ""
        except (ValueError, TypeError, KeyError):
            raise UserError(f'line {number} of {path} is not of the form {{"prompt": "some text"}}') from None
    return list(lines.values())


def _write(text: str) -> None:
    print(printable(text, controls=not sys.stdout.isatty()), end="", flush=True)


def _as_tree(report: "GenerationReport", texts: list[str]) -> dict[str, Any]:
    each: dict[str, list[Any]] = {
        "text": texts,
        "token_ids": [request.new_tokens for request in report.requests],
        "finish_reason": [request.finish_reason for request in report.requests],
    }
    totals = ("tokens_per_s", "seconds", "acceptance", "drafts", "tokens_per_pass", "most_running", "busy")
    results = {key: values[0] if len(texts) == 1 else values for key, values in each.items()}
    return results | {key: getattr(report, key) for key in totals}


def _summary(report: "GenerationReport") -> str:
    facts = [f"{sum(len(r.new_tokens) for r in report.requests):,} tokens", f"{report.tokens_per_s:,.0f} tokens/s"]
    for depth, (share, drafts) in enumerate(zip(report.acceptance, report.drafts, strict=True), 1):
        facts += [f"depth {depth} kept {share:.0%} of {drafts:,} drafts"] if drafts else []
    if len(report.busy) > 1:
        facts.append(f"stages busy {' '.join(f'{share:.0%}' for share in report.busy)}")
    return ", ".join(facts)
