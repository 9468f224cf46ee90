"""Turns a config into a `Corpus`.

Each entry of `data.path` is either tokens, which are opened in place, or raw text. One tokenizer is chosen for all of
them; the tokens are checked against it, and the text is prepared with it under the run's folder. Sources that share
data are refused, since one would train on what the other holds out.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatrain.config import Config
from megatrain.data.inputs.find import Inputs, check_quoting, check_split_on, embedded_inputs, find_inputs, join_inputs
from megatrain.data.inputs.parts import place_of
from megatrain.data.loader.corpus import Corpus
from megatrain.data.loader.token_source import (
    EARLIER_RULES_NOTE,
    TokenSource,
    joined_chat,
    open_token_source,
    same_shards,
)
from megatrain.data.loader.tokenizer_checks import check_tokenizer
from megatrain.data.loader.verification import recall_verified
from megatrain.data.prepare.run_cache import RunCache
from megatrain.data.shards.manifest import read_manifest
from megatrain.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_file
from megatrain.data.tokenizer.sentencepiece_backend import check_vocab_size
from megatrain.errors import UserError
from megatrain.files import expand_home
from megatrain.schema.data import DataConfig, DataSource


@dataclass(frozen=True, eq=False)
class TextSource:
    """A source that is not tokenized yet."""

    name: str
    entries: Sequence[DataSource]
    """Its entries in `data.path`. The embedded corpus has none."""
    inputs: Inputs


def _inputs_of(entries: Sequence[DataSource], data: DataConfig, cache: RunCache, earlier_rules: bool = False) -> Inputs:
    """The raw text behind these entries of `data.path`, joined."""
    return join_inputs(
        [
            find_inputs(
                [entry.path],
                entry.text_field or data.text_field,
                data.split_on,
                data.quoting,
                look_up=cache.dataset,
                earlier_rules=earlier_rules,
            )
            for entry in entries
        ]
    )


def _find_sources(data: DataConfig, cache: RunCache, trained_on: Collection[str]) -> list[TokenSource | TextSource]:
    """The run's sources, in the order of `data.path`. Nothing is tokenized yet."""
    if not data.sources:
        return [TextSource("the embedded corpus", [], embedded_inputs())]
    found = [
        open_token_source(entry.path, trained_on) or TextSource(entry.path, [entry], _inputs_of([entry], data, cache))
        for entry in data.sources
    ]
    texts = [source.inputs for source in found if isinstance(source, TextSource)]
    parts = [part for inputs in texts for part in inputs.parts]
    check_split_on(data.split_on, parts, "data.split_on")
    check_quoting(data.quoting, parts, "data.quoting")
    if len(texts) == len(found) > 1 and not data.weights:
        # Files listed without weights are one corpus, and none of them has to be large enough by itself.
        return [TextSource(f"{found[0].name} and {len(texts) - 1} more", data.sources, join_inputs(texts))]
    return found


def _choose_tokenizer(
    config: Config, given: Tokenizer | None, sources: Sequence[TokenSource | TextSource], cache: RunCache
) -> tuple[Tokenizer, str]:
    """Returns the run's tokenizer, and words for where it came from.

    It is the first that exists of the model's (`given`), `data.tokenizer`, that of the tokens, and a new one.
    """
    if config.data.tokenizer:
        named = cache.named_tokenizer(config.data.tokenizer)
        if given and not given.same_vocabulary(named):
            raise UserError(f"data.tokenizer={config.data.tokenizer} is not the model's tokenizer; leave the key out")
        return given or named, f"data.tokenizer={config.data.tokenizer}"
    if given:
        return given, "the model"
    tokenized = [source for source in sources if isinstance(source, TokenSource)]
    for source in tokenized:
        if source.tokenizer_hash or tokenizer_file(source.folder):
            return load_tokenizer(source.folder), str(source.folder)
    if tokenized:
        raise UserError(f"{tokenized[0].name} does not say which tokenizer made it; name that with data.tokenizer")
    size = min(config.data.vocab_size, config.model.vocab_size or config.data.vocab_size)
    check_vocab_size(size, "data.vocab_size" if size == config.data.vocab_size else "model.vocab_size")
    parts = [part for source in sources if isinstance(source, TextSource) for part in source.inputs.parts]
    return cache.trained_tokenizer(parts, size), "this run"


def _open_prepared(text: TextSource, inputs: Inputs, folder: Path) -> TokenSource:
    """Opens the folder that was prepared from `inputs` as the source of `text`."""
    manifest = read_manifest(folder)
    shards = manifest.open_shards(folder)
    notes = inputs.notes(manifest) if text.entries else []
    for shard in shards:
        shard.check_size()
    if inputs.size != text.inputs.size:
        notes.append(EARLIER_RULES_NOTE)
    return TokenSource(text.name, folder, shards, manifest.fingerprint, manifest.tokenizer.hash, notes)


def _open_as_release_0_2(
    texts: Sequence[TextSource], data: DataConfig, tokenizer: Tokenizer, cache: RunCache, trained_on: Collection[str]
) -> dict[TextSource, TokenSource]:
    """Opens the texts that release 0.2 prepared for this run, as they were, test splits and copies included."""
    unmatched = cache.earlier_fingerprints().intersection(trained_on) if texts else set()
    opened: dict[TextSource, TokenSource] = {}
    # Inputs that were touched or moved since have to be tokenized once more to be recognised, so that comes last.
    for get_folder in (cache.find, cache.prepared):
        for text in texts:
            if not unmatched or text in opened or not text.entries:
                continue
            with suppress(UserError):  # today's rules will tell what is wrong with it
                inputs = _inputs_of(text.entries, data, cache, earlier_rules=True)
                if (folder := get_folder(inputs, tokenizer)) and read_manifest(folder).fingerprint in unmatched:
                    opened[text] = _open_prepared(text, inputs, folder)
                    unmatched.remove(opened[text].fingerprint)
    return opened


def _refuse_overlap(first: str, second: str, shared: str) -> None:
    raise UserError(
        f"{first} and {second} in data.path hold the same data ({shared}), so one would train on what the other holds "
        "out; keep each file in one source, with both weights"
    )


def _check_texts_apart(texts: Sequence[TextSource]) -> None:
    """Refuses two sources of text that share a file."""
    owners: dict[object, TextSource] = {}
    for text in texts if len(texts) > 1 else ():
        for part in text.inputs.parts:
            if (owner := owners.setdefault(place_of(part), text)) is not text:
                _refuse_overlap(owner.name, text.name, part.path)


def _check_shards_apart(sources: Sequence[TokenSource], trained_on: Collection[str]) -> None:
    """Refuses two sources that hold the same shard, unless the run has already trained on both."""
    owners = {shard: source for source in sources for shard in source.shards} if len(sources) > 1 else {}
    for shard, *copies in same_shards(list(owners)):
        for first, second in ((owners[shard], owners[copy]) for copy in copies):
            if first is not second and len({first.fingerprint, second.fingerprint}.intersection(trained_on)) < 2:
                _refuse_overlap(first.name, second.name, shard.path)


def open_corpus(
    config: Config,
    tokenizer: Tokenizer | None = None,
    trained_on: Collection[str] = (),
    source_run: Path | None = None,
    verify: bool = True,
) -> Corpus:
    """Opens the data of a config. Raw text is prepared under the run's folder, by whichever rank comes first.

    `tokenizer` is that of the checkpoint, if there is one, and `trained_on` has the fingerprints of the sources that it
    has read. `source_run` is the folder of the run that this one branches from, whose prepared text is reused.

    A shard that the run has not verified is checked against its checksums when it is first read, which reads all of it.
    `verify=False` leaves that out for large sources, to look at a few samples.
    """
    run_dir = expand_home(config.run.dir)
    cache = RunCache(run_dir, source_run)
    found = _find_sources(config.data, cache, trained_on)
    tokenizer, origin = _choose_tokenizer(config, tokenizer, found, cache)
    texts = [source for source in found if isinstance(source, TextSource)]
    in_place = [source for source in found if isinstance(source, TokenSource)]
    recall_verified(in_place, run_dir)
    notes = [note for s in in_place for note in check_tokenizer(s, tokenizer, origin, config.data.mask_documents)]

    prepared = _open_as_release_0_2(texts, config.data, tokenizer, cache, trained_on)
    _check_texts_apart([text for text in texts if text not in prepared])
    for text in texts:
        if text not in prepared:
            prepared[text] = _open_prepared(text, text.inputs, cache.prepared(text.inputs, tokenizer))
    recall_verified(list(prepared.values()), run_dir)

    sources = [prepared[source] if isinstance(source, TextSource) else source for source in found]
    _check_shards_apart(sources, trained_on)
    if not verify:
        for shard in (shard for source in sources for shard in source.shards):
            shard.verified = True
    notes += [f"{source.name}: {note}" for source in sources for note in source.notes]
    # The template travels with the tokenizer into checkpoints and exports, so that prompts look as training did.
    if chat := joined_chat([source.chat for source in sources], "data.path"):
        if tokenizer.chat_template not in (None, chat.template):
            notes.append("the chat template with which the conversations were prepared replaces the tokenizer's")
        tokenizer = tokenizer.with_chat_template(chat.template, chat.end_of_turn)
    return Corpus(config, tokenizer, sources, notes)
