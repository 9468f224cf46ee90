"""Conversations, chat templates and a tokenizer with turn markers, for the tests of fine-tuning."""

import json
import random
from functools import cache

import tokenizers

from megatrain.data import Tokenizer
from tests.data.corpora import documents, write

_LOOP = "{%% for m in messages %%}%s{%% endfor %%}{%% if add_generation_prompt %%}%s{%% endif %%}"
_HEAD, _ASK = "{{ '<|im_start|>' + m.role + '\\n' }}", "{{ '<|im_start|>assistant\\n' }}"
_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}"
_BODY = "{{ m.content | trim }}" + _CALLS + "{{ '<|im_end|>\\n' }}"
_MARKED = "{%% if m.role == 'assistant' %%}{%% generation %%}%s{%% endgeneration %%}{%% else %%}%s{%% endif %%}"
_TOOLS = "{% if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
CHATML = _TOOLS + _LOOP % (_HEAD + _BODY, _ASK)
CHATML_WITH_BLOCKS = _TOOLS + _LOOP % (_HEAD + _MARKED % (_BODY, _BODY), _ASK)
# In DeepSeek's manner: the markers are not special tokens, and a reply ends in the separator.
_REPLY = "{{ m.content + eos_token }}"
_OTHER = "{% if m.role == 'assistant' %}<Assistant>REPLY{% else %}<User>{{ m.content }}{% endif %}"
BARE_MARKERS = _LOOP % (_OTHER.replace("REPLY", _REPLY), "<Assistant>")
BARE_MARKERS_WITH_BLOCKS = BARE_MARKERS.replace(_REPLY, "{% generation %}" + _REPLY + "{% endgeneration %}")
# In Qwen3's manner: only the last turn keeps its reasoning.
_KEPT = "{{ (m.content if loop.last else m.content.split('</think>')[-1]) + '<|im_end|>\\n' }}"
DROPS_REASONING = _LOOP % (_HEAD + _KEPT, _ASK)
MARKERS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<User>", "<Assistant>", "<tool_call>", "</think>"]


@cache
def _model():
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator([*documents(100), *["assistant user system <| |>"] * 500], trainer)
    model.add_special_tokens(MARKERS[:3])
    model.add_tokens(MARKERS[3:])
    return model.to_str().encode()


@cache
def marked_tokenizer(template=None, eos="<|endoftext|>"):
    return Tokenizer(_model(), {"eos_token": eos} | ({"chat_template": template} if template else {}))


def turns(*texts):
    """Messages by the user and the assistant in turn."""
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def conversations(count, seed=0, words=2):
    """Each is different, and has one or two replies."""
    texts, rng = iter(documents(4 * count, seed, words)), random.Random(seed)
    return [turns(*(next(texts) for _ in range(rng.choice((2, 2, 4))))) for _ in range(count)]


def write_chats(path, records):
    """A list of messages stands for a record of them."""
    records = [{"messages": record} if isinstance(record, list) else record for record in records]
    return write(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
