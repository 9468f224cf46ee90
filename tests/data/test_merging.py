from types import SimpleNamespace

from megatrain.data.tokenizer.vocabulary_compression import merge_vocabulary


def test_tokens_that_spell_nearly_the_same_share_an_id():
    groups = [
        [""],
        [""],
        ["Café", " cafe", "CAFE\n", "ｃａｆｅ"],
        [" ", "\n\n", "\t "],
        ["a  b", "A\tb"],
        ["\ufffd"],
        ["\ufffd"],
        ["ab"],
    ]
    texts = [text for group in groups for text in group]
    tokenizer = SimpleNamespace(vocab_size=len(texts), decode=lambda ids: texts[ids[0]])
    assert merge_vocabulary(tokenizer) == [index for index, group in enumerate(groups) for _ in group]
