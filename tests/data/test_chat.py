"""Conversations: from records to ids and masks, and from those to packed samples."""

import csv
import json
from collections import Counter
from functools import cache
from itertools import pairwise

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from megatrain.data import load_tokenizer, open_corpus
from megatrain.data.inputs import readers
from megatrain.data.loader.packing import best_fit
from megatrain.data.prepare import shard_writer
from megatrain.data.shards.manifest import read_manifest
from megatrain.data.tokenizer.chat import (
    ENDLESS,
    NO_QUESTION,
    NO_REPLY,
    ODD_ROLE,
    PLAIN_TEMPLATE,
    SPLIT,
    UNWRITTEN,
    ChatEncoder,
)
from megatrain.errors import UserError
from megatrain.files import digest
from tests.data import chats
from tests.data.chats import CHATML, MARKERS, conversations, marked_tokenizer, turns, write_chats
from tests.data.corpora import FIXTURE, config_for, contents, documents, jsonl, small_tokenizer, write
from tests.infer.models import save_model
from tests.recovery.runs import command

TEXT = st.text(' \n\tabkm.<|>"\\é日🙂', min_size=1, max_size=12)
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
# Each tokenizer, with the template whose `{% generation %}` blocks tell transformers the masks that it should give.
CASES = {
    "blocks": lambda: (marked_tokenizer(chats.CHATML_WITH_BLOCKS), chats.CHATML_WITH_BLOCKS),
    "no blocks": lambda: (marked_tokenizer(CHATML), chats.CHATML_WITH_BLOCKS),
    "bare markers": lambda: (marked_tokenizer(chats.BARE_MARKERS), chats.BARE_MARKERS_WITH_BLOCKS),
    "sentencepiece": lambda: (small_tokenizer().with_chat_template(PLAIN_TEMPLATE), PLAIN_TEMPLATE),
}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """For a case: our encoder, transformers' tokenizer of an export, and the template with blocks."""

    @cache
    def of(case):
        tokenizer, with_blocks = CASES[case]()
        tokenizer.save_huggingface(folder := tmp_path_factory.mktemp("export"))
        return ChatEncoder(tokenizer), transformers.PreTrainedTokenizerFast.from_pretrained(folder), with_blocks

    return of


@st.composite
def dialogues(draw, text=TEXT):
    messages = [{"role": "system", "content": draw(text)}] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        question, answer = turns(draw(text), draw(text))
        call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
        messages += [question, *([call, {"role": "tool", "content": draw(text)}] * draw(st.booleans())), answer]
    tools = {"tools": [CALL]} if draw(st.booleans()) else {}
    return {"messages": messages + turns(draw(text)) * draw(st.booleans()), **tools}


def assert_equals_transformers(encoder, theirs, with_blocks, conversation):
    messages, tools = conversation["messages"], conversation.get("tools")
    ((ids, is_target),), _ = encoder.encode(conversation)
    assert ids.tolist() == theirs.apply_chat_template(messages, tools)["input_ids"]
    masks = theirs.apply_chat_template(messages, tools, chat_template=with_blocks, return_assistant_tokens_mask=True)
    assert is_target.tolist() == masks["assistant_masks"] and is_target.any()
    prompt = theirs.apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
    if tools and "tools" not in with_blocks:
        with pytest.raises(ValueError, match="leaves out the tools"):
            encoder.encode_prompt(conversation)
    else:
        assert encoder.encode_prompt(conversation) == prompt


@pytest.mark.parametrize("case", CASES)
@given(dialogues())
def test_ids_masks_and_prompts_equal_those_of_transformers(encoders, case, conversation):
    assert_equals_transformers(*encoders(case), conversation)


@pytest.mark.manual
@given(dialogues())
def test_a_real_template_and_tokenizer(conversation):
    assert_equals_transformers(*_smollm(), conversation)


@cache
def _smollm(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    body = "{{ message['content'] + '<|im_end|>\\n' }}"
    marked = "}}" + chats._MARKED.replace("m.role", "message.role") % (body, body)
    with_blocks = theirs.chat_template.replace(" + message['content'] + '<|im_end|>' + '\n'}}", marked)
    return ChatEncoder(load_tokenizer(name)), theirs, with_blocks


@pytest.mark.parametrize("case", CASES)
@given(st.lists(st.sampled_from([*MARKERS[:5], "</s>", "<|im_", "end|>", "a", "\n"]), max_size=5), st.booleans())
def test_text_that_spells_a_marker_stays_text(encoders, case, pieces, by_a_tool):
    encoder, theirs, _ = encoders(case)
    markers = set(theirs.all_special_ids) | {i for i, t in theirs.added_tokens_decoder.items() if t.special}
    markers |= {i for i, token in theirs.added_tokens_decoder.items() if token.content in theirs.chat_template}

    def messages(text):
        return [{"role": "tool" if by_a_tool else "user", "content": f"({text})"}, *turns("Well?", "No.")]

    (harmless,), _ = encoder.encode({"messages": messages("")})
    (forged,), remarks = encoder.encode({"messages": messages("".join(pieces))})
    assert [i for i in forged.ids if i in markers] == [i for i in harmless.ids if i in markers]
    assert theirs.decode(forged.ids) == theirs.apply_chat_template(messages("".join(pieces)), tokenize=False)
    assert forged.ids[forged.is_target].tolist() == harmless.ids[harmless.is_target].tolist() and not remarks


def learnt(template, messages, **variables):
    """The text of each sequence's targets, and the remarks."""
    tokenizer = marked_tokenizer(template)
    sequences, remarks = ChatEncoder(tokenizer).encode({"messages": messages, **variables})
    return [tokenizer.spell(ids[is_target]) for ids, is_target in sequences], remarks


def test_the_assistant_may_write_a_marker_that_is_not_special_and_a_user_may_not():
    tokenizer = marked_tokenizer(chats.DROPS_REASONING)
    (sequence,), _ = ChatEncoder(tokenizer).encode({"messages": turns("a", "b</think>c<|im_end|>")})
    count = Counter(tokenizer.spell([i]) for i in sequence.ids[sequence.is_target])
    assert count["</think>"] == count["<|im_end|>"] == 1
    prompt = ChatEncoder(tokenizer).encode_prompt({"messages": turns("b</think>c")})
    assert "</think>" not in [tokenizer.spell([i]) for i in prompt]


def test_each_reply_is_learnt_once_and_as_it_is_written_where_a_template_rewrites_turns():
    messages = turns("a", "so</think>b", "c", "d", "e", "thus</think>f")
    replies = ["so</think>b<|im_end|>\n", "d<|im_end|>\nthus</think>f<|im_end|>\n"]
    assert learnt(chats.DROPS_REASONING, messages) == (replies, [SPLIT])


def test_what_cannot_be_learnt_is_remarked_on_or_refused():
    first, reply, second, last = turns("a", "b", "c", "d")
    for template in (CHATML, chats.CHATML_WITH_BLOCKS):
        assert learnt(template, [first, reply | {"weight": 0}, second, last]) == (["d<|im_end|>\n"], [])
        assert learnt(template, [first]) == learnt(template, turns("a", "")) == ([], [NO_REPLY])
    assert learnt(CHATML, [first, reply | {"role": "asistant"}, second, last]) == (["d<|im_end|>\n"], [ODD_ROLE])
    assert learnt(CHATML, turns("", "b")) == (["b<|im_end|>\n"], [NO_QUESTION])
    assert learnt(CHATML, [reply, second, last]) == (["d<|im_end|>\n"], [])
    assert learnt(chats.BARE_MARKERS, [first, reply | {"tool_calls": [CALL]}])[1] == [UNWRITTEN]
    assert learnt(chats.BARE_MARKERS.replace(" + eos_token", ""), [first, reply]) == (["b"], [ENDLESS])
    assert learnt("{{ prefix }}" + CHATML, [first, reply], prefix="<|im_end|>") == (["b<|im_end|>\n"], [])
    with pytest.raises(ValueError, match="reply cannot be found"):
        learnt("{{ messages | length }}" + CHATML, [first, reply])
    with pytest.raises(ValueError, match="unsafe"):
        learnt("{{ messages.__class__.__name__ }}" + CHATML, [first, reply])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """Its separator is also its end-of-turn token."""
    marked_tokenizer(CHATML, "<|im_end|>").save(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def prepare(source, out, tokenizer, *options, code=0):
    ended = command("prepare", source, "--out", out, "--chat", "--tokenizer", tokenizer, *options)
    assert ended.code == code, ended.text
    return ended.text


def test_every_form_and_format_gives_the_same_data(tmp_path, tokenizer):
    pairs = list(pairwise(documents(9, words=3)))
    plain = [{"prompt": a, "completion": b} for a, b in pairs]
    listed = [{"messages": turns(a, b), "prompt": "unused"} for a, b in pairs]
    forms = {
        "plain": plain,
        "sides": [{"prompt": turns(a), "completion": turns(a, b)[1:]} for a, b in pairs],
        "parts": [turns([{"type": "text", "text": a[:2]}, {"type": "text", "text": a[2:]}], b) for a, b in pairs],
        "sharegpt": [{"conversations": [{"from": "human", "value": a}, {"from": "gpt", "value": b}]} for a, b in pairs],
        "nulls": [{"messages": [turn | {"tool_calls": None} for turn in turns(*p)], "tools": None} for p in pairs],
    }
    files = [write_chats(tmp_path / f"{name}.jsonl", records) for name, records in forms.items()]
    files.append(write(tmp_path / "list.json", json.dumps(listed, indent=1)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(listed), parquet := tmp_path / "table.parquet")
    with (table := tmp_path / "sheet.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Completion", "Prompt"), *(pair[::-1] for pair in pairs), ("", "")])
    prepare(write_chats(tmp_path / "want.jsonl", listed), tmp_path / "want", tokenizer)
    for file in (*files, parquet, table):
        prepare(file, tmp_path / file.stem, tokenizer)
        assert read_manifest(tmp_path / file.stem).fingerprint == read_manifest(tmp_path / "want").fingerprint, file


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('{"messages": [', "broken JSON"),
        ('{"question": "a"}', "its fields are: question"),
        ('{"messages": ["a"]}', "message 1 of messages is not of the form"),
        ('{"messages": [{"role": "user", "text": "a"}]}', "has no content"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ('{"prompt": "a", "completion": 4}', "completion holds int 4"),
        ('{"prompt": "\\ud800", "completion": "a"}', "surrogate"),
        ('{"prompt": "a", "completion": [{"role": "assistant", "tool_calls": [1]}]}', "the chat template fails"),
    ],
)
def test_a_bad_record_is_refused_with_its_line(tmp_path, tokenizer, line, named):
    file = write(tmp_path / "a.jsonl", json.dumps({"messages": turns("a", "b")}) + f"\n\n{line}\n")
    said = prepare(file, tmp_path / "out", tokenizer, code=2)
    assert "a.jsonl, line 3" in said and named in said


def test_mistaken_commands_are_refused(tmp_path, tokenizer):
    file, out = write_chats(tmp_path / "a.jsonl", conversations(3)), tmp_path / "out"
    assert "--chat-template plain" in prepare(file, out, FIXTURE, code=2)
    assert "has no chat template" in prepare(file, out, tokenizer, "--chat-template", FIXTURE, code=2)
    assert "is empty" in prepare(file, out, tokenizer, "--chat-template", "", code=2)
    assert "is empty" in prepare(file, out, tokenizer, "--chat-template", write(tmp_path / "t.jinja", "\n"), code=2)
    assert "takes `plain`" in prepare(file, out, tokenizer, "--chat-template", "{{ messages }}", code=2)
    pair = write_chats(tmp_path / "pair.jsonl", [{"prompt": "a", "completion": "b"}])
    assert "need no --text-field" in prepare(pair, out, tokenizer, "--text-field", "prompt", code=2)
    assert "plain text" in prepare(write(tmp_path / "a.txt", "a"), out, tokenizer, code=2)
    assert "add --tokenizer" in command("prepare", file, "--out", out, "--chat").text
    assert "prepare --chat" in command("prepare", file, "--out", tmp_path / "text", "--tokenizer", tokenizer).text
    assert "b.jsonl, line 1" in prepare(write_chats(tmp_path / "b.jsonl", [turns("a")]), out, tokenizer, code=2)
    prepare(file, out, tokenizer)
    assert "already prepared" in prepare(file, out, tokenizer)
    assert "other inputs or settings" in prepare(file, out, tokenizer, "--chat-template", "plain", code=2)


def _only(role):
    return CHATML.replace("in messages", f"in messages if m.role {role}")


NEEDS_SYSTEM = "{% if messages[0].role != 'system' %}{{ raise_exception('no system turn') }}{% endif %}" + CHATML
# A template, and what `prepare` and `generate` say of it. None is for success.
ODD_TEMPLATES = {
    "no replies": (_only("!= 'assistant'"), "does not write the assistant's replies", None),
    "no user": (_only("!= 'user'"), "does not write the user's turns", "leaves out the user turn"),
    "no system": (_only("!= 'system'"), None, "leaves out the system turn"),
    "needs a system turn": (NEEDS_SYSTEM, None, None),
    "map": ({"default": CHATML}, None, None),
    "empty blocks": (CHATML + "{% generation %}.{% endgeneration %}", "blocks do not hold", None),
    "blank": (" ", "does not write", "leaves out"),
    "no Jinja": ("User: {prompt}", "a trial gave 'User: {prompt}'", "leaves out"),
    "syntax": ("\n{% for %}", *["not valid Jinja, at its line 2"] * 2),
    "raises": ("{{ raise_exception('never') }}", *["fails: never"] * 2),
    "surrogate": (CHATML + "{{ '\\ud800' }}", *["surrogates"] * 2),
    "no default": ([{"name": "rag", "template": CHATML}], *["none is the default"] * 2),
    **{repr(value): (value, *["must be Jinja text"] * 2) for value in (7, ["a"], [{"name": "a"}], {"default": 7})},
}


@pytest.mark.parametrize("case", ODD_TEMPLATES)
def test_an_odd_template_works_or_is_refused_with_its_fault(tmp_path, case):
    template, *faults = ODD_TEMPLATES[case]
    save_model(
        model := tmp_path / "model", "model.vocab_size=416", tokenizer=marked_tokenizer().with_chat_template(template)
    )
    file = write_chats(tmp_path / "a.jsonl", [[{"role": "system", "content": "Be kind."}, *turns("a", "b")]])
    prepared = command("prepare", file, "--out", tmp_path / "out", "--chat", "--tokenizer", model)
    replied = command("generate", model, "--chat", "--system", "Hi", "--prompt", "a", "--max-new-tokens", 1)
    for ended, fault in zip((prepared, replied), faults, strict=True):
        assert ended.code == (2 if fault else 0) and (fault or "") in ended.text, ended.text
    assert (UNWRITTEN in prepared.text) == (case == "no system")


def test_the_output_does_not_depend_on_workers_or_a_stop(tmp_path, tokenizer, monkeypatch):
    file = write_chats(tmp_path / "a.jsonl", [*conversations(20), turns("a"), *conversations(20, 1), turns("b")])
    said = prepare(file, tmp_path / "calm", tokenizer)
    assert f"2 of the conversations {NO_REPLY}; the first is {file}, line 21" in said
    for module in (readers, shard_writer):
        monkeypatch.setattr(module, "BATCH_BYTES", 500)
    monkeypatch.setattr(shard_writer, "SAVE_SECONDS", 0)
    saves, write_json = iter(range(5)), shard_writer.write_json

    def fill_the_disk(*arguments):
        if next(saves, None) is None:
            raise OSError("No space left")
        write_json(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(shard_writer, "write_json", fill_the_disk)
        prepare(file, tmp_path / "stopped", tokenizer, code=2)
    prepare(file, tmp_path / "stopped", tokenizer, "--workers", 2)
    assert contents(tmp_path / "stopped") == contents(tmp_path / "calm")


def test_only_conversations_get_the_new_format_and_their_masks_are_verified(tmp_path, tokenizer):
    text = write(tmp_path / "a.jsonl", jsonl(documents(99)))
    command("prepare", text, "--out", tmp_path / "all" / "text", "--tokenizer", tokenizer)
    plain = (tmp_path / "all" / "text" / "manifest.json").read_text()
    assert '"format_version": 1' in plain and '"chat"' not in plain
    prepare(write_chats(tmp_path / "b.jsonl", conversations(99)), out := tmp_path / "all" / "chat", tokenizer)
    assert read_manifest(out).format_version == 2

    def opened(path):
        return open_corpus(config_for(tmp_path, path, "data.seq_len=99"), load_tokenizer(tokenizer))

    assert all(opened(out / name).has_conversations for name in ("*", "shard-00000", "shard-00000.bin"))
    with pytest.raises(UserError, match="list them apart"):
        opened(tmp_path / "all")
    prepare(tmp_path / "b.jsonl", tmp_path / "other", tokenizer, "--chat-template", "plain")
    with pytest.raises(UserError, match="different chat templates"):
        opened([out, tmp_path / "other"])
    (mask := out / "shard-00000.mask").write_bytes(mask.read_bytes()[::-1])
    with pytest.raises(UserError, match="mask does not match its checksum"):
        opened(out)
    (out / "manifest.json").unlink()
    with pytest.raises(UserError, match="needs the manifest"):
        opened(out / "shard-00000")


@given(st.lists(st.integers(1, 20), max_size=40))
def test_best_fit_matches_a_plain_search(lengths):
    rooms = []
    for length, chosen in zip(lengths, best_fit(lengths, 20), strict=True):
        fitting = [room for room in rooms if room >= length]
        rooms += [] if fitting else [20]
        assert rooms[chosen] == min(fitting, default=20)
        rooms[chosen] -= length


def held(samples):
    """The ids and the mask of each conversation in these samples."""
    return [
        (tuple(sample.tokens[sample.documents == n]), tuple(sample.is_target[sample.documents == n]))
        for sample in samples
        for n in range(sample.documents[-1] + 1)
    ]


def one_epoch(corpus):
    epoch = [index for index in range(400) if corpus.origin(index)["epoch"] == 1]
    return held(map(corpus.train_sample, epoch)), held(map(corpus.validation_sample, corpus.validation_plan(999)[0]))


def test_an_epoch_and_validation_hold_each_conversation_that_fits_once_and_whole(tmp_path, tokenizer):
    records = conversations(150)
    records[40] = turns("long " * 99, "b")
    prepare(write_chats(tmp_path / "a.jsonl", records), tmp_path / "out", tokenizer)
    encoder = ChatEncoder(load_tokenizer(tokenizer))
    wanted = [tuple(map(tuple, encoder.encode({"messages": messages})[0][0])) for messages in records]
    seq_len = sorted(len(ids) for ids, _ in wanted)[-5] - 1  # some fill a sample to its last token
    corpus = open_corpus(config_for(tmp_path, tmp_path / "out", f"data.seq_len={seq_len}"))
    train, validation = one_epoch(corpus)
    fitting = [conversation for conversation in wanted if len(conversation[0]) <= seq_len + 1]
    assert sorted(train + validation) == sorted(fitting) and 0 < len(validation) < 15
    said = "\n".join(corpus.describe(8))
    assert f"{150 - len(fitting)} of the 150 conversations do not fit" in said and "a.jsonl, line 41" in said
    with pytest.raises(UserError, match=r"line 41\. Raise data.seq_len"):
        open_corpus(config_for(tmp_path, tmp_path / "out"))


def test_the_packing_and_the_split_are_part_of_the_format(tmp_path):
    prepare(
        write_chats(tmp_path / "a.jsonl", conversations(200)), tmp_path / "out", FIXTURE, "--chat-template", "plain"
    )
    corpus = open_corpus(config_for(tmp_path, tmp_path / "out", "data.seq_len=200"))
    held_out = map(corpus.validation_sample, corpus.validation_plan(corpus.validation_samples)[0])
    samples = [sample.tokens.tolist() for sample in (*map(corpus.train_sample, range(99)), *held_out)]
    assert digest([ids + [corpus.tokenizer.pad_id] * (201 - len(ids)) for ids in samples]) == "cd03bd90a5edef98"


def test_the_sequences_of_one_record_are_held_out_together(tmp_path, tokenizer):
    records = [turns(f"{n} ", "so</think>a", "b", "so</think>c", "d", "e") for n in range(100, 140)]
    template = write(tmp_path / "t.jinja", chats.DROPS_REASONING)
    prepare(write_chats(tmp_path / "a.jsonl", records), tmp_path / "out", tokenizer, "--chat-template", template)
    corpus = open_corpus(config_for(tmp_path, tmp_path / "out", "data.seq_len=99", "data.validation_tokens=500"))
    for part in one_epoch(corpus):
        assert set(Counter(corpus.tokenizer.decode(ids)[:8] for ids, _ in part).values()) == {3}
