"""Loads, runs and saves tokenizers. Use `Tokenizer` and `load_tokenizer`; the other files serve those two.

Whatever its source, a tokenizer is held as one model file, either a sentencepiece model or a tokenizer.json, and one
dict of settings.

| File | Job |
|---|---|
| `interface.py` | `Tokenizer`: special tokens, encoding, identity and export |
| `sentencepiece_backend.py`, `json_backend.py` | Run the two kinds of model. The first also trains one |
| `chat.py` | Applies a chat template, and finds the assistant's tokens |
| `word_cache.py`, `split_rules.py` | Speed up encoding by caching words, and say when that is exact |
| `files.py`, `settings.py` | Read a folder as one model and its settings, and write those |
| `tiktoken_conversion.py` | Converts a tiktoken.model to a tokenizer.json |
| `vocabulary_compression.py` | Merges ids that differ only in case, accents or spacing |
"""

from megatrain.data.tokenizer.files import tokenizer_file
from megatrain.data.tokenizer.interface import Tokenizer, load_tokenizer

__all__ = ["Tokenizer", "load_tokenizer", "tokenizer_file"]
