"""The loader's last stage: reads the next samples while the device works, and makes a `Batch` of them on the device."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from megatrain.config import Config
from megatrain.data import Corpus
from megatrain.model.batch import Batch


def build_batch(config: Config, samples: Tensor, eos_id: int, lengths: Tensor | None = None) -> Batch:
    """The batch that this run makes of samples [B, S + 1]. See `Batch.from_samples`."""
    separator = eos_id if config.data.mask_documents else None
    return Batch.from_samples(samples, config.model.num_nextn_predict_layers, separator, lengths)


class BatchLoader:
    """Loads one rank's training batches, by the indices of their samples."""

    def __init__(self, config: Config, corpus: Corpus, device: torch.device) -> None:
        self.config, self.corpus, self.device = config, corpus, device
        self.thread = ThreadPoolExecutor(1)
        self.ahead: dict[range, Future[np.ndarray]] = {}
        self.waited = 0.0
        """Seconds for which training has had to wait for data."""

    def forget(self) -> None:
        """Drops what was read ahead. Call it when the same indices have come to mean other samples."""
        self.ahead = {}

    def take(self, indices: range, likely_next: range) -> Batch:
        """Returns these samples, and starts to read those that will probably be asked for next."""
        start = time.perf_counter()
        reading = self.ahead.get(indices) or self.thread.submit(self.corpus.train, indices)
        samples = torch.from_numpy(reading.result())
        self.waited += time.perf_counter() - start
        self.ahead = {likely_next: self.thread.submit(self.corpus.train, likely_next)}
        if self.device.type == "cuda":
            samples = samples.pin_memory().to(self.device, non_blocking=True)
        return build_batch(self.config, samples, self.corpus.tokenizer.eos_id)
