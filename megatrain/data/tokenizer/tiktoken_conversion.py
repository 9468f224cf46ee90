"""Converts a tiktoken.model, as Kimi and Moonlight ship it, to a tokenizer.json.

The file only lists byte strings by rank. The BPE merges are derived from the ranks, the special tokens come from the
tokenizer_config.json beside it, and the pre-tokenizer's regular expression from the folder's Python code, which is
parsed and never run.
"""

import ast
import base64
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from megatrain.data.tokenizer.split_rules import KIMI

MAX_ADDED_TOKENS = 1 << 16


def convert_tiktoken(file: Path, settings: dict[str, Any]) -> bytes:
    """Returns the content of the tokenizer.json.

    `settings` name the tokens that follow the ranks. The ids between them are reserved, as in Kimi's own code.
    """
    ranks = _read_ranks(file)
    # tiktoken joins the two neighbours whose joint text has the lowest rank, however that text is divided.
    splits = [(token[:i], token[i:]) for token in ranks for i in range(1, len(token))]
    merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
    merges.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]]))
    converted: Any = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    split = pre_tokenizers.Split(tokenizers.Regex(_read_rule(file.parent)), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    converted.pre_tokenizer, converted.decoder = pre_tokenizers.Sequence([split, as_bytes]), decoders.ByteLevel()
    added = {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    if not added or not len(ranks) <= min(added) <= max(added) < len(ranks) + MAX_ADDED_TOKENS:
        raise ValueError(
            f"{file.name} needs a tokenizer_config.json beside it whose added_tokens_decoder has the special tokens, "
            f"with ids from {len(ranks)} on"
        )
    listed = [added.get(i, {"content": f"<|reserved_token_{i}|>"}) for i in range(len(ranks), max(added) + 1)]
    converted.add_tokens(
        [tokenizers.AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in listed]
    )
    if wrong := [token["content"] for i, token in added.items() if converted.token_to_id(token["content"]) != i]:
        raise ValueError(f"the added token {wrong[0]!r} has two ids")
    return converted.to_str().encode()


def _read_ranks(file: Path) -> dict[str, int]:
    """Each token's rank. Tokens are spelt as in byte-level BPE, where each byte is one printable character."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    stand_ins = {byte: 0x100 + i for i, byte in enumerate(sorted(set(range(0x100)) - set(printable)))}
    ranks = {}
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1").translate(stand_ins)] = int(rank)
        except ValueError:
            raise ValueError(f"line {number} of {file.name} is not a token in base64 and its rank") from None
    has_every_byte = ranks.keys() >= set(pre_tokenizers.ByteLevel.alphabet())
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"{file.name} must have a token for each byte, and ranks from 0 without a gap")
    return ranks


def _read_rule(folder: Path) -> str:
    """The regular expression that splits a text: `pat_str` in the folder's code, or else Kimi's."""
    for code in sorted(folder.glob("tokenization_*.py")):
        for node in ast.walk(ast.parse(code.read_bytes(), code.name)):
            match node:
                case ast.Assign(targets=[ast.Name(id="pat_str") | ast.Attribute(attr="pat_str")], value=value):
                    rule = _constant(value)
                    # tiktoken reads {1,3}+ as possessive, and tokenizers as a repetition. Their anchors differ too.
                    if rule is None or re.search(r"\d\}\+|(?<![\\\[])[$^]", rule):
                        raise ValueError(f"the pat_str of {code.name} cannot be converted; supply a tokenizer.json")
                    return rule
    return KIMI


def _constant(node: ast.expr) -> str | None:
    """The value of a string literal, or of string literals joined by another."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Call(func=ast.Attribute(value=glue, attr="join"), args=[ast.List(elts=parts) | ast.Tuple(elts=parts)]):
            separator, *texts = (_constant(part) for part in (glue, *parts))
            return None if separator is None or None in texts else separator.join(map(str, texts))
    return None
