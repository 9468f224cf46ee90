"""Turns a conversation into ids by the tokenizer's chat template, and marks the assistant's tokens as the targets.

transformers renders the template. One with `{% generation %}` blocks says itself which text is the assistant's. For any
other, an assistant's turn is what the template adds for it after the generation prompt: the very text that the model
has to write when it is asked. Some templates rewrite a turn once another follows, as to drop its reasoning. Then no one
sequence shows every turn as it is written, and the conversation becomes several.

A marker, such as `<|im_end|>`, is a token only where the template wrote it. Those in the messages are escaped before
rendering. Afterwards the others are replaced by aliases, which alone the encoder knows as tokens.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from megatrain.data.tokenizer.interface import Tokenizer, load_tokenizer
from megatrain.data.tokenizer.json_backend import plain_text_encoder
from megatrain.data.tokenizer.settings import SETTINGS_FILE
from megatrain.errors import UserError
from megatrain.files import digest, expand_home

# For a tokenizer that has no markers of its own. The separator ends every turn, so no text can pass for another turn.
PLAIN_TEMPLATE = r"""{{- bos_token }}
{%- if tools %}{{ 'tools:\n' + tools | tojson + eos_token }}{% endif %}
{%- for message in messages %}
    {{- message.role + ':\n' }}
    {%- set calls = message.tool_calls | tojson if message.tool_calls else '' %}
    {%- set text = message.content | default('') + calls + eos_token %}
    {%- if message.role == 'assistant' %}{% generation %}{{ text }}{% endgeneration %}{% else %}{{ text }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"""

# It begins an escaped marker or an alias. As it is plain ASCII, no filter of a template and no normaliser alters it.
_ESCAPE = "<5f0c9e7b1d3a48c6b2e4"

USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
# What may be remarked on a conversation. Each goes after "N of the conversations".
NO_REPLY = "are left out, as they have no reply by the assistant to learn from"
SPLIT = "are split into several sequences, as the template rewrites a turn once another follows"
UNWRITTEN = "have text, tools or tool calls that the template leaves out or rewrites"
ODD_ROLE = "have a role other than system, developer, user, assistant and tool, whose turns are only context"
NO_QUESTION = "have an empty turn by the user"
ENDLESS = "have no end-of-turn token among their targets, so they do not teach the model to stop"


class ChatSequence(NamedTuple):
    """A conversation's ids, and for each whether the loss counts it."""

    ids: np.ndarray
    is_target: np.ndarray


@dataclass
class _Rendering:
    text: str
    replies: list[tuple[int, int]]
    """Where the assistant's text starts and stops, in characters."""


def read_chat_template(name: str) -> Any:
    """The template that `--chat-template` names: `plain`, a Jinja file, or that of another tokenizer."""
    if name.lower() == "plain":
        return PLAIN_TEMPLATE
    if not (path := expand_home(name)).is_file() and path.suffix not in (".jinja", ".j2", ".txt"):
        try:
            template = load_tokenizer(name).chat_template
        except UserError as error:
            raise UserError(f"--chat-template takes `plain`, a Jinja file or a tokenizer: {error}") from None
        if not template:
            raise UserError(f"--chat-template {name} has no chat template")
        return template
    if path.suffix == ".json":
        raise UserError(f"--chat-template {name} is not a Jinja file; name its folder to use that tokenizer's template")
    try:
        template = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"cannot read the chat template {name}: {error}") from None
    if not template.strip():
        raise UserError(f"the chat template {name} is empty")
    return template


def _templates_by_name(template: Any) -> dict[str, str]:
    """A tokenizer's `chat_template` is one text, or a list of named ones."""
    if isinstance(template, str):
        return {"default": template}
    with suppress(TypeError, KeyError, AttributeError):
        if all(isinstance(text, str) for each in template for text in each.values()):
            return {each["name"]: each["template"] for each in template}
    raise UserError(
        f"the chat_template in the tokenizer's {SETTINGS_FILE} must be Jinja text, or a list of "
        f'{{"name": ..., "template": ...}}, and is {template!r:.60}'
    )


class ChatEncoder:
    """Encodes conversations, as `inputs/chat_records.py` gives them, for a tokenizer that has a chat template.

    `key` is equal for encoders of one tokenizer that give the same results. A conversation that the template refuses
    raises ValueError.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render_with_transformers = render_jinja_template
        self._tokenizer = tokenizer
        self._templates = _templates_by_name(tokenizer.chat_template)
        self._variables = tokenizer.special_tokens
        self.key = digest(self._templates, self._variables)

        tree = json.loads(tokenizer.to_tokenizers().to_str())
        # DeepSeek's turn markers and Qwen's <think> are added tokens that are not special.
        spelt = "".join(self._templates.values())
        added = tree["added_tokens"]
        markers = [dict(t) for t in added if t["special"] or (t["content"].strip() and t["content"] in spelt)]
        self._marker_ids = {marker["content"]: marker["id"] for marker in markers}
        self._any_marker = _any_of(list(self._marker_ids))
        self._any_special = _any_of([marker["content"] for marker in markers if marker["special"]])
        self._escaped_or_marker = re.compile(f"{_ESCAPE}({self._any_marker.pattern})?|{self._any_marker.pattern}")

        for token in added:
            token["special"] = token["content"] in self._marker_ids
        self._encoder = plain_text_encoder(tree)
        rules = ("single_word", "lstrip", "rstrip", "normalized")
        self._encoder.add_tokens([tokenizers.AddedToken(_alias(m["id"]), **{r: m[r] for r in rules}) for m in markers])
        aliases = {self._encoder.token_to_id(_alias(i)): i for i in self._marker_ids.values()}
        self._real_ids = np.arange(max([tokenizer.vocab_size, *aliases]) + 1, dtype=np.int32)
        self._real_ids[list(aliases)] = list(aliases.values())

    @cached_property
    def end_of_turn(self) -> int:
        """The marker that follows a reply, or the separator if the template writes none.

        It is found from a trial conversation, and raises ValueError if nothing could be learnt from that.
        """
        question, reply = "What is 907 + 811?", "It is 1718."
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        try:
            trial = self._render({"messages": messages})
        except ValueError:  # some templates insist on a system turn
            trial = self._render({"messages": [{"role": "system", "content": "Be brief."}, *messages]})
        for text, turns in ((reply, "the assistant's replies"), (question, "the user's turns")):
            if text not in trial.text:
                raise ValueError(f"the chat template does not write {turns}: a trial gave {trial.text!r:.80}")
        if trial.replies and not any(reply in trial.text[start:stop] for start, stop in trial.replies):
            raise ValueError("the chat template's {% generation %} blocks do not hold the assistant's replies")
        marker = self._any_marker.search(trial.text.rpartition(reply)[2])
        return self._marker_ids[marker[0]] if marker else self._tokenizer.eos_id

    @cached_property
    def stop_ids(self) -> set[int]:
        """The tokens that end a reply: those at which the model stops anyway, and `end_of_turn` if it can be found."""
        stops = set(self._tokenizer.stop_ids)
        with suppress(ValueError):  # a template that only writes prompts is enough for generation
            stops.add(self.end_of_turn)
        return stops

    def encode_prompt(self, conversation: dict[str, Any]) -> list[int]:
        """The ids after which the model writes the assistant's next turn.

        A template may shorten the history. It is refused if it drops the last turn, a system turn or the tools.
        """
        conversation = self._escaped(conversation)
        prompt = self._render(conversation, add_generation_prompt=True)
        messages = conversation["messages"]

        def is_ignored(change: dict[str, Any]) -> bool:
            with suppress(ValueError):
                return self._render(conversation | change, add_generation_prompt=True).text == prompt.text
            return False

        for number, message in enumerate(messages):
            if message["role"] in ("system", "developer") or number + 1 == len(messages):
                longer = message | {"content": message.get("content", "") + " and more"}
                if is_ignored({"messages": [*messages[:number], longer, *messages[number + 1 :]]}):
                    raise ValueError(
                        f"the chat template leaves out the {message['role']} turn, so the model would not see it"
                    )
        if conversation.get("tools") and is_ignored({"tools": None}):
            raise ValueError("the chat template leaves out the tools, so the model would not see them")
        return self._encode(prompt).ids.tolist()

    def encode(self, conversation: dict[str, Any]) -> tuple[list[ChatSequence], list[str]]:
        """The sequences to train on, usually one, and what there is to remark on the conversation."""
        conversation = self._escaped(conversation)
        messages = conversation["messages"]
        turns = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        wanted = [number for number in turns if messages[number].get("weight", 1)]
        if not any(messages[number].get("content") or messages[number].get("tool_calls") for number in wanted):
            return [], [NO_REPLY]
        whole = self._render(conversation)
        # No prompt comes before an opening greeting, so only a template's own blocks can make a target of it.
        uses_blocks = whole.replies and wanted == turns
        renderings = [whole] if uses_blocks else self._find_replies(conversation, [n for n in wanted if n], whole.text)
        sequences = [sequence for sequence in map(self._encode, renderings) if sequence.is_target.any()]
        if not sequences:
            return [], [NO_REPLY]
        texts = [rendering.text for rendering in renderings]
        remarks = {
            SPLIT: len(sequences) > 1,
            ODD_ROLE: any(message["role"] not in USUAL_ROLES for message in messages),
            NO_QUESTION: any(message["role"] == "user" and not message.get("content") for message in messages),
            UNWRITTEN: not all(_is_written(text, texts) for text in _texts_of(conversation)),
            ENDLESS: any(self.stop_ids.isdisjoint(ids[is_target].tolist()) for ids, is_target in sequences),
        }
        return sequences, [remark for remark, applies in remarks.items() if applies]

    def _find_replies(self, conversation: dict[str, Any], turns: list[int], whole: str) -> list[_Rendering]:
        """Finds the text of these turns by rendering the conversation up to the start and to the end of each."""
        messages = conversation["messages"]

        def first(count: int, add_generation_prompt: bool = False) -> str:
            return self._render(conversation | {"messages": messages[:count]}, add_generation_prompt).text

        renderings: list[_Rendering] = []
        for turn in turns:
            prompt = first(turn, add_generation_prompt=True)
            text = whole if turn + 1 == len(messages) else first(turn + 1)
            start = _shared_start(prompt, text)
            # The generation prompt may have more than a finished turn has, such as <think>. Nothing else may differ.
            if start < len(prompt) and start < _shared_start(prompt, first(turn)):
                raise ValueError(
                    f"the chat template writes the turns before message {turn + 1} differently once it follows, so the "
                    "reply cannot be found; give a --chat-template with {% generation %} blocks"
                )
            earlier = renderings.pop().replies if renderings and text.startswith(renderings[-1].text) else []
            renderings.append(_Rendering(text, [*earlier, (start, len(text))]))
        if renderings and whole.startswith(renderings[-1].text):
            renderings[-1].text = whole
        return renderings

    def _escaped(self, conversation: dict[str, Any]) -> dict[str, Any]:
        """Escapes the markers in every text. The assistant may write those that are not special, such as <think>."""
        messages = [
            _escape(message, self._any_special if message["role"] == "assistant" else self._any_marker)
            for message in conversation["messages"]
        ]
        return _escape(conversation | {"messages": []}, self._any_marker) | {"messages": messages}

    def _render(self, conversation: dict[str, Any], add_generation_prompt: bool = False) -> _Rendering:
        from jinja2 import TemplateSyntaxError

        name = "tool_use" if "tools" in conversation and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise ValueError("the tokenizer has several chat templates, and none is the default")
        template, variables = self._templates[name], self._variables | conversation
        try:
            texts, replies = self._render_with_transformers(
                [variables.pop("messages")],
                chat_template=template,
                return_assistant_tokens_mask=bool(re.search(r"\{%-?\s*generation\s*-?%\}", template)),
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
            texts[0].encode()  # Jinja's strings may hold what is not Unicode
        except TemplateSyntaxError as error:
            raise ValueError(
                f"the chat template is not valid Jinja, at its line {error.lineno}: {error.message}"
            ) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"the chat template fails: {error}") from None
        return _Rendering(texts[0], replies[0] if replies else [])

    def _encode(self, rendering: _Rendering) -> ChatSequence:
        """As in transformers, a token is a target if any of its characters is the assistant's."""
        places = [(0, 0)]  # pairs of a position in the rendered text and the same in the text that is encoded
        markers = 0

        def unescape(match: re.Match[str]) -> str:
            nonlocal markers
            is_marker = not match[0].startswith(_ESCAPE)
            markers += is_marker
            text = _alias(self._marker_ids[match[0]]) if is_marker else match[1] or ""
            start = match.start() + places[-1][1] - places[-1][0]
            places.extend([(match.start(), start), (match.end(), start + len(text))])
            return text

        text = self._escaped_or_marker.sub(unescape, rendering.text)
        places.append((len(rendering.text), len(text)))
        encoding = self._encoder.encode(text, add_special_tokens=False)
        raw_ids = np.array(encoding.ids, np.int32)
        ids = self._real_ids[raw_ids]
        if np.count_nonzero(ids != raw_ids) != markers:
            raise ValueError("the tokenizer does not find all of the chat template's markers as tokens")
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        is_target = np.zeros(len(ids), bool)
        for start, stop in np.interp(np.reshape(rendering.replies, (-1, 2)), *np.transpose(places)):
            is_target |= (starts < stop) & (stops > start)
        is_target[:1] = False  # nothing comes before it to predict it from
        return ChatSequence(ids, is_target)


def _shared_start(text: str, other: str) -> int:
    """How many characters the two have in common at their start."""
    if other.startswith(text):
        return len(text)
    return next((n for n, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(other))


def _alias(marker_id: int) -> str:
    return f"{_ESCAPE}:{marker_id}>"


def _any_of(texts: list[str]) -> re.Pattern[str]:
    """Matches the longest of the texts that begins at a place, as the tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _escape(value: Any, markers: re.Pattern[str]) -> Any:
    """A copy of a JSON value with `_ESCAPE` before each of these markers."""
    if isinstance(value, dict):
        return {_escape(key, markers): _escape(item, markers) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item, markers) for item in value]
    if not isinstance(value, str):
        return value
    if _ESCAPE in value:
        raise ValueError(f"the text holds {_ESCAPE}, which megatrain reserves")
    return markers.sub(rf"{_ESCAPE}\g<0>", value)


def _texts_of(conversation: dict[str, Any]) -> list[str]:
    """What a template should write of a conversation: each message's text, and the name of each tool and call."""
    messages = conversation["messages"]
    tools = [*conversation.get("tools", ()), *(call for message in messages for call in message.get("tool_calls", ()))]
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)]
    texts = [function.get("name") for function in functions if isinstance(function, dict)]
    texts += [message.get(key) for message in messages for key in ("content", "reasoning_content")]
    return [text.strip() for text in texts if isinstance(text, str)]


def _is_written(text: str, renderings: list[str]) -> bool:
    return any(text in whole or json.dumps(text, ensure_ascii=False)[1:-1] in whole for whole in renderings)
