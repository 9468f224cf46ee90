import inspect
import io
import json
import pickle
import random
import string
import unicodedata

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

from megatrain.data import Tokenizer, load_tokenizer
from megatrain.data.tokenizer import interface as module
from megatrain.data.tokenizer import split_rules
from megatrain.data.tokenizer.sentencepiece_backend import train_sentencepiece
from megatrain.errors import UserError
from tests.data.corpora import contents, documents, small_tokenizer, write

HARD = "  two  spaces \t\ttabs\r\n\n日本語 🙂 12345 \u2581 a\u2581b \u2585 \0 \ufeff</s> <unk> <0x41> "
texts = st.lists(st.text() | st.sampled_from([*HARD.split(" "), " ", "   ", *documents(5)])).map("".join)


def foreign_pieces(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents(100)), model_writer=model, hard_vocab_limit=False, minloglevel=2, **options
    )
    return model.getvalue()


def byte_level(folder, settings=None, bos=False):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(documents(100), 400, special_tokens=["<s>", "<|endoftext|>"], show_progress=False)
    if bos:
        trained.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    trained.enable_truncation(8)
    trained.enable_padding(length=64)
    write(folder / "tokenizer_config.json", json.dumps(settings or {}))
    return write(folder / "tokenizer.json", trained.to_str())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    from transformers import AutoTokenizer

    small_tokenizer().save_huggingface(folder := tmp_path_factory.mktemp("exported"))
    return AutoTokenizer.from_pretrained(folder), load_tokenizer(folder)


@given(texts)
@example(HARD)
def test_any_text_comes_back_and_stays_text(text):
    tokenizer = small_tokenizer()
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.count_bytes([*ids, tokenizer.eos_id]) == len(text.encode())
    assert tokenizer.encode_document(text).tolist() == [*ids, tokenizer.eos_id]
    assert tokenizer.eos_id not in ids


@given(texts.filter(lambda text: "\u2581" not in text) | st.sampled_from(documents(40)))
def test_encoding_word_by_word_equals_sentencepiece(text):
    tokenizer = small_tokenizer()
    assert tokenizer.encode(text) == sentencepiece.SentencePieceProcessor(model_proto=tokenizer._model).encode(text)


@given(texts)
@example(HARD)
def test_transformers_gives_the_same_ids(exported, text):
    (theirs, reloaded), ours = exported, small_tokenizer()
    assert theirs(text)["input_ids"] == ours.encode(text) == reloaded.encode(text)
    assert theirs.decode(ours.encode(text)) == text
    assert (theirs.eos_token_id, len(theirs), reloaded.fingerprint) == (ours.eos_id, ours.vocab_size, ours.fingerprint)


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram", "vocab_size": 150},
        {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "remove_extra_whitespaces": False},
    ],
)
def test_other_sentencepiece_models_are_cut_and_converted_exactly(tmp_path, monkeypatch, options):
    monkeypatch.setattr(module, "CHUNK_CHARS", 2000)
    model, text = foreign_pieces(**options), " ".join(documents(60, seed=1)) + " a </s>"
    tokenizer = load_tokenizer(write(tmp_path / "mine.model", model))
    tokenizer.save_huggingface(tmp_path)
    converted, expected = load_tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=model).encode(text)
    assert len(list(tokenizer._encode_chunks(text))) > 3
    assert tokenizer.encode(text) == converted.encode(text) == expected
    assert (tokenizer.eos_id, tokenizer.bos_id, tokenizer.fingerprint) == (2, None, converted.fingerprint)


@pytest.mark.parametrize(
    ("settings", "in_template", "bos"),
    [
        ({"bos_token": "<s>"}, False, None),
        ({"bos_token": {"content": "<s>"}, "add_bos_token": True}, False, 0),
        ({"bos_token": "<s>", "add_bos_token": True}, True, 0),
        ({}, True, 0),
    ],
)
def test_a_tokenizer_json_adds_one_of_each_marker_and_never_pads_or_truncates(tmp_path, settings, in_template, bos):
    tokenizer, text = load_tokenizer(byte_level(tmp_path, settings, in_template)), HARD + "<|endoftext|><s>"
    ids = tokenizer.encode(text)
    assert min(ids) > 1 and tokenizer.decode(ids) == text and tokenizer.count_bytes(ids) == len(text.encode())
    assert tokenizer.encode_document(text).tolist() == [0] * (bos == 0) + [*ids, 1]
    tokenizer.save_huggingface(tmp_path / "exported")
    assert load_tokenizer(tmp_path / "exported").bos_id == bos


URLS = r"https?://\S+|" + split_rules.LLAMA3
# Each list of splitting rules, and whether words can be remembered under it.
RULES = {
    "gpt-2": ([split_rules.GPT2], True),
    "llama": ([split_rules.LLAMA3], True),
    "qwen": ([split_rules.QWEN2], True),
    "kimi": ([split_rules.KIMI], True),
    "deepseek": ([*split_rules.DEEPSEEK_PRE_RULES, split_rules.DEEPSEEK_V3.replace(r"\r\n", "\r\n")], True),
    "only digits": ([r"\p{N}{1,3}"], False),
    "a rule for URLs": ([URLS], False),
    "underscores join words": ([r" ?\w+|[^\w]"], False),
    "whole lines": ([r"\n"], False),
}
KINDS = [*string.punctuation, *"      \n\n\r\t\f\v\xa0aaeesstTTTéЯя日ア19🙂\u0301\u212a", "'s", "'LL", "word", "123"]


@pytest.mark.parametrize("name", RULES)
def test_encoding_word_by_word_equals_tokenizers(name):
    (rules, by_word), source, steps = RULES[name], inspect.getsource(inspect), tokenizers.pre_tokenizers
    jumble, links = "".join(random.Random(0).choices(KINDS, k=20_000)), "see https://example.org/a/b.html " * 200
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    splits = [steps.Split(tokenizers.Regex(rule), "isolated") for rule in rules]
    theirs.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    if name == "qwen":
        theirs.normalizer = tokenizers.normalizers.NFC()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, special_tokens=["</s>"], show_progress=False)
    theirs.train_from_iterator([source[:20_000], HARD, jumble[:8000], links], trainer)
    theirs.add_tokens(["<think>", "Kb.x"])
    theirs.encode_special_tokens = True
    ours = Tokenizer(theirs.to_str().encode())
    composed = unicodedata.normalize("NFC", jumble)
    for text in (source[:40_000], HARD, jumble, composed, links, "a<think>b", "\u212ab.x", "", *documents(20)):
        assert ours.encode(text) == theirs.encode(text).ids
    assert (ours._backend._words is not None) == by_word


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_user_symbols_stay_whole_in_an_export(tmp_path, kind, prefix):
    from transformers import AutoTokenizer

    # Under Unigram, a symbol that overlaps itself gives divisions of equal score, and rounding picks among them.
    symbols = ["<fim_prefix>", "<fim", "a.*", *["\u2581\u2581\u2581"] * (kind == "bpe")]
    model = foreign_pieces(
        **{"model_type": kind, "vocab_size": 400, "byte_fallback": True, "user_defined_symbols": symbols},
        **{"add_dummy_prefix": prefix, "remove_extra_whitespaces": False, "normalization_rule_name": "identity"},
    )
    assert Tokenizer(model).save_huggingface(tmp_path) == []
    stock, library = AutoTokenizer.from_pretrained(tmp_path), sentencepiece.SentencePieceProcessor(model_proto=model)
    parts = [*symbols[:3], " ", "    ", "日", "é", *documents(1)[0].split()[1:6]]
    parts += ["</s>", "<0x41>"] * (kind == "bpe")  # tokenizers' Unigram finds these in any text
    rng = random.Random(0)
    for text in (*parts, *("".join(rng.choices(parts, k=rng.randint(2, 5))) for _ in range(300))):
        assert stock(text).input_ids == library.encode(text), text


def test_an_export_names_a_user_symbol_that_its_normaliser_would_change(tmp_path):
    model = foreign_pieces(
        model_type="bpe", vocab_size=400, byte_fallback=True, user_defined_symbols=["<｜a｜>", "<b>"]
    )
    (note,) = Tokenizer(model).save_huggingface(tmp_path)
    assert "<｜a｜>" in note and "<b>" not in note


def test_unknown_tokens_are_counted():
    tokenizer = Tokenizer(foreign_pieces(model_type="bpe", vocab_size=150))
    known, unknown = (tokenizer.encode_document(text) for text in ("aeiou", "aei Ж ou Ω"))
    assert (tokenizer.count_unknown(known), tokenizer.count_unknown(unknown)) == (0, 2)
    assert small_tokenizer().count_unknown(small_tokenizer().encode_document("Ж Ω")) == 0


def test_saving_leaves_someone_elses_tokenizer_alone(tmp_path):
    byte_level(tmp_path, {"pad_token": "<s>"})
    before = contents(tmp_path)
    with pytest.raises(UserError, match="did not save"):
        small_tokenizer().save(tmp_path)
    assert contents(tmp_path) == before


def test_saving_and_pickling_keep_the_tokenizer(tmp_path):
    for tokenizer in (load_tokenizer(byte_level(tmp_path, bos=True)), small_tokenizer()):
        tokenizer.save(tmp_path / "run")
        for copy in (load_tokenizer(tmp_path / "run"), pickle.loads(pickle.dumps(tokenizer))):
            assert (copy.checksum, copy.encode(HARD)) == (tokenizer.checksum, tokenizer.encode(HARD))
    assert small_tokenizer(1).fingerprint != small_tokenizer().fingerprint


def test_ids_past_the_vocabulary_decode_to_nothing():
    tokenizer = small_tokenizer()
    ids = [tokenizer.vocab_size, *tokenizer.encode("ok"), tokenizer.eos_id, 10**6]
    assert (tokenizer.decode(ids), tokenizer.spell(ids), tokenizer.count_bytes(ids)) == ("ok", "ok</s>", 2)


@pytest.mark.parametrize("sample", ["x", "\0", "-]^\\", "".join(map(chr, range(0x4E00, 0x5E00)))])
def test_training_survives_tiny_text_and_more_characters_than_pieces(sample):
    tokenizer = Tokenizer(train_sentencepiece([sample], 300))
    assert tokenizer.vocab_size <= 300
    assert tokenizer.decode(tokenizer.encode(sample + HARD)) == sample + HARD


def test_what_is_no_tokenizer_is_refused(tmp_path):
    for path, message in [
        (tmp_path / "absent.model", "does not exist"),
        (tmp_path, "holds no tokenizer"),
        (write(tmp_path / "a" / "words.txt", "some words"), "cannot use"),
        (write(tmp_path / "b" / "tokenizer.json", "{}"), "cannot use"),
        (byte_level(tmp_path / "c", {"eos_token": "<absent>"}), "eos_token"),
    ]:
        with pytest.raises(UserError, match=message):
            load_tokenizer(path)
