"""Defines `Corpus`, which reads a run's training and validation samples by their index.

A training index is resolved in three steps. The mixture says which source it belongs to, and how many samples that
source gave before it. That count gives the epoch and the place in it. A permutation keyed by the seed and the epoch
then gives the sample, which is read from the source's stream of tokens.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megatrain.config import Config
from megatrain.data.loader.packing import PackedConversations
from megatrain.data.loader.reading_schedule import ReadingSchedule, source_key
from megatrain.data.loader.sample_order import MAX_WEIGHT_RATIO, Mixture, integer_weights, permute
from megatrain.data.loader.samples import Sample, Samples, stack_samples
from megatrain.data.loader.token_source import TokenSource
from megatrain.data.loader.token_stream import TokenStream
from megatrain.data.loader.tokenizer_checks import check_ids
from megatrain.data.loader.validation_split import Stream, split_source
from megatrain.data.tokenizer import Tokenizer
from megatrain.errors import UserError
from megatrain.files import digest
from megatrain.schema.training import TrainConfig


class HeldOut(NamedTuple):
    """Names a validation sample: the source's number, and the sample's among that source's."""

    source: int
    number: int


class Corpus:
    """A run's sources, split into training and validation, mixed and shuffled. Get one from `open_corpus`.

    A sample has `seq_len + 1` tokens. Neighbours in a source share one token, so each token is a target once an epoch.
    `reading` says which sample indices each step takes, and `validation_samples` is the number of validation samples.
    A sample of conversations has whole ones and padding instead. `names` tells the sources apart in metrics.
    """

    def __init__(self, config: Config, tokenizer: Tokenizer, sources: Sequence[TokenSource], notes: list[str]) -> None:
        self.tokenizer = tokenizer
        self.sources = sources
        self.has_conversations = any(source.chat for source in sources)
        names = [source.name for source in sources]
        self.names = [name if names.count(name) == 1 else f"{name} ({n})" for n, name in enumerate(names, 1)]
        self._separator = tokenizer.eos_id if config.data.mask_documents else None
        self._seq_len = config.data.seq_len
        self._seed = config.run.seed
        self._train_config = config.train
        self._splits = [split_source(source, self._seq_len, config.data.validation_tokens) for source in sources]
        self._notes = [f"{name}: {note}" for name, part in zip(names, self._splits, strict=True) for note in part.notes]
        self._notes += notes
        self._train = [part.train for part in self._splits]
        self._validation = [part.validation for part in self._splits]
        self._epoch_sizes = sizes = [self._sample_count(stream) for stream in self._train]
        if config.data.sources and sum(sizes) < (first_batch := len(config.train.samples(1))):
            raise UserError(
                f"data.path has {sum(s.tokens for s in self._train):,} tokens for training, and one step needs "
                f"{first_batch * self._seq_len + 1:,}: {first_batch} sequences of data.seq_len={self._seq_len}. "
                f"Give it more text, or try train.global_batch_size={sum(sizes)}"
            )
        # Without weights, sources are read in proportion to their size, and a tiny one gets a share that is allowed.
        weights = config.data.weights or {1: [max(size, sum(sizes) // MAX_WEIGHT_RATIO * 2) for size in sizes]}
        self._held_out = [digest(part.held_out) for part in self._splits]
        keys = list(map(source_key, (source.fingerprint for source in sources), self._held_out))
        self._source_numbers = {key: number for number, key in enumerate(keys)}
        # Both are by the step from which they hold: in the order of the sources, and by the keys of those in use.
        self._weights = {step: integer_weights(shares) for step, shares in weights.items()}
        self._planned_weights = {
            step: {key: share for key, share in zip(keys, shares, strict=True) if share}
            for step, shares in self._weights.items()
        }
        self.continue_from(ReadingSchedule(), step=1, sample=0)
        # Validation keeps the first weights, so that its loss can be compared across the run.
        first = self._weights[1]
        self._validation_mixture = Mixture({0: self._planned_weights[1]})
        # It ends when the first source runs out.
        self.validation_samples = min(
            self._sample_count(stream) * sum(first) // weight
            for stream, weight in zip(self._validation, first, strict=True)
            if weight
        )

    def continue_from(self, past: ReadingSchedule, step: int, sample: int) -> None:
        """Sets the run's next step and sample, as on a resume or a rollback.

        What `past` says was read before them stays as it was, and the config decides from there on.
        """
        self.reading = past.continued(step, sample, self._train_config, self._planned_weights)
        self._mixture = self.reading.mixture()

    def can_read(self, samples: range) -> bool:
        """Whether these training samples can be read. They cannot if one's source has since left `data.path`."""
        return all(self._mixture.locate(index)[0] in self._source_numbers for index in samples)

    def brings_new_data(self, step: int) -> bool:
        """Whether the weights change at this step so that some source has at least twice the share that it had."""
        phases = self.reading.phases
        first = self.reading.samples(step).start
        if first == 0 or first not in phases:
            return False
        now = phases[first]
        before = phases[max(start for start in phases if start < first)]
        return any(n * sum(before.values()) >= 2 * before.get(key, 0) * sum(now.values()) for key, n in now.items())

    def _sample_count(self, stream: Stream) -> int:
        return stream.samples if isinstance(stream, PackedConversations) else (stream.tokens - 1) // self._seq_len

    def _locate(self, index: int) -> tuple[int, int, int]:
        """A training sample's source by number, its epoch from 0, and its place in that source's stream."""
        key, number = self._mixture.locate(int(index))
        if (source := self._source_numbers.get(key)) is None:
            raise UserError(f"sample {index} is of a source that data.path no longer has; ask the run that read it")
        size = self._epoch_sizes[source]
        epoch, place = divmod(number, size)
        return source, epoch, permute(place, size, (self._seed, epoch, size))

    def _read(self, source: int, stream: Stream, place: int) -> Sample:
        if isinstance(stream, PackedConversations):
            sample = stream.read(place)
        else:
            sample = Sample(np.empty(self._seq_len + 1, np.int64))
            stream.read(place * self._seq_len, sample.tokens)
        self._check_ids(sample.tokens[None], [source])
        return sample

    def _check_ids(self, rows: np.ndarray, sources: Sequence[int]) -> None:
        """Refuses ids outside the vocabulary. `sources` has the number of each row's source."""
        # As unsigned numbers, negative ids are too large as well.
        if rows.view(np.uint64).max(initial=0) >= self.tokenizer.vocab_size:
            for row, source in zip(rows, sources, strict=True):
                check_ids(row, self.sources[source], self.tokenizer)

    def stack(self, rows: Sequence[Sample]) -> Samples:
        """Pads samples to the full length. If any source has conversations, all samples get masks."""
        return stack_samples(rows, self._seq_len + 1, self.has_conversations, self._separator)

    def train_sample(self, index: int) -> Sample:
        """The training sample of this index. It depends only on the seed, the data, `reading` and the index."""
        source, _, place = self._locate(index)
        return self._read(source, self._train[source], place)

    def train_samples(self, indices: Sequence[int]) -> Samples:
        """These training samples, as a step takes them."""
        if self.has_conversations:
            return self.stack([self.train_sample(index) for index in indices])
        # Plain text needs no padding or masks, so it is read straight into the batch, which is then checked at once.
        tokens = np.empty((len(indices), self._seq_len + 1), np.int64)
        sources = []
        for row, index in zip(tokens, indices, strict=True):
            source, _, place = self._locate(index)
            stream = self._train[source]
            assert isinstance(stream, TokenStream)
            stream.read(place * self._seq_len, row)
            sources.append(source)
        self._check_ids(tokens, sources)
        return Samples(tokens, np.full(len(tokens), self._seq_len + 1, np.int64), None, None)

    def train(self, indices: Sequence[int]) -> np.ndarray:
        """Just the ids of `train_samples`, as int64 [len(indices), seq_len + 1]. The manual offers it to users."""
        return self.train_samples(indices).tokens

    def validation_sample(self, held: HeldOut) -> Sample:
        """A validation sample. Each source's are shuffled once, whatever the seed, so any first few are a fair draw."""
        stream = self._validation[held.source]
        size = self._sample_count(stream)
        return self._read(held.source, stream, permute(held.number % size, size, (-1, held.number // size, size)))

    def _in_validation_mixture(self, index: int) -> HeldOut:
        key, number = self._validation_mixture.locate(int(index))
        return HeldOut(self._source_numbers[key], number)

    def validation(self, indices: Sequence[int]) -> np.ndarray:
        """The ids of these samples of the validation mixture, shaped as in `train`."""
        if not all(0 <= index < self.validation_samples for index in indices):
            raise IndexError(f"there are {self.validation_samples} validation samples")
        return self.stack([self.validation_sample(self._in_validation_mixture(index)) for index in indices]).tokens

    def validation_plan(self, limit: int) -> tuple[list[HeldOut], list[HeldOut]]:
        """The first `limit` samples of the validation mixture, and the rest of each source's own first `limit`.

        The overall loss is that of the former. With the latter, a source's loss does not depend on the mixture.
        """
        mixed = [self._in_validation_mixture(index) for index in range(min(limit, self.validation_samples))]
        taken = Counter(held.source for held in mixed)
        rest = [
            HeldOut(source, number)
            for source, stream in enumerate(self._validation)
            for number in range(taken[source], min(limit, self._sample_count(stream)))
        ]
        return mixed, rest

    def origin(self, index: int) -> dict[str, Any]:
        """Where a training sample comes from: its source, epoch (from 1), shard, file and offset in tokens."""
        source, epoch, sample = self._locate(index)
        stream = self._train[source]
        shard, offset = stream.place(sample if isinstance(stream, PackedConversations) else sample * self._seq_len)
        place = {"shard": shard.prefix, "file": shard.path, "offset": offset}
        return {"source": self.sources[source].name, "epoch": epoch + 1, **place}

    def describe(self, total_samples: int) -> list[str]:
        """Lines for the log: each source's size, what a run of this many samples reads of it, and any notes."""
        counts = self._mixture.counts(total_samples)
        lines = []
        for key, source, part in zip(self._source_numbers, self.sources, self._splits, strict=True):
            before = self.reading.read_before.get(key, 0)
            count = counts.get(key, 0) - before
            epochs = count / self._sample_count(part.train)
            lines.append(
                f"{source.name}: {part.train.tokens:,} tokens for training, {part.validation.tokens:,} for validation"
                f"{'' if part.whole_documents else ' (its end, as it has too few documents to spare one)'}; "
                f"{count / max(total_samples, 1):.1%} of the samples, {epochs:.3g} epochs"
                + (f", after the {before:,} samples that train.init_from has read" if before else "")
            )
        return lines + self._notes

    def identity(self, samples: int, train: TrainConfig | None = None) -> dict[str, Any]:
        """Describes the first `samples` training samples, for a checkpoint to record.

        It is equal for two corpora if an undisturbed run under `train` would read the same such samples from both.
        Sources that have had no weight by then are left out.
        """
        phases: list[tuple[int, tuple[int, ...]]] = []
        for step, weights in self._weights.items():
            start = (train or self._train_config).samples_before(step)
            if start < samples and not (phases and phases[-1][1] == weights):
                phases.append((start, weights))
        used = [i for i in range(len(self.sources)) if any(weights[i] for _, weights in phases)]
        return {
            "run.seed": self._seed,
            "data.seq_len": self._seq_len,
            "tokenizer": self.tokenizer.fingerprint[:16],
            "data.path contents": [self.sources[i].fingerprint for i in used],
            "data.path weights": [f"{':'.join(str(w[i]) for i in used)} from sample {start}" for start, w in phases],
            "held-out documents": [self._held_out[i] for i in used],
        }

    def differences(self, state: Mapping[str, Any], train: TrainConfig) -> dict[str, tuple[Any, Any]]:
        """How this data differs from what a checkpoint with this `state` and `train` was trained on, as (was, now).

        The data may have moved, and what is yet to come may differ.
        """
        # Checkpoints without a record of their reading took their identity up to their next sample.
        samples = train.samples_before(state["step"] + 1) if "reading" in state else state["next_sample"]
        was, now = state["data"], self.identity(samples, train)
        return {key: (was[key], now[key]) for key in was if key in now and was[key] != now[key]}
