"""Tokenizes batches of text in a pool of forked processes, and hands the results back in order.

A job is a few `TextBatch`es. The worker loads them itself, so parsing JSONL is spread over the cores too. Only a few
jobs for each worker are in flight, which bounds the memory.
"""

import json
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
from megatrain.data.shards.conversations import CONTINUES, ChatCounts
from megatrain.data.shards.megatron import token_dtype
from megatrain.data.tokenizer import Tokenizer
from megatrain.data.tokenizer.chat import ChatEncoder
from megatrain.errors import UserError


@dataclass(frozen=True)
class EncodedJob:
    """The tokens of one job, and the counts that go into the manifest."""

    tokens: np.ndarray
    """All documents end to end, in the shard's type."""
    lengths: np.ndarray
    """Each document's tokens, as int32."""
    empty: int
    """How many records had no text."""
    unknown: int
    """How many tokens are the tokenizer's unknown token."""
    batches: int
    """How many batches the job had."""
    position: int
    """That of its last batch."""
    mask: bytes = b""
    chat: ChatCounts | None = None
    """These two are for conversations."""


_encode_job: Callable[[Sequence[TextBatch]], EncodedJob]  # Set in each worker process as it starts.
Encoder = Callable[[Iterable[Sequence[TextBatch]]], Iterator[EncodedJob]]


def cores() -> int:
    """How many cores this process may run on."""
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
    empty = len(texts) - len(documents)
    return EncodedJob(tokens, lengths, empty, tokenizer.count_unknown(tokens), len(batches), batches[-1].position)


def _encode_conversations(tokenizer: Tokenizer, chat: ChatEncoder, batches: Sequence[TextBatch]) -> EncodedJob:
    documents: list[np.ndarray] = []
    mask = bytearray()
    counts = ChatCounts()
    for text, place in (pair for batch in batches for pair in zip(batch.load(), batch.places, strict=True)):
        try:
            sequences, remarks = chat.encode(json.loads(str(text)))
        except ValueError as error:
            raise UserError(f"{place}: {error}") from None
        counts.add(ChatCounts(remarks=dict.fromkeys(remarks, (1, place))))
        for number, (ids, is_target) in enumerate(sequences):
            documents.append(ids)
            mask += is_target.tobytes()
            if number:
                mask[-len(ids)] = CONTINUES
            counts.add(ChatCounts(targets=int(is_target.sum()), longest=(len(ids), place)))
    tokens = np.concatenate(documents or [np.empty(0)]).astype(token_dtype(tokenizer.vocab_size))
    lengths = np.array([len(document) for document in documents], "<i4")
    unknown = tokenizer.count_unknown(tokens)
    return EncodedJob(tokens, lengths, 0, unknown, len(batches), batches[-1].position, bytes(mask), counts)


def _exit_with_parent() -> None:
    """Ends this worker when its parent ends. One that outlived a killed parent would keep the parent's locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _start_worker(encode_job: Callable[[Sequence[TextBatch]], EncodedJob]) -> None:
    global _encode_job
    _encode_job = encode_job
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _encode_in_worker(batches: Sequence[TextBatch]) -> EncodedJob:
    return _encode_job(batches)


@contextmanager
def encoder(tokenizer: Tokenizer, workers: int, chat: ChatEncoder | None = None) -> Iterator[Encoder]:
    """Yields a function that maps jobs to their tokens, in order. With one worker it runs in this process."""
    encode_job = partial(_encode_conversations, tokenizer, chat) if chat else partial(_encode, tokenizer)
    if workers == 1:
        yield partial(map, encode_job)
        return
    # Workers are forked, as a spawned one would run the caller's script again.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (encode_job,))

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
