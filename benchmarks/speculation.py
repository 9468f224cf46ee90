"""What speculative decoding gains on models whose drafts are about 80% accepted: `python benchmarks/speculation.py`.

Training such a model would take days on a CPU, so these are made: the preset `small` with its experts, and with a
dense MLP in every block, with one MTP depth or two. Their weights are random, but for two things. The embedding is
scaled up until the next token mostly follows from the last one, and each MTP module is handed that embedding alone, so
that it mostly agrees with the trunk. The scale sets the acceptance, and was chosen for 80%.

The text means nothing, but every weight is read and every draft is verified as in a trained model. Neighbouring tokens
choose their experts independently here. A router that repeats itself more would make a wider pass cheaper.

Decoding is greedy and eager, one request at a time. A rate is new tokens over wall time, prompts included. The three
ways take turns on each prompt, and each keeps its quickest of --repeats turns.
"""

import argparse
import copy
import zlib
from pathlib import Path

import torch

from megatrain.config import ModelConfig, load_config
from megatrain.infer.generation import Generator, Options
from megatrain.infer.request import make_requests
from megatrain.infer.sampling import Sampling
from megatrain.infer.saved import SavedModel
from megatrain.model.initialisation import initialise
from megatrain.model.pieces import Piece, PieceReader
from megatrain.parallel.world import World
from megatrain.spec.model import EMBEDDING, model_spec

PROMPT, NEW, PROMPTS = 24, 96, 2
DENSE = "model.first_k_dense_replace=99"
MODELS = {
    "`small`, dense": ([DENSE], 12.5),
    "`small`, dense, 2 MTP depths": ([DENSE, "model.num_nextn_predict_layers=2"], 12.5),
    "`small`": ([], 10.0),
}
"""Each one's keys, and the scale of its embedding."""


class MadeWeights(PieceReader):
    """Stands in for a checkpoint, which spares writing gigabytes."""

    def __init__(self, config: ModelConfig, scale: float) -> None:
        self.folder, self.config, self.scale = Path(), config, scale
        self.shapes = {name: spec.shape for name, spec in model_spec(config).parameters.items()}

    def fill(self, piece: Piece) -> None:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{piece.name} {piece.row}".encode()))
        if piece.name.endswith("eh_proj.weight"):  # it reads the normed embedding, and then the trunk's output
            piece.data.copy_(torch.eye(*piece.shape))
        elif piece.name.endswith("enorm.weight"):
            piece.data.fill_(self.scale)
        elif len(piece.shape) == 2:
            std = self.scale if piece.name == EMBEDDING else self.config.initializer_range
            piece.data.copy_(torch.empty(piece.data.shape).normal_(std=std, generator=generator))
        else:
            initialise(piece, self.config, 0)


def generators(keys: list[str], scale: float, device: torch.device) -> list[Generator]:
    """Those that never draft, that draft while it pays, and that always draft. They share one copy of the weights."""
    config = load_config(["small", "model.vocab_size=32768", "precision.recipe=bf16", *keys])
    saved = SavedModel(Path(), config.model, config.precision, MadeWeights(config.model, scale), None)
    default = Generator(saved, World(0, 1, device), Options(cache="bf16"))
    plain, drafting = copy.copy(default), copy.copy(default)
    plain.depths, drafting.options = 0, Options(draft_depth=default.depths)
    return [plain, default, drafting]


def speculation(device: torch.device, repeats: int) -> None:
    print(
        "| Model | Parameters | Acceptance | Tokens a pass | Plain, tokens/s | Default over plain "
        "| Always drafting over plain |\n" + "|---" * 7 + "|"
    )
    for name, (keys, scale) in MODELS.items():
        ways = generators(keys, scale, device)
        config = ways[0].model.config
        prompts = torch.randint(config.vocab, (PROMPTS, PROMPT), generator=torch.Generator().manual_seed(0)).tolist()
        seconds, drafted = [0.0] * len(ways), []
        for prompt in prompts:
            turns = [
                [way.run(make_requests([prompt], NEW, PROMPT + NEW), Sampling(), config.vocab, None) for way in ways]
                for _ in range(repeats)
            ]
            seconds = [total + min(turn[i].seconds for turn in turns) for i, total in enumerate(seconds)]
            drafted.append(turns[0][-1])
        plain, default, drafting = (PROMPTS * NEW / total for total in seconds)
        acceptance = ", ".join(
            f"{sum(r.acceptance[k] * r.drafts[k] for r in drafted) / sum(r.drafts[k] for r in drafted):.0%}"
            for k in range(config.num_nextn_predict_layers)
        )
        print(
            f"| {name} | {sum(weight.numel() for weight in ways[0].model.parameters()) / 1e6:.0f}M | {acceptance} "
            f"| {len(drafted) / sum(1 / r.tokens_per_pass for r in drafted):.2f} | {plain:.1f} "
            f"| {default / plain:.2f}× | {drafting / plain:.2f}× |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=1)
    speculation(torch.device("cuda" if torch.cuda.is_available() else "cpu"), parser.parse_args().repeats)
