"""Reads a record of a chat dataset as one conversation, in the form that transformers' chat templates take.

| Form | Record |
|---|---|
| transformers, OpenAI | `{"messages": [{"role": ..., "content": ...}, ...]}` |
| ShareGPT | `{"conversations": [{"from": ..., "value": ...}, ...]}` |
| Prompt and completion | `{"prompt": ..., "completion": ...}`, each a text or a list of messages |

An assistant's message with `"weight": 0` is only context, as in OpenAI's format. So is one inside a prompt.
"""

import json
from typing import Any

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}


def conversation_of(record: Any, field: str | None, with_completion: bool = True) -> dict[str, Any]:
    """The template's variables for a record: `messages`, and any such as `tools`.

    `field` names the field of the messages, if the user did. Without `with_completion`, a prompt is read alone, for
    generation. It raises ValueError, to which the caller adds the place.
    """
    if not isinstance(record, dict):
        raise ValueError('it is not a record such as {"messages": [...]}')
    # A table has every field in every row, so a null is a field that this record lacks.
    given = {key: value for key, value in record.items() if value is not None}
    if field in ("prompt", "completion") and isinstance(given.get(field), str) and given[field][:1] != "[":
        raise ValueError(f"its {field} is no list of messages; a prompt and a completion need no --text-field")
    names = (field,) if field else MESSAGE_FIELDS
    if name := next((name for name in names if name in given), None):
        messages = _messages(_parsed(given[name], name), name)
    elif not field and "prompt" in record and ("completion" in record or not with_completion):
        prompt = _side(given.get("prompt", ""), "user", "prompt")
        messages = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
        messages += _side(given.get("completion", ""), "assistant", "completion") if with_completion else []
    elif any(name in record for name in names):
        messages = []
    else:
        wanted = repr(field) if field else "'messages', nor 'prompt'" + " and 'completion'" * with_completion
        advice = ". Rename them, or name one that lists the messages with --text-field" * with_completion
        raise ValueError(f"it has no field {wanted}; its fields are: {', '.join(record)[:1000]}{advice}")
    if given.get("system") and messages and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": given["system"]}, "system"))
    variables = _parsed(given.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise ValueError("chat_template_kwargs must be an object")
    tools = {"tools": _list(_parsed(given["tools"], "tools"), "tools")} if given.get("tools") else {}
    return {key: value for key, value in variables.items() if value is not None} | tools | {"messages": messages}


def _parsed(value: Any, name: str) -> Any:
    """Tables often hold a list or an object as the text of its JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise ValueError(f"{name} holds the text {value[:40]!r}, which is not JSON") from None


def _list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{name} holds {type(value).__name__} {str(value)[:40]}, not a list")
    return value


def _side(value: Any, role: str, name: str) -> list[dict[str, Any]]:
    """The messages of a prompt or of a completion."""
    return _messages(value, name) if isinstance(value, list) else [_message({"role": role, "content": value}, name)]


def _messages(value: Any, name: str) -> list[dict[str, Any]]:
    return [_message(message, f"message {number} of {name}") for number, message in enumerate(_list(value, name), 1)]


def _message(value: Any, name: str) -> dict[str, Any]:
    """A message with a `role`, with its `content` as one text, and without null fields, as transformers drops those."""
    keys: Any = {"from": "role", "value": "content"}
    message = {keys.get(k, k): v for k, v in value.items() if v is not None} if isinstance(value, dict) else {}
    if not isinstance(role := message.get("role"), str):
        raise ValueError(f'{name} is not of the form {{"role": "user", "content": "..."}}')
    message["role"] = ROLES.get(role.strip().lower(), role)
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        message["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise ValueError(f"{name} holds {type(content).__name__} {str(content)[:40]}, not text")
    elif not {"content", "value", "tool_calls"} & value.keys():
        raise ValueError(f"{name} has no content; its fields are: {', '.join(value)[:300]}")
    if "tool_calls" in message:
        message["tool_calls"] = _list(_parsed(message["tool_calls"], "tool_calls"), f"tool_calls in {name}")
    else:
        message.setdefault("content", "")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"{name} has the weight {message['weight']!r}, which must be 0 or 1")
    return message
