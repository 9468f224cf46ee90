"""From a config to a corpus: every source is opened or prepared, and checked against one tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from megatrain.config import Config
from megatrain.data.corpus import Corpus, check_ids
from megatrain.data.inputs import Inputs, check_split_on, embedded_inputs, find_inputs
from megatrain.data.pieces import check_vocab_size
from megatrain.data.prepare import cached_tokenizer, folder_lock, prepare
from megatrain.data.progress import show_progress
from megatrain.data.source import Documents, Stream, Tokenized, open_tokenized
from megatrain.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_file
from megatrain.errors import UserError
from megatrain.files import digest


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
        check_ids(ids, source, tokenizer)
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
