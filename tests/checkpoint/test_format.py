import json
from itertools import pairwise, product
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from megatrain.checkpoint import tensors
from megatrain.checkpoint.folder import DamagedCheckpoint, find_checkpoint, open_checkpoint
from megatrain.errors import UserError
from megatrain.model.pieces import Piece
from tests.checkpoint.saving import numbers, part, read_all, save


def edges(size):
    return st.sets(st.integers(0, size), max_size=2).map(lambda inner: sorted(inner | {0, size}))


def spans(size):
    return st.sets(st.integers(0, size), min_size=2, max_size=2).map(lambda ends: slice(*sorted(ends)))


@given(edges(13), edges(7), spans(13), spans(7), st.integers(1, 200), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_rectangle_comes_back_from_any_cut(tmp_path_factory, down, across, rows, columns, block, dtype):
    whole = numbers(13, 7).to(dtype)
    ranks = [[part("w", whole, slice(*r), slice(*c))] for r, c in product(pairwise(down), pairwise(across))]
    with patch.object(tensors, "BLOCK_BYTES", block):
        folder = save(tmp_path_factory.mktemp("cut"), [*ranks, []])
    piece = part("w", torch.full((13, 7), torch.nan), rows, columns)
    tensors.TensorReader(open_checkpoint(folder)).fill(piece)
    assert torch.equal(piece.data, whole[rows, columns].float())


def test_the_safetensors_library_reads_a_rank_file(tmp_path):
    narrow, wide = numbers(3, 1).bfloat16(), numbers(4, 5)
    loaded = load_file(save(tmp_path, [[part("m", narrow), part("w", wide, slice(1, 4))]]) / "rank-00000.safetensors")
    torch.testing.assert_close(loaded, {"m@0,0": narrow, "w@1,0": wide[1:]}, rtol=0, atol=0)


def test_a_change_to_any_byte_of_any_file_is_noticed(tmp_path):
    whole = numbers(4, 2)
    save(tmp_path, [[part("w", whole, slice(0, 3))], [part("w", whole, slice(3, 4))]])
    for file in list(tmp_path.iterdir()):
        good = file.read_bytes()
        flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
        for bad in (*flipped, good[:-1], b"", bytes(len(good)), None):
            file.unlink() if bad is None else file.write_bytes(bad)
            with pytest.raises(DamagedCheckpoint, match="is damaged"):
                read_all(find_checkpoint(tmp_path))
        file.write_bytes(good)
    assert torch.equal(read_all(tmp_path)["w"], whole)


def test_a_reader_needs_only_the_blocks_that_it_asks_for(tmp_path):
    whole = numbers(1024, 1024)  # four blocks of 256 rows
    save(tmp_path, [[part("w", whole, slice(0, 768))], [part("w", whole, slice(768, 1024))]])
    (tmp_path / "rank-00001.safetensors").unlink()
    file = tmp_path / "rank-00000.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    reader = tensors.TensorReader(open_checkpoint(tmp_path))
    assert torch.equal(reader.read("w", range(200, 512)), whole[200:512])
    with pytest.raises(DamagedCheckpoint, match="cut short"):
        reader.read("w", range(200, 513))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [("v", (4, 2), "no tensor v"), ("w", (4, 3), r"is \(4, 2\)"), ("w", (4, 2), "6 of the 8")],
)
def test_missing_values_are_an_error(tmp_path, name, shape, message):
    reader = tensors.TensorReader(open_checkpoint(save(tmp_path, [[part("w", numbers(4, 2), slice(0, 3))]])))
    with pytest.raises(UserError, match=message):
        reader.fill(Piece(name, shape, 0, 0, torch.empty(shape)))


def test_the_index_of_2048_ranks_is_under_a_megabyte_and_a_half():
    """Sixteen stages of four layers, each with fifteen weights of different shapes and their two moments."""
    ranks = [
        [
            (f"{kind}layers.{rank // 128 * 4 + layer}.{w}", (128 * rows, 7168), (rank % 128 * rows, 0, rows, 7168))
            for kind, layer, (w, rows) in product(("", "m.", "v."), range(4), enumerate(range(64, 1024, 64)))
        ]
        for rank in range(2048)
    ]
    assert len(json.dumps(tensors.tabulate(ranks))) < 1.5e6


def test_a_later_format_is_not_taken_for_damage(tmp_path):
    (save(tmp_path, [[]]) / "index.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="version 2; upgrade") as error:
        open_checkpoint(tmp_path)
    assert not isinstance(error.value, DamagedCheckpoint)


def test_keys_that_a_release_has_dropped_matter_only_in_the_model(tmp_path):
    config = "train: {steps: 7, gone: 1}\nvanished: {key: 1}\n"
    assert open_checkpoint(save(tmp_path / "a", [[]], config)).config.train.steps == 7
    with pytest.raises(UserError, match=r"model\.gone"):
        open_checkpoint(save(tmp_path / "b", [[]], "model: {gone: 1}"))


def test_opening_runs_no_code(tmp_path):
    folder = save(tmp_path / "saved", [[]], f"run: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")
    with pytest.raises(UserError, match="cannot read"):
        open_checkpoint(folder)
    assert not (tmp_path / "ran").exists()
