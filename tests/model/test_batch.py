import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.model.batch import IGNORE, Batch


def test_targets_stay_inside_their_document_and_a_separator_belongs_to_the_one_that_it_ends():
    batch, x = Batch.from_samples(torch.tensor([[1, 2, 3, 0, 5, 6, 0, 8]]), depths=1, eos_id=0), IGNORE
    assert batch.targets[:, 0].tolist() == [[2, 3, 0, x, 6, 0, x], [3, 0, x, x, 0, x, x]]
    assert batch.documents.tolist() == [[0, 0, 0, 0, 1, 1, 1]]


@given(st.integers(2, 7), st.integers(0, 8), st.sampled_from([None, 0]), st.integers(1, 3), st.randoms())
def test_micro_batches_match_a_plain_loop(size, depths, eos_id, micro_batch_size, random):
    samples = [[random.randrange(4) for _ in range(size)] for _ in range(3)]
    lengths = [random.randint(0, size) for _ in samples]
    parts = Batch.from_samples(torch.tensor(samples), depths, eos_id, torch.tensor(lengths)).split(micro_batch_size)
    for number, (sample, length) in enumerate(zip(samples, lengths, strict=True)):
        part, row = parts[number // micro_batch_size], number % micro_batch_size
        assert part.ids[row].tolist() == sample[:-1] and part.positions[row].tolist() == list(range(size - 1))
        for depth in range(depths + 1):
            for i in range(size - 1):
                counts = i + depth + 1 < length and eos_id not in sample[i : i + depth + 1]
                assert part.targets[depth, row, i] == (sample[i + depth + 1] if counts else IGNORE)
                assert part.padding[depth, row, i] == (i + depth >= min(length, size - 1))
                assert not depth or part.future_ids[depth - 1, row, i] == sample[(i + depth) % (size - 1)]
