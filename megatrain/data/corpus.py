"""What a run reads: every source opened or prepared, checked against one tokenizer, and mixed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megatrain.config import Config
from megatrain.data.inputs import Inputs, check_split_on, embedded_inputs, find_inputs
from megatrain.data.order import RAREST, Mixture, permute, whole_weights
from megatrain.data.pieces import check_vocab_size
from megatrain.data.prepare import cached_tokenizer, folder_lock, prepare
from megatrain.data.progress import show_progress
from megatrain.data.source import Documents, Stream, Tokenized, open_tokenized, split
from megatrain.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_file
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
                _check_ids(row, self._sources[source], self.tokenizer)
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


def _check_ids(ids: np.ndarray, source: Tokenized, tokenizer: Tokenizer) -> None:
    if len(wrong := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
        raise UserError(
            f"{source.name} holds the token {wrong[0]}, and the tokenizer has only {tokenizer.vocab_size:,}; "
            "set data.tokenizer to the one that made the data"
        )


def _check_tokenizer(source: Tokenized, tokenizer: Tokenizer, origin: str, mask_documents: bool) -> list[str]:
    """Megatron's shards do not name their tokenizer, so some of their documents are looked at."""
    if source.tokenizer_hash:
        if source.tokenizer_hash != tokenizer.fingerprint:
            raise UserError(
                f"{source.name} was prepared with another tokenizer ({source.tokenizer_hash[:12]}) than that of "
                f"{origin} ({tokenizer.fingerprint[:12]}); prepare it again with that one as --tokenizer"
            )
        return []
    documents = Documents(source.shards)
    stream, endings = Stream(source.shards, [(0, documents.tokens)]), []
    for start, stop in documents.spread(1):
        ids = np.empty(min(stop - start, 1 << 14), np.int64)
        stream.read(stop - len(ids), ids)
        _check_ids(ids, source, tokenizer)
        endings.append(int(ids[-1]))
    if set(endings) <= {tokenizer.eos_id}:
        return []
    problem = f"the documents of {source.name} do not end in the tokenizer's separator, {tokenizer.eos_id}"
    # Plain documents may all end in a full stop or a newline, but not in one word.
    if len(endings) >= 8 and len(set(endings)) == 1 and any(map(str.isalnum, tokenizer.decode(endings[:1]))):
        raise UserError(f"{problem}, but in {endings[0]}; set data.tokenizer to the one that made the data")
    if mask_documents:
        raise UserError(f"{problem}, by which data.mask_documents finds them; write the shards with --append-eod")
    return [problem]


def _find_sources(config: Config) -> list[tuple[str, Tokenized | Inputs]]:
    data = config.data
    if not data.sources:
        return [("the embedded corpus", embedded_inputs())]
    found = [
        (s.path, open_tokenized(s.path) or find_inputs([s.path], s.text_field or data.text_field, data.split_on))
        for s in data.sources
    ]
    raw = [source for _, source in found if isinstance(source, Inputs)]
    parts = list(dict.fromkeys(part for inputs in raw for part in inputs.parts))
    check_split_on(data.split_on, parts, "data.split_on")
    if len(raw) == len(found) > 1 and not data.weights:
        # Files listed without weights are one corpus, and none of them has to be large enough by itself.
        return [(f"{found[0][0]} and {len(raw) - 1} more", Inputs(parts, [s for i in raw for s in i.skipped]))]
    return found


def _choose_tokenizer(
    config: Config, given: Tokenizer | None, sources: Sequence[Tokenized | Inputs], cache: Path
) -> tuple[Tokenizer, str]:
    """The tokenizer, and whose it is."""
    if config.data.tokenizer:
        named = load_tokenizer(config.data.tokenizer)
        if given and given.fingerprint != named.fingerprint:
            raise UserError(f"data.tokenizer={config.data.tokenizer} is not the model's tokenizer; leave the key out")
        return given or named, f"data.tokenizer={config.data.tokenizer}"
    if given:
        return given, "the model"
    tokenized = [source for source in sources if isinstance(source, Tokenized)]
    for source in tokenized:
        if source.tokenizer_hash or tokenizer_file(source.folder):
            return load_tokenizer(source.folder), str(source.folder)
    if tokenized:
        raise UserError(f"{tokenized[0].name} does not say which tokenizer made it; name that with data.tokenizer")
    size = min(config.data.vocab_size, config.model.vocab_size or config.data.vocab_size)
    check_vocab_size(size, "data.vocab_size" if size == config.data.vocab_size else "model.vocab_size")
    parts = [part for source in sources if isinstance(source, Inputs) for part in source.parts]
    with folder_lock(cache), show_progress() as progress:
        return cached_tokenizer(parts, size, cache, progress), "this run"


def open_corpus(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    """`tokenizer` is that of the checkpoint, if any. Raw text is prepared under the run's folder by the first rank."""
    found, cache = _find_sources(config), Path(config.run.dir).expanduser() / "data"
    tokenizer, origin = _choose_tokenizer(config, tokenizer, [source for _, source in found], cache)
    sources: list[Tokenized] = []
    notes = []
    for _, source in found:
        if isinstance(source, Tokenized):
            notes += _check_tokenizer(source, tokenizer, origin, config.data.mask_documents)
    for name, source in found:
        if isinstance(source, Inputs):
            folder = cache / digest(source.key, tokenizer.checksum)
            with show_progress() as progress:
                manifest = prepare(source, folder, tokenizer, progress=progress)
            assert manifest is not None
            found_out = source.notes(manifest.documents, manifest.empty_documents)
            notes += [f"{name}: {note}" for note in found_out if config.data.sources]
            source = Tokenized(name, folder, manifest.open_shards(folder), manifest.fingerprint, tokenizer.fingerprint)
        if twin := next((other for other in sources if other.fingerprint == source.fingerprint), None):
            raise UserError(f"{twin.name} and {name} in data.path hold the same data; keep one, with both weights")
        sources.append(source)
    return Corpus(config, tokenizer, sources, notes)
