"""What `eval --data` reads of a folder."""

from benchmarks.chaos import DATA
from megatrain.data import load_tokenizer
from megatrain.infer.sequences import check_inputs, given_sequences


def test_a_folders_test_split_is_scored_and_only_its_copies_are_named_as_left_out(tmp_path):
    for name, text in {"train.jsonl": "apples", "test.jsonl": "pears", "zz.jsonl": "apples"}.items():
        (tmp_path / name).write_text(f'{{"text": "{text * 300}"}}\n')
    tokenizer, inputs = load_tokenizer(DATA), [str(tmp_path)]
    (tokens,) = given_sequences(inputs, tokenizer, 10**6, "text", None)
    text, notes = tokenizer.decode(tokens.tolist()), "\n".join(check_inputs(inputs, "text", None, None))
    assert text.count("apples") == text.count("pears") == 300
    assert "zz.jsonl" in notes and "left out as a test" not in notes
