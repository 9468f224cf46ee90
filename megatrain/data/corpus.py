"""What a run reads: the samples of its sources, mixed in a fixed order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megatrain.config import Config
from megatrain.data.order import RAREST, Mixture, permute, whole_weights
from megatrain.data.source import Stream, Tokenized, split
from megatrain.data.tokenizer import Tokenizer
from megatrain.errors import UserError
from megatrain.files import digest


class Corpus:
    """Samples of seq_len + 1 tokens. Neighbours in a source share one token, so each is a target once an epoch."""

    def __init__(self, config: Config, tokenizer: Tokenizer, sources: Sequence[Tokenized], notes: list[str]) -> None:
        self.tokenizer, self._sources, self._notes = tokenizer, sources, notes
        self._seq_len, self._seed = config.data.seq_len, config.run.seed
        self._splits = [split(source, self._seq_len, config.data.validation_tokens) for source in sources]
        self._train = [part.train for part in self._splits]
        self._validation = [part.validation for part in self._splits]
        sizes = [self._samples(stream) for stream in self._train]
        if config.data.sources and sum(sizes) < (first_batch := len(config.train.samples(1))):
            raise UserError(
                f"data.path has {sum(s.tokens for s in self._train):,} tokens for training, and one step needs "
                f"{first_batch * self._seq_len + 1:,}: {first_batch} sequences of data.seq_len={self._seq_len}. "
                f"Give it more text, or try train.global_batch_size={sum(sizes)}"
            )
        weights = config.data.weights or {1: [max(size, sum(sizes) // RAREST * 2) for size in sizes]}
        self._mixture = Mixture({config.train.samples_before(s): whole_weights(w) for s, w in weights.items()})
        # Validation keeps the first weights, so that its loss can be compared across the run.
        first = self._mixture.weights[0]
        self._validation_mixture = Mixture({0: first})
        self.validation_samples = min(
            self._samples(stream) * sum(first) // weight
            for stream, weight in zip(self._validation, first, strict=True)
            if weight
        )

    def _samples(self, stream: Stream) -> int:
        return (stream.tokens - 1) // self._seq_len

    def _locate(self, index: int, mixture: Mixture, streams: list[Stream], seed: int) -> tuple[int, int, int]:
        source, number = mixture.locate(int(index))
        size = self._samples(streams[source])
        epoch, place = divmod(number, size)
        return source, epoch, permute(place, size, (seed, epoch, size))

    def _read(self, indices: Sequence[int], mixture: Mixture, streams: list[Stream], seed: int) -> np.ndarray:
        batch = np.empty((len(indices), self._seq_len + 1), np.int64)
        places = [self._locate(index, mixture, streams, seed) for index in indices]
        for row, (source, _, sample) in zip(batch, places, strict=True):
            streams[source].read(sample * self._seq_len, row)
        # As unsigned numbers, negative ids are too large as well.
        if batch.view(np.uint64).max(initial=0) >= self.tokenizer.vocab_size:
            for row, (source, _, _) in zip(batch, places, strict=True):
                check_ids(row, self._sources[source], self.tokenizer)
        return batch

    def train(self, indices: Sequence[int]) -> np.ndarray:
        """int64 [n, seq_len + 1]. A sample depends only on the seed, the data's config and its index."""
        return self._read(indices, self._mixture, self._train, self._seed)

    def validation(self, indices: Sequence[int]) -> np.ndarray:
        """Shuffled once and for all, so any prefix is a fair sample."""
        if not all(0 <= index < self.validation_samples for index in indices):
            raise IndexError(f"there are {self.validation_samples} validation samples")
        return self._read(indices, self._validation_mixture, self._validation, -1)

    def origin(self, index: int) -> dict[str, Any]:
        """Where a training sample comes from."""
        source, epoch, sample = self._locate(index, self._mixture, self._train, self._seed)
        shard, offset = self._train[source].place(sample * self._seq_len)
        return {"source": self._sources[source].name, "epoch": epoch + 1, "shard": shard.prefix, "offset": offset}

    def describe(self, total_samples: int) -> list[str]:
        lines = []
        for source, part, count in zip(self._sources, self._splits, self._mixture.counts(total_samples), strict=True):
            lines.append(
                f"{source.name}: {part.train.tokens:,} tokens for training, {part.validation.tokens:,} for validation"
                f"{'' if part.whole_documents else ' (its end, as it has too few documents to spare one)'}; "
                f"{count / max(total_samples, 1):.1%} of the samples, {count / self._samples(part.train):.3g} epochs"
            )
        return lines + self._notes

    def identity(self, samples: int) -> dict[str, Any]:
        """Equal for two corpora if their first `samples` samples are. Sources that have had no weight are left out."""
        phases = [(s, w) for s, w in zip(self._mixture.starts, self._mixture.weights, strict=True) if s < samples]
        used = [i for i in range(len(self._sources)) if any(weights[i] for _, weights in phases)]
        return {
            "run.seed": self._seed,
            "data.seq_len": self._seq_len,
            "tokenizer": self.tokenizer.fingerprint[:16],
            "data.path contents": [self._sources[i].fingerprint for i in used],
            "data.path weights": [f"{':'.join(str(w[i]) for i in used)} from sample {start}" for start, w in phases],
            "held-out documents": [digest(self._splits[i].held_out) for i in used],
        }


def check_ids(ids: np.ndarray, source: Tokenized, tokenizer: Tokenizer) -> None:
    if len(wrong := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
        raise UserError(
            f"{source.name} holds the token {wrong[0]}, and the tokenizer has only {tokenizer.vocab_size:,}; "
            "set data.tokenizer to the one that made the data"
        )
