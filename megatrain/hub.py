"""Tells names on the Hugging Face hub from local paths, and downloads a model's files into the hub's cache.

It also sorts the hub's failures into two kinds: an outage is a `TemporaryError`, which the launch scripts retry, and
anything else is a `UserError`.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from megatrain.errors import TemporaryError, UserError
from megatrain.files import expand_home

PREFIX = "hf:"
ANSWER_SECONDS = 10
# Patterns for `download`.
CONFIG_FILES = ("config.json",)
WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "generation_config.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    "tokenization_*.py",  # It holds the splitting rule of a tiktoken.model. It is parsed, and never run.
)
# The base classes of network failures in Python, httpx and requests. Which client the hub's library uses varies.
_NETWORK_ERRORS = {"ConnectionError", "TimeoutError", "TransportError", "Timeout", "ChunkedEncodingError"}
_FILE_SUFFIXES = (".json", ".model", ".yaml", ".safetensors")


def hub_name(given: str | Path, owner_optional: bool = False) -> str | None:
    """The repository that `given` names, or None if it is a path, whether or not that path exists.

    `hf:owner/name` always means the hub. So does `owner/name`, unless there is a folder `owner`: `runs/typo` is a
    mistyped path, and must not fetch a stranger's model. `owner_optional` admits old names such as `gpt2`.
    """
    text = str(given)
    if expand_home(text).exists():
        return None
    if text.startswith(PREFIX):
        return text.removeprefix(PREFIX)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) or text.endswith(_FILE_SUFFIXES):
        return None
    owner, slash, _ = text.partition("/")
    if slash:
        return None if os.path.exists(owner) else text
    return text if owner_optional else None


def _is_outage(error: BaseException | None) -> bool:
    """Whether the network or the server failed. The libraries wrap such errors in their own, so causes count too."""
    outage = False
    while error:
        classes = {cls.__name__ for cls in type(error).__mro__}
        if "OfflineModeIsEnabled" in classes:
            return False
        status = getattr(getattr(error, "response", None), "status_code", 0)
        outage = outage or bool(classes & _NETWORK_ERRORS) or status >= 500 or status in (408, 429)
        error = error.__cause__ or error.__context__
    return outage


@contextmanager
def hub_errors(what: str) -> Iterator[None]:
    """Turns an outage into a TemporaryError and any other failure into a UserError. `what` begins the message."""
    try:
        yield
    except (UserError, TemporaryError):
        raise
    except Exception as error:  # the libraries' errors share no base class
        if _is_outage(error):
            reason = str(error).strip().partition("\n")[0]
            raise TemporaryError(f"{what}: the Hugging Face hub does not answer ({reason}); try again later") from None
        raise UserError(f"{what}: {error}") from None


def download(name: str, patterns: Sequence[str]) -> Path:
    """Downloads the files of a model that match the patterns, and returns their folder in the hub's cache.

    If the hub cannot be reached, an earlier download serves.
    """
    from huggingface_hub import model_info, snapshot_download

    unreachable = None
    try:
        model_info(name, timeout=ANSWER_SECONDS)  # snapshot_download would wait without limit for this first answer
    except Exception as error:  # the client's errors share no base class
        unreachable = error
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), local_files_only=unreachable is not None))
    except Exception as error:
        cause = unreachable or error
        reason = str(cause).strip().partition("\n")[0]
        # If the hub never answered, this may be a mistyped path on a machine without a network. No retry mends that.
        never_answered = unreachable is not None and getattr(unreachable, "response", None) is None
        raise (TemporaryError if _is_outage(cause) and not never_answered else UserError)(
            f"{name} does not exist on disk, and cannot be fetched from the Hugging Face hub: {reason}"
        ) from None
