from megatrain.data.tokenizer.files import tokenizer_file
from megatrain.data.tokenizer.interface import Tokenizer, load_tokenizer

__all__ = ["Tokenizer", "load_tokenizer", "tokenizer_file"]
