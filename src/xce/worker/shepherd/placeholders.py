"""Substitutes an item into a sweep's command, so that no shell ever parses the item."""

import os
import re
from collections.abc import Callable, Sequence

_IN_SCRIPT = rb"""\$\{#\}|%s|\$\(|[()\\'"]"""
_SHELLS = frozenset(b"sh ash bash dash ksh mksh zsh".split())
_SCRIPT_OPTION = re.compile(rb"-[a-zA-Z]*c[a-zA-Z]*")

_Forms = dict[bytes, tuple[bytes, Callable[[bytes, int], bytes]]]  # by placeholder: its variable and its value
_FORMS: _Forms = {
    b"{}": (b"XCE_ITEM", lambda item, _: item),
    b"{#}": (b"XCE_ITEM_NUMBER", lambda _, number: b"%d" % number),
    b"{.}": (b"XCE_ITEM_1", lambda item, _: os.path.splitext(item)[0]),
    b"{/}": (b"XCE_ITEM_2", lambda item, _: os.path.basename(item)),
    b"{//}": (b"XCE_ITEM_3", lambda item, _: os.path.dirname(item) or b"."),
    b"{/.}": (b"XCE_ITEM_4", lambda item, _: os.path.splitext(os.path.basename(item))[0]),
}


class Template:
    """A sweep's command with placeholders such as {}. If it has none, the item becomes its last argument.

    A custom `placeholder` replaces {}, as with xargs -I. Then the item is never appended, and argv[0] is left alone.
    """

    def __init__(self, argv: Sequence[bytes], placeholder: bytes = b"") -> None:
        self._whole = whole = placeholder or b"{}"
        self._forms = forms = {whole: _FORMS[b"{}"]} | {
            k: form for k, form in _FORMS.items() if k not in (whole, b"{}")
        }
        self._pattern = pattern = re.compile(b"|".join(map(re.escape, forms)))
        self.appends_item = not placeholder and not any(map(pattern.search, argv))
        self._argv = [*argv, whole] if self.appends_item else list(argv)
        script = _script_index(argv)
        in_script = [] if script is None else pattern.findall(argv[script])
        if script is not None:
            self._argv[script] = _with_variables(argv[script], forms, pattern)
        self.script_variables = sorted({forms[found][0] for found in in_script})
        self._exported = dict([_FORMS[b"{}"], _FORMS[b"{#}"], *map(forms.__getitem__, in_script)])
        skipped = (script, None if whole == b"{}" else 0)
        self._indices = [
            index for index, word in enumerate(self._argv) if index not in skipped and pattern.search(word)
        ]
        self.program = None if 0 in self._indices else self._argv[0]
        """The program to run, or None if it depends on the item."""

    def fill(self, item: bytes, number: int, variables: dict[bytes, bytes]) -> list[bytes]:
        argv = self._argv.copy()
        for index in self._indices:
            if argv[index] == self._whole:
                argv[index] = item
            else:
                argv[index] = self._pattern.sub(lambda found: self._forms[found[0]][1](item, number), argv[index])
        for name, value in self._exported.items():
            variables[name] = value(item, number)
        return argv


def _script_index(argv: Sequence[bytes]) -> int | None:
    """Find the index of TEXT in `sh -c TEXT`, even behind a wrapper, as in `nice bash -e -c TEXT`."""
    shell = next((index for index, word in enumerate(argv) if os.path.basename(word) in _SHELLS), len(argv))
    option = next((index for index in range(shell + 1, len(argv)) if _SCRIPT_OPTION.fullmatch(argv[index])), len(argv))
    return next((index for index in range(option + 1, len(argv)) if not argv[index].startswith(b"-")), None)


def _with_variables(script: bytes, forms: _Forms, placeholders: re.Pattern[bytes]) -> bytes:
    """Replace the placeholders in shell text with references to variables.

    A shell does not parse a variable's value, so the item stays text even if the quoting is misjudged here.
    """
    inside = [b"("]  # the quotes and parentheses that are open
    escaped_at = -1

    def step(found: re.Match[bytes]) -> bytes:
        nonlocal escaped_at
        token, context = found[0], inside[-1]
        if found.start() == escaped_at:
            return token
        if token in forms:
            variable = b"${%s}" % forms[token][0]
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

    return re.sub(_IN_SCRIPT % placeholders.pattern, step, script)
