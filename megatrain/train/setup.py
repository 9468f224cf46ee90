"""Everything that can be settled, or refused, before torch is imported."""

import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatrain.checkpoint.folder import CONFIG, JOURNAL, list_checkpoints
from megatrain.config import Config, load_config, with_overrides
from megatrain.config.layout import check_layout
from megatrain.config.loading import given_keys
from megatrain.data import Corpus, Tokenizer, load_tokenizer, open_corpus
from megatrain.data.tokenizer import tokenizer_file
from megatrain.errors import UserError
from megatrain.parallel.world import host_memory
from megatrain.plan import check_memory
from megatrain.train.changes import find_earlier, review_config, review_data
from megatrain.train.origin import adopt_shape, describe_source
from megatrain.train.wandb_log import check_wandb


@dataclass(frozen=True)
class Setup:
    config: Config  # with the model's shape settled
    corpus: Corpus

    @property
    def run_dir(self) -> Path:
        return Path(self.config.run.dir).expanduser()


def read_arguments(arguments: Sequence[str]) -> tuple[Config, set[str]]:
    """The config, and the keys that the user set. A run's own config.yaml means that run, wherever it lies now."""
    config, given = load_config(arguments), given_keys(arguments)
    file = Path(arguments[0] if arguments else "").expanduser()
    is_runs_own = file.name == CONFIG and ((file.parent / JOURNAL).is_file() or list_checkpoints(file.parent))
    if is_runs_own and "run.dir" not in given_keys(arguments[1:]):
        config = config.with_keys("run", dir=str(file.parent))
    return config, given


def set_up(config: Config, given: Collection[str], ranks: int, say: Callable[[str], None]) -> Setup:
    run_dir = Path(config.run.dir).expanduser()
    check_wandb(config)
    earlier = find_earlier(run_dir)
    checkpoint, tokenizer = earlier.checkpoint if earlier else None, None
    if checkpoint:  # it has all that came from train.init_from, which may be gone by now
        tokenizer, source = load_tokenizer(checkpoint.path), checkpoint.config.train.init_from
        if source and config.train.init_from:
            config = adopt_shape(config, checkpoint.config.model, given, say)
        config = config.with_keys("train", init_from=config.train.init_from or source)
    elif config.train.init_from:
        model, folder = describe_source(Path(config.train.init_from).expanduser())
        config = adopt_shape(config, model, given, say)
        if "data.path" not in given and not config.data.path:
            say("the source gives no data: this run reads the embedded corpus, unless you set data.path")
        tokenizer = load_tokenizer(folder) if tokenizer_file(folder) else None
    if earlier:
        pieces = tokenizer.vocab_size if tokenizer else earlier.config.model.vocab
        review_config(earlier, config.with_keys("model", vocab_size=config.model.vocab_size or pieces))
    check_layout(config, ranks)
    if config.model.vocab_size and not (shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()):
        check_memory(config, ranks, host_memory(), gpu=False)  # now, and not after hours of preparing data
    corpus = open_corpus(config, tokenizer)
    if checkpoint:
        review_data(checkpoint, corpus, run_dir)
    return Setup(_with_vocabulary(config, corpus.tokenizer), corpus)


def _with_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    pieces = tokenizer.vocab_size
    if config.model.vocab_size is None:
        return with_overrides(config, f"model.vocab_size={pieces}")
    if config.model.vocab < pieces:
        raise UserError(
            f"model.vocab_size={config.model.vocab} is less than the tokenizer's; try model.vocab_size={pieces}"
        )
    return config
