"""Joins the words of bsub's command into the text that the job's shell reads.

LSF lets the shell read nearly every word again. By default XCE quotes all but the words that are plainly meant for it.
"""

import re
import shlex
from collections.abc import Iterator
from itertools import pairwise

_JOB_VARIABLE = re.compile(r"(\$LSB?_\w+|\$\{LSB?_[\w:%#+=/.-]+\})", re.ASCII)
_OPERATORS = frozenset({"|", "||", "|&", "&", "&&", ";"})
_REDIRECT = r"(?:[0-9]?(?:>>|>\||>&|<&|<>|>|<)|&>>?)"
_FILE = r"""(?!=)(?:\$\{\w++\}|[^\s<>|&;()'"`\\{}*?\[\]^#])++"""
_REDIRECT_OPERATOR = re.compile(_REDIRECT)
_REDIRECTIONS = re.compile(rf"(?:{_REDIRECT} *+{_FILE} *+)++")
_FILE_NAME = re.compile(_FILE)
_FIND_ACTIONS = frozenset({"-exec", "-execdir", "-ok", "-okdir"})
_ESCAPED_BY_LSF = re.compile(r"""(["'\\()])""")


def ends_in_background(command: bytes) -> bool:
    """Whether shell text ends with the operator `&`."""
    command = command.rstrip()
    return command.endswith(b"&") and not command.endswith((b"&&", b"\\&"))


def join_arguments(words: list[str], *, strict: bool) -> str:
    """The shell text for the words after the first. `strict` gives LSF's rule."""
    return " ".join(map(_quote_like_lsf, words) if strict else _quote_ordinary_words(words))


def _quote_ordinary_words(words: list[str]) -> Iterator[str]:
    in_find_action = _find_action_positions(words)
    follows_redirect = False
    for position, word in enumerate(words):
        is_redirect = bool(_REDIRECT_OPERATOR.fullmatch(word))
        is_syntax = is_redirect or word in _OPERATORS or bool(_REDIRECTIONS.fullmatch(word))
        if position in in_find_action:
            is_syntax = is_redirect = False
        if is_syntax or (follows_redirect and _FILE_NAME.fullmatch(word)):
            yield word
        else:
            yield _quote_around_variables(word, shlex.quote(word))
        follows_redirect = is_redirect


def _find_action_positions(words: list[str]) -> set[int]:
    """The positions of the words from each `-exec` of find to the `;` or `{} +` that ends it."""
    positions: set[int] = set()
    start = None
    for position, (previous, word) in enumerate(pairwise(["", *words])):
        if start is None:
            start = position if word in _FIND_ACTIONS else None
        elif word == ";" or (previous, word) == ("{}", "+"):
            positions.update(range(start, position + 1))
            start = None
    return positions


def _quote_around_variables(word: str, otherwise: str) -> str:
    """Leave $LSB_* and $LS_* to the shell. As in LSF, a word with spaces keeps them: it is often a script for sh -c."""
    parts = _JOB_VARIABLE.split(word)
    if len(parts) == 1 or " " in word:
        return otherwise
    return "".join(part if position % 2 or not part else shlex.quote(part) for position, part in enumerate(parts))


def _quote_like_lsf(word: str) -> str:
    if " " in word:
        return f"'{word}'" if '"' in word or "$" in word else f'"{word}"'
    if word.startswith("$"):
        return _quote_around_variables(word, shlex.quote(word))
    return _ESCAPED_BY_LSF.sub(r"\\\1", word)


def quote_program(word: str) -> str:
    """The first word by the default rule, unless it has spaces and names no program."""
    return next(_quote_ordinary_words([word]))
