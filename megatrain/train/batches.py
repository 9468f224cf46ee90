"""Reads the next batch while the device works on this one."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from megatrain.data import Corpus


class Batches:
    def __init__(self, corpus: Corpus, device: torch.device) -> None:
        self.corpus, self.device = corpus, device
        self.thread = ThreadPoolExecutor(1)
        self.ahead: dict[range, Future[np.ndarray]] = {}
        self.waited = 0.0  # seconds

    def forget(self) -> None:
        """Drops what was read ahead, as the same indices now mean other samples."""
        self.ahead = {}

    def take(self, samples: range, likely_next: range) -> torch.Tensor:
        start = time.perf_counter()
        batch = torch.from_numpy((self.ahead.get(samples) or self.thread.submit(self.corpus.train, samples)).result())
        self.waited += time.perf_counter() - start
        self.ahead = {likely_next: self.thread.submit(self.corpus.train, likely_next)}
        return batch.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else batch
