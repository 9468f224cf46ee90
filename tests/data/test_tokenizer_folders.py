"""Other people's tokenizers, against the libraries that they were made for."""

import base64
import inspect
import json
import random
from functools import cache

import pytest
import tokenizers
import transformers

from megatrain import hub
from megatrain.data import load_tokenizer
from megatrain.data.tokenizer import split_rules
from megatrain.errors import TemporaryError, UserError
from tests.data.corpora import documents, jsonl, write
from tests.data.test_tokenizer import byte_level, foreign_pieces
from tests.infer.models import command, result, save_model

TEXTS = [
    "Hello world.",
    "  two  spaces \t\ttabs\r\n\n日本語 🙂 12345 naïve ½ Привет https://example.org/a?b=1 ",
    inspect.getsource(json.decoder),
    *documents(5),
]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each one's first token, if it has one, and its separator.
MARKERS = {
    "openai-community/gpt2": (None, "<|endoftext|>"),
    "FacebookAI/roberta-base": ("<s>", "</s>"),
    "FacebookAI/xlm-roberta-base": ("<s>", "</s>"),
    "google-t5/t5-small": (None, "</s>"),
    "google-bert/bert-base-uncased": ("[CLS]", "[SEP]"),
    CHAT: (None, "<|im_end|>"),
}
TEMPLATE = "{% for m in messages %}<s>{{ m.content }}<|endoftext|>{% endfor %}"


@cache
def downloaded(name):
    try:
        return hub.download(name, (*hub.CONFIG_FILES, *hub.TOKENIZER_FILES))
    except (UserError, TemporaryError):
        pytest.skip(f"needs {name} from the Hugging Face hub")


def stock(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def through_a_run(tokenizer, folder):
    """As training does it: saved with a checkpoint, read back, and exported."""
    tokenizer.save(folder / "saved")
    saved = load_tokenizer(folder / "saved")
    assert (saved.checksum, saved.pad_id) == (tokenizer.checksum, tokenizer.pad_id)
    saved.save_huggingface(folder / "export")
    return stock(folder / "export")


@pytest.mark.parametrize("name", MARKERS)
def test_a_hub_tokenizer_has_the_ids_of_transformers_and_keeps_them_in_an_export(name, tmp_path):
    theirs, ours, (bos, eos) = stock(downloaded(name)), load_tokenizer(name), MARKERS[name]
    exported, start = through_a_run(ours, tmp_path), theirs.convert_tokens_to_ids([bos] if bos else [])
    for text in TEXTS:
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode_document(text).tolist() == [*start, *ids, theirs.convert_tokens_to_ids(eos)]
        assert exported(text).input_ids == ours.encode_prompt(text) == [*start, *ids]
        assert ours.count_unknown(ours.encode_document(text)) == ids.count(theirs.unk_token_id)
    assert ours.eos_id not in ours.encode(f"a {eos} b")
    assert len(exported) == len(theirs) == ours.vocab_size
    assert theirs.special_tokens_map.items() <= exported.special_tokens_map.items()
    assert set(theirs.all_special_ids) <= set(exported.all_special_ids)
    assert (exported.model_max_length, exported.chat_template) == (theirs.model_max_length, theirs.chat_template)
    assert len({len(ids) for ids in exported(TEXTS[:2], padding=True).input_ids}) == 1


def test_a_chat_model_still_chats_after_two_exports(tmp_path, capsys):
    theirs, chat = stock(downloaded(CHAT)), [{"role": "user", "content": "Hi"}]
    save_model(tmp_path / "run", "model.vocab_size=49152", tokenizer=load_tokenizer(CHAT))
    result(capsys, "export", tmp_path / "run", "--out", tmp_path / "first")
    result(capsys, "export", tmp_path / "first", "--out", tmp_path / "second")
    assert stock(tmp_path / "second").apply_chat_template(chat) == theirs.apply_chat_template(chat)
    got, want = (transformers.GenerationConfig.from_pretrained(f) for f in (tmp_path / "second", downloaded(CHAT)))
    assert all(getattr(got, key) == getattr(want, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id"))


def test_a_tokenizer_saved_with_an_ordinary_piece_as_separator_keeps_it(tmp_path):
    """Release 0.2 chose RoBERTa's ordinary piece <|endoftext|>, and saved exactly these two files."""
    source = downloaded("FacebookAI/roberta-base")
    write(tmp_path / "tokenizer.json", (source / "tokenizer.json").read_bytes())
    write(
        tmp_path / "tokenizer_config.json", '{"eos_token": "<|endoftext|>", "add_bos_token": true, "bos_token": "<s>"}'
    )
    old, new = load_tokenizer(tmp_path), load_tokenizer(source)
    assert old.encode_document("Hello world.").tolist() == [0, 31414, 232, 4, 50260]
    assert (old.fingerprint[:16], old.checksum[:16]) == ("8b7dbc916419d0f7", "3042ae8a64f7594e")
    assert old.same_vocabulary(new) and old.fingerprint != new.fingerprint
    assert not old.same_vocabulary(load_tokenizer(downloaded("openai-community/gpt2")))
    assert load_tokenizer(source / "tokenizer.json").eos_id == 2


def test_a_run_resumes_with_the_separator_that_it_trained_with(tmp_path, capsys):
    file, text = (
        byte_level(tmp_path / "source", {"eos_token": "<s>"}),
        write(tmp_path / "a.jsonl", jsonl(documents(50))),
    )
    keys = [f"data.tokenizer={file}", f"data.path={text}", f"run.dir={tmp_path / 'run'}", "data.seq_len=16"]
    keys += [
        "model.num_hidden_layers=1",
        "precision.recipe=fp32",
        "train.global_batch_size=2",
        "run.allow_changes=true",
    ]
    assert command(capsys, "train", *keys, "train.steps=1")[0] == 0
    write(tmp_path / "source/tokenizer_config.json", "{}")
    code, out, err = command(capsys, "train", *keys, "train.steps=2")
    assert code == 0 and "resumed" in out + err
    assert (load_tokenizer(file).eos_id, load_tokenizer(tmp_path / "run/checkpoints/step-00000002").eos_id) == (1, 0)


@pytest.mark.parametrize(("limit", "kept"), [(4, 16), (999, 999)])
def test_an_export_does_not_truncate_below_the_length_that_it_was_trained_at(tmp_path, capsys, limit, kept):
    source = byte_level(tmp_path / "source", {"model_max_length": limit}).parent
    save_model(tmp_path / "run", "model.vocab_size=404", "data.seq_len=16", tokenizer=load_tokenizer(source))
    result(capsys, "export", tmp_path / "run", "--out", tmp_path / "out")
    assert len(stock(tmp_path / "out")("a " * 2000, truncation=True).input_ids) == kept


def test_all_that_a_folder_says_reaches_the_export(tmp_path, capsys):
    added = {"400": {"content": "<turn>", "special": True}, "401": {"content": "<think>", "special": False}}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": added, "pad_token": "<s>"}
    settings |= {"eos_token": {"content": "<|endoftext|>", "__type": "AddedToken"}, "padding_side": "left"}
    source = byte_level(tmp_path / "source", settings | {"extra_special_tokens": {"turn_token": "<turn>"}}).parent
    write(source / "chat_template.jinja", TEMPLATE)
    write(source / "additional_chat_templates" / "tool_use.jinja", "<turn>{{ messages[0].content }}")
    generation = {"eos_token_id": [400], "do_sample": True, "temperature": 0.6, "suppress_tokens": [7, 999]}
    write(source / "generation_config.json", json.dumps(generation))
    theirs, ours = stock(source), load_tokenizer(source)
    assert ours.encode("a<think>b") == theirs.encode("a<think>b") and 400 not in ours.encode("<turn>")
    assert ours.same_vocabulary(load_tokenizer(source / "tokenizer.json"))
    save_model(tmp_path / "run", "model.vocab_size=404", tokenizer=ours)
    result(capsys, "export", tmp_path / "run", "--out", out := tmp_path / "out")
    exported, chat = stock(out), [{"role": "user", "content": "a<think>"}]
    for template in ("default", "tool_use"):
        got, want = (each.apply_chat_template(chat, chat_template=template) for each in (exported, theirs))
        assert got == want
    assert (exported.pad_token, exported.padding_side, exported.turn_token, len(exported)) == (
        "<s>",
        "left",
        "<turn>",
        402,
    )
    got = transformers.GenerationConfig.from_pretrained(out)
    assert (got.eos_token_id, got.pad_token_id, got.temperature, got.suppress_tokens) == (
        [1, 400],
        0,
        0.6,
        [7, 402, 403],
    )


def test_a_template_that_starts_with_the_separator_does_so_for_prompts_only(tmp_path):
    ours = load_tokenizer(byte_level(tmp_path, {"eos_token": "<s>"}, bos=True))
    ids = ours.encode("text")
    assert ours.encode_document("text").tolist() == [*ids, 0]
    assert ours.encode_prompt("text") == through_a_run(ours, tmp_path)("text").input_ids == [0, *ids]


def test_a_class_decides_the_rules_of_a_folder_and_not_of_a_file(tmp_path):
    file = byte_level(tmp_path, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True})
    library = tokenizers.Tokenizer.from_file(str(file))
    library.no_padding()
    assert load_tokenizer(tmp_path).encode("aei") == stock(tmp_path).encode("aei") != library.encode("aei").ids
    assert load_tokenizer(file).encode("aei") == library.encode("aei").ids


def test_folders_without_a_tokenizer_json(tmp_path):
    tokenizers.Tokenizer.from_file(str(byte_level(tmp_path))).model.save(str(write(tmp_path / "gpt/x", "").parent))
    write(tmp_path / "gpt/tokenizer_config.json", '{"tokenizer_class": "GPT2Tokenizer"}')
    write(tmp_path / "llama/tokenizer.model", foreign_pieces(model_type="bpe", vocab_size=400, byte_fallback=True))
    write(tmp_path / "llama/tokenizer_config.json", '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    write(tmp_path / "llama/added_tokens.json", '{"<tool>": 400}')
    for name in ("gpt", "llama"):
        ours, theirs = load_tokenizer(tmp_path / name), stock(tmp_path / name)
        exported = through_a_run(ours, tmp_path / f"{name}-run")
        for text in (*TEXTS, "a<tool>b"):
            assert ours.encode_prompt(text) == theirs(text).input_ids == exported(text).input_ids


@cache
def ranks():
    """Of a byte-level BPE that is trained here, with Kimi's rule."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    steps, trained = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    split = steps.Split(tokenizers.Regex(split_rules.KIMI), "isolated")
    trained.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    options = {"vocab_size": 1500, "initial_alphabet": steps.ByteLevel.alphabet(), "show_progress": False}
    trained.train_from_iterator([*TEXTS, *documents(50)], tokenizers.trainers.BpeTrainer(**options))
    as_byte = {character: byte for byte, character in bytes_to_unicode().items()}
    return {bytes(as_byte[c] for c in name): i for name, i in trained.get_vocab().items()}


def kimi_folder(folder, code=""):
    size = len(ranks())
    write(folder / "tiktoken.model", "".join(f"{base64.b64encode(t).decode()} {i}\n" for t, i in ranks().items()))
    names = {size: "[BOS]", size + 1: "[EOS]", size + 4: "<|im_end|>", size + 9: "[PAD]"}
    settings = {"added_tokens_decoder": {i: {"content": name, "special": True} for i, name in names.items()}}
    settings |= {
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
        "tokenizer_class": "TikTokenTokenizer",
    }
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    write(folder / "tokenizer_config.json", json.dumps(settings))
    write(folder / "tokenization_kimi.py", f"raise SystemExit('this code was run')\n{code}")
    return folder


@pytest.mark.parametrize(
    ("code", "rule"), [("", split_rules.KIMI), ("class T:\n pat_str = '|'.join([r'\\w+', r'\\W'])", r"\w+|\W")]
)
def test_a_tiktoken_model_has_the_ids_of_tiktoken(tmp_path, code, rule):
    tiktoken, size = pytest.importorskip("tiktoken"), len(ranks())
    theirs = tiktoken.Encoding("test", pat_str=rule, mergeable_ranks=ranks(), special_tokens={})
    ours = load_tokenizer(kimi_folder(tmp_path / "kimi", code))
    exported = through_a_run(ours, tmp_path)
    jumble = "".join(random.Random(0).choices([*"aaeeEN  \n日本ア1.'", "'S", "self"], k=5000))
    for text in (*TEXTS, jumble, "a" * 99, " " * 99):
        assert ours.encode(text) == exported(text).input_ids == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text
    assert ours.encode("[EOS]") == theirs.encode("[EOS]")
    assert (ours.bos_id, ours.eos_id, ours.pad_id, ours.vocab_size) == (None, size + 1, size + 9, size + 10)
    assert exported("<|im_end|>").input_ids == [size + 4]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tiktoken.model", "AA== 0\nnot a rank\n", "line 2 of tiktoken.model"),
        ("tiktoken.model", "AA== 0\n", "each byte"),
        ("tokenizer_config.json", "{}", "added_tokens_decoder"),
        ("tokenization_kimi.py", "pat_str = make_rule()", "pat_str"),
        ("tokenization_kimi.py", r"pat_str = r'\d{1,3}+|.'", "pat_str"),
    ],
)
def test_a_tiktoken_folder_that_we_would_misread_is_refused(tmp_path, name, content, message):
    write(kimi_folder(tmp_path) / name, content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(tmp_path)
