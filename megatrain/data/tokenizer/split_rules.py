"""Lists the published regular expressions by which byte-level BPE tokenizers pre-tokenize a text.

Encoding a text word by word is several times faster, because words recur. It gives the library's ids only if the
tokenizer's own rule always splits at `WORD_END`, and splits each side without looking at the other. That cannot be
found out by trying a regular expression, so it is assumed only of the rules listed here. In each of them, a match that
holds a letter can go on only with letters, marks or an apostrophe, nothing looks behind, and only a run of white space
looks ahead.
"""

import re
from typing import Any

# After a letter, and before ASCII white space or punctuation other than an apostrophe.
WORD_END = re.compile(r"(?<=[A-Za-zА-я])(?=[\t-\r -&(-/:-@\[-`{-~])")

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS, _SPACES])
QWEN2 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS, _SPACES])
DEEPSEEK_V3 = "|".join(
    [
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        _SPACES,
    ]
)
KIMI = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}",
        _SYMBOLS,
        _SPACES,
    ]
)
WORD_RULES = (GPT2, LLAMA3, QWEN2, DEEPSEEK_V3, KIMI)
# These run before DeepSeek's rule. They match none of the characters on either side of a WORD_END.
DEEPSEEK_PRE_RULES = (r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+")


def splits_at_words(tree: dict[str, Any]) -> bool:
    """Whether a parsed tokenizer.json gives a text in Unicode's NFC the same ids whole as cut at each WORD_END."""
    if any(step["type"] != "NFC" for step in _steps(tree["normalizer"], "normalizers")):
        return False
    # Digits only cuts beside a digit, whatever stands around it.
    steps = [step for step in _steps(tree["pre_tokenizer"], "pretokenizers") if step["type"] != "Digits"]
    # ByteLevel renames the characters, so a rule after it would not see the text that it was written for.
    if [step["type"] for step in steps] != ["Split"] * (len(steps) - 1) + ["ByteLevel"]:
        return False
    *splits, byte_level = steps
    if byte_level["add_prefix_space"]:
        return False
    rules = {_rule(split) for split in splits}
    if byte_level["use_regex"]:
        rules.add(GPT2)
    return rules <= {*WORD_RULES, *DEEPSEEK_PRE_RULES} and not rules.isdisjoint(WORD_RULES)


def _steps(step: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A normaliser or pre-tokenizer as a list, whether it is absent, a single step, or a Sequence under `key`."""
    return step.get(key, [step]) if step else []


def _rule(split: dict[str, Any]) -> str:
    """The regular expression of a Split step that keeps each match as a piece of its own."""
    plain = split["behavior"] == "Isolated" and not split["invert"]
    return split["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n") if plain else ""
