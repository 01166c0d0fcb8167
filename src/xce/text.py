"""Names, numbers and columns as people read them. LSF's own ways are in `xce.lsf.text`."""

from collections.abc import Iterable


def nearest(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `name` most likely stands for, if any is close."""
    from difflib import get_close_matches  # slow to import, and only a mistake needs it

    by_lower = {candidate.lower(): candidate for candidate in names}
    word = name[:100].lower()
    close = get_close_matches(word, by_lower, n=1) or [c for c in by_lower if len(word) > 2 and word in c]
    return by_lower[close[0]] if close else None


def suggestion(name: str, names: Iterable[str]) -> str:
    """The end of a sentence that suggests the likeliest of `names`, or nothing."""
    match = nearest(name, names)
    return f"; did you mean {match}?" if match else ""
