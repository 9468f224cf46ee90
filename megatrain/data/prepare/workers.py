"""Tokenizes batches on every core, and hands the results back in order."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from megatrain.data.inputs.readers import TextBatch
from megatrain.data.shards.megatron import token_dtype
from megatrain.data.tokenizer import Tokenizer
from megatrain.errors import UserError

_tokenizer: Tokenizer


@dataclass(frozen=True)
class EncodedJob:
    tokens: np.ndarray
    lengths: np.ndarray
    empty: int
    unknown: int
    batches: int
    position: int


Encoder = Callable[[Iterable[Sequence[TextBatch]]], Iterator[EncodedJob]]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _encode(tokenizer: Tokenizer, batches: Sequence[TextBatch]) -> EncodedJob:
    texts = [text for batch in batches for text in batch.load()]
    documents = [tokenizer.encode_document(text) for text in texts if text]
    tokens = np.concatenate(documents or [np.empty(0)]).astype(token_dtype(tokenizer.vocab_size))
    if np.count_nonzero(tokens == tokenizer.eos_id) != len(documents):
        raise UserError(
            f"the tokenizer gives its separator {tokenizer.spell([tokenizer.eos_id])!r} for plain text; "
            "name a special token as eos_token in its tokenizer_config.json"
        )
    lengths = np.array([len(document) for document in documents], "<i4")
    empty, unknown = len(texts) - len(documents), tokenizer.count_unknown(tokens)
    return EncodedJob(tokens, lengths, empty, unknown, len(batches), batches[-1].position)


def _exit_with_parent() -> None:
    """A worker that outlived a killed parent would keep its locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _start_worker(tokenizer: Tokenizer) -> None:
    global _tokenizer
    _tokenizer = tokenizer
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _encode_in_worker(batches: Sequence[TextBatch]) -> EncodedJob:
    return _encode(_tokenizer, batches)


@contextmanager
def encoder(tokenizer: Tokenizer, workers: int) -> Iterator[Encoder]:
    if workers == 1:
        yield partial(map, partial(_encode, tokenizer))
        return
    # A spawned worker would run the caller's script again.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (tokenizer,))

    def encode(jobs: Iterable[Sequence[TextBatch]]) -> Iterator[EncodedJob]:
        running: deque[Future[EncodedJob]] = deque()
        for job in jobs:
            running.append(pool.submit(_encode_in_worker, job))
            if len(running) > 3 * workers:
                yield running.popleft().result()
        yield from (future.result() for future in running)

    try:
        # The first job forks the workers; do it before any reader has started a thread.
        pool.submit(int).result()
        yield encode
    finally:
        pool.shutdown(cancel_futures=True)
