"""The loader's last stage: reads the next samples while the device works, and makes a `Batch` of them on the device."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from megatrain.config import Config
from megatrain.data import Corpus
from megatrain.data.loader.samples import Samples
from megatrain.model.batch import Batch


def build_batch(config: Config, samples: Tensor, eos_id: int, *masks: Tensor | None) -> Batch:
    """The batch that this run makes of samples [B, S + 1]. `masks` are the last arguments of `Batch.from_samples`."""
    separator = eos_id if config.data.mask_documents else None
    return Batch.from_samples(samples, config.model.num_nextn_predict_layers, separator, *masks)


def batch_on(device: torch.device, config: Config, samples: Samples, eos_id: int) -> Batch:
    """Copies samples to the device, without waiting for it, and builds their batch there."""

    def copy(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    masks = [None if array is None else copy(array) for array in samples[1:]]
    return build_batch(config, copy(samples.tokens), eos_id, *masks)


class BatchLoader:
    """Loads one rank's training batches, by the indices of their samples."""

    def __init__(self, config: Config, corpus: Corpus, device: torch.device) -> None:
        self.config, self.corpus, self.device = config, corpus, device
        self.thread = ThreadPoolExecutor(1)
        self.ahead: dict[range, Future[Samples]] = {}
        self.waited = 0.0
        """Seconds for which training has had to wait for data."""

    def forget(self) -> None:
        """Drops what was read ahead. Call it when the same indices have come to mean other samples."""
        self.ahead = {}

    def take(self, indices: range, likely_next: range) -> Batch:
        """Returns these samples, and starts to read those that will probably be asked for next."""
        start = time.perf_counter()
        reading = self.ahead.get(indices) or self.thread.submit(self.corpus.train_samples, indices)
        samples = reading.result()
        self.waited += time.perf_counter() - start
        self.ahead = {likely_next: self.thread.submit(self.corpus.train_samples, likely_next)}
        return batch_on(self.device, self.config, samples, self.corpus.tokenizer.eos_id)
