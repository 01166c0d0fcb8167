"""Puts an item into a sweep's command, in such a way that no shell reads it."""

import os
import re
from collections.abc import Callable, Sequence

_PLACEHOLDER = re.compile(rb"\{(?:|\.|/|//|/\.|#)\}")
_IN_SCRIPT = re.compile(rb"""\$\{#\}|%s|\$\(|[()\\'"]""" % _PLACEHOLDER.pattern)
_SHELLS = frozenset(b"sh ash bash dash ksh mksh zsh".split())
_SCRIPT_OPTION = re.compile(rb"-[a-zA-Z]*c[a-zA-Z]*")

_FORMS: dict[bytes, tuple[bytes, Callable[[bytes, int], bytes]]] = {
    b"{}": (b"XCE_ITEM", lambda item, _: item),
    b"{#}": (b"XCE_ITEM_NUMBER", lambda _, number: b"%d" % number),
    b"{.}": (b"XCE_ITEM_1", lambda item, _: os.path.splitext(item)[0]),
    b"{/}": (b"XCE_ITEM_2", lambda item, _: os.path.basename(item)),
    b"{//}": (b"XCE_ITEM_3", lambda item, _: os.path.dirname(item) or b"."),
    b"{/.}": (b"XCE_ITEM_4", lambda item, _: os.path.splitext(os.path.basename(item))[0]),
}


class Template:
    """A command with no placeholder gets the item as its last word."""

    def __init__(self, words: Sequence[bytes]) -> None:
        self._words = list(words) if any(map(_PLACEHOLDER.search, words)) else [*words, b"{}"]
        self._exported = {b"{}", b"{#}"}
        script = _script_place(words)
        if script is not None:
            self._exported.update(_PLACEHOLDER.findall(words[script]))
            self._words[script] = _with_variables(words[script])
        self._places = [at for at, word in enumerate(self._words) if at != script and _PLACEHOLDER.search(word)]
        self.program = None if 0 in self._places else self._words[0]
        """None if it depends on the item."""

    def fill(self, item: bytes, number: int, variables: dict[bytes, bytes]) -> list[bytes]:
        words = self._words.copy()
        for at in self._places:
            is_whole = words[at] == b"{}"
            words[at] = (
                item if is_whole else _PLACEHOLDER.sub(lambda found: _FORMS[found[0]][1](item, number), words[at])
            )
        for form in self._exported:
            name, value = _FORMS[form]
            variables[name] = value(item, number)
        return words


def _script_place(words: Sequence[bytes]) -> int | None:
    """Of the text in `sh -c TEXT`, wherever that stands, as in `nice bash -e -c TEXT`."""
    shell = next((at for at, word in enumerate(words) if os.path.basename(word) in _SHELLS), len(words))
    option = next((at for at in range(shell + 1, len(words)) if _SCRIPT_OPTION.fullmatch(words[at])), len(words))
    return next((at for at in range(option + 1, len(words)) if not words[at].startswith(b"-")), None)


def _with_variables(script: bytes) -> bytes:
    """A shell does not parse what a variable expands to, so the item stays text even if a quote is misjudged here."""
    inside = [b"("]  # the quotes and parentheses that are open
    escaped_at = -1

    def step(found: re.Match[bytes]) -> bytes:
        nonlocal escaped_at
        token, context = found[0], inside[-1]
        if found.start() == escaped_at:
            return token
        if token in _FORMS:
            variable = b"${%s}" % _FORMS[token][0]
            return {b'"': b"%s", b"'": b"'\"%s\"'", b"(": b'"%s"', b"$((": b"%s"}[context] % variable
        if token == context and token != b"(":
            inside.pop()
        elif context == b"'":
            pass
        elif token == b"\\":
            escaped_at = found.end()
        elif token == b"$(" or (token == b"(" and context != b'"'):
            is_sum = context == b"$((" or script.startswith(b"$((", found.start())
            inside.append(b"$((" if is_sum else b"(")
        elif token in (b"'", b'"') and context != b'"':
            inside.append(token)
        elif token == b")" and context != b'"' and len(inside) > 1:
            inside.pop()
        return token

    return _IN_SCRIPT.sub(step, script)
