import gzip
import io

import numpy as np
import pytest

from megatrain.data import open_corpus
from megatrain.errors import UserError
from tests.data.corpora import config_for, documents, small_tokenizer, write, write_shard


def sequences(seed=0):
    return [small_tokenizer().encode_document(text) for text in documents(200, seed)]


def raw(dtype, seed=0):
    return np.concatenate(sequences(seed)).astype(dtype).tobytes()


def llm_c(magic, version, dtype):
    return np.array([magic, version, len(raw("u1")), *[0] * 253], "<i4").tobytes() + raw(dtype)


def saved(array):
    np.save(out := io.BytesIO(), array)
    return out.getvalue()


LAYOUTS = {
    "nanoGPT": lambda: {"train.bin": raw("<u2"), "val.bin": raw("<u2", 1), "prepare.py": "", "readme.md": ""},
    "llm.c": lambda: {"web_train_000001.bin": llm_c(20240520, 1, "<u2"), "web_val_000000.bin": raw("<u2", 1)},
    "llm.c, wide": lambda: {"web_train_000001.bin": llm_c(20240801, 7, "<u4")},
    "OLMo": lambda: {"part-0.npy": raw("<u4"), "part-0.csv.gz": gzip.compress(b"0,9,id\n")},
    "datatrove": lambda: {"000.ds": raw("<u2"), "000.ds.index": bytes(8), "000.ds.metadata": "gpt2|2\n9\n9 T"},
    "numpy.save": lambda: {"a.npy": saved(np.concatenate(sequences()).astype(">i8"))},
    "tofile": lambda: {"a.bin": raw("<i8")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_flat_files_give_the_samples_of_the_same_documents_with_an_index(tmp_path, layout):
    first, *others = [write(tmp_path / "flat" / name, content) for name, content in LAYOUTS[layout]().items()]
    indexed = open_corpus(config_for(tmp_path, write_shard(tmp_path / "indexed", sequences())), small_tokenizer())
    for name in (first, first.parent / "*", first.parent):
        flat = open_corpus(config_for(tmp_path, name, "data.mask_documents=true"), small_tokenizer())
        assert np.array_equal(flat.train(range(99)), indexed.train(range(99)))
        assert np.array_equal(flat.validation(range(9)), indexed.validation(range(9)))
    assert all(str(other) in "".join(flat.describe(1)) for other in others) and not (tmp_path / "run").exists()


def test_a_file_without_separators_gives_its_end_to_validation_and_says_so(tmp_path):
    path = write(tmp_path / "train.bin", np.arange(5000, dtype="<u2").clip(300, 400).tobytes())
    lines = open_corpus(config_for(tmp_path, path), small_tokenizer()).describe(1)
    assert "its end" in lines[0] and "do not end in the tokenizer's separator" in lines[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.bin", lambda: llm_c(20240520, 1, "<u2")[:-8], "should have"),
        ("odd.bin", lambda: raw("<u2")[:-1], "should have"),
        ("cut.npy", lambda: saved(np.arange(999))[:-8], "cannot read"),
        ("floats.npy", lambda: saved(np.ones((9, 9))), "array of float64"),
        ("pytorch_model.bin", lambda: b"PK\x03\x04" + bytes(99), "zip archive"),
        ("other.ds", lambda: np.arange(5000, dtype="<u2").tobytes(), "the tokenizer has only 500"),
        ("bytes.npy", lambda: saved(np.ones(999, "u1")), "too narrow"),
        ("empty.bin", lambda: b"", "has 0 tokens"),
    ],
)
def test_a_file_that_is_not_these_tokens_is_refused(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        open_corpus(config_for(tmp_path, write(tmp_path / name, content())), small_tokenizer())
