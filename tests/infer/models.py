"""Checkpoints of small random models, written without training."""

import json
from functools import cache

import tokenizers
import torch

from megatrain.checkpoint.folder import rank_file
from megatrain.checkpoint.tensors import outline, tabulate, write_pieces
from megatrain.checkpoint.writer import write_index
from megatrain.cli import main
from megatrain.config.loading import to_yaml
from megatrain.data import Tokenizer
from megatrain.model import Model
from megatrain.model.initialisation import initialise
from megatrain.model.pieces import whole_pieces
from megatrain.precision import Precision
from tests.small import small_config

LETTERS = "abcdefghijklmnopqrstuvwxyz .,\né"


@cache
def letters(size=60):
    """A tokenizer with one token a letter."""
    names = ["<unk>", "</s>", *LETTERS, *map(chr, range(0x3B1, 0x3F0))][:size]
    model = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: i for i, name in enumerate(names)}, [], unk_token="<unk>")
    )
    model.decoder = tokenizers.decoders.Fuse()
    model.add_special_tokens(names[:2])
    return Tokenizer(model.to_str().encode())


def write_checkpoint(folder, config, model, tokenizer):
    folder.mkdir(parents=True)
    pieces = list(whole_pieces(model))
    header = write_pieces(folder / rank_file(0), pieces)
    (folder / "config.yaml").write_text(to_yaml(config))
    tokenizer.save(folder)
    write_index(folder, 1, {}, tabulate([[outline(piece) for piece in pieces]]) | {"headers": [header]})


def save_model(folder, *overrides, edit=None, tokenizer=None):
    """Returns the model. Norms and router biases are random too, so that a misplaced one shows."""
    config = small_config(*overrides)
    model = Model(config.model, Precision(config.precision, torch.device("cpu"))).requires_grad_(False)
    generator = torch.Generator().manual_seed(config.run.seed)
    for piece in whole_pieces(model):
        initialise(piece, config.model, config.run.seed)
        if piece.name.endswith("merged_ids"):
            piece.data.floor_divide_(2)
        elif piece.name.endswith("engram.conv_weight"):
            piece.data.normal_(std=0.5, generator=generator)
        elif len(piece.shape) == 1 and not (config.model.scoring_func == "softmax" and piece.name.endswith("bias")):
            piece.data.add_(torch.randn(piece.data.shape, generator=generator), alpha=0.1)
    if edit:
        edit(model)
    write_checkpoint(folder, config, model, tokenizer or letters(min(60, config.model.vocab)))
    return model.eval()


def command(capsys, *arguments):
    """(exit code, standard output, standard error) of the command line, in this process."""
    capsys.readouterr()
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code, *capsys.readouterr()
    raise AssertionError("the command line always exits")


def result(capsys, *arguments):
    code, out, err = command(capsys, *arguments, "--json")
    assert code == 0, err
    return json.loads(out)


def refusal(capsys, *arguments):
    code, out, err = command(capsys, *arguments)
    assert (code, out) == (2, "")
    return err
