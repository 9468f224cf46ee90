"""Defines the exceptions that the command line reports without a traceback, and a hint for misspelt names."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The command line prints the message without a traceback and exits 2."""


class TemporaryError(Exception):
    """A service is down, and the same command may work later. The launch scripts start such a job again."""

    exit_code = 69  # EX_UNAVAILABLE


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the nearest choice, or all of them if none is near."""
    choices = list(choices)
    near = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(choices)}."
