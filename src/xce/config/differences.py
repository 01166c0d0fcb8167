"""Finds the keys that differ between two configuration files, for the audit log. It never shows a value."""

from collections.abc import Iterator, Mapping
from zlib import crc32

from xce.config.source import Source

Checksums = dict[str, int]  # of each value, by its key's dotted path

_NAMED = 20  # keys of each sort in a description


def checksums(text: bytes) -> Checksums:
    """Summarise a valid configuration file. Its comments and layout make no difference."""
    return dict(_flatten("", Source(text, "xce.toml").tables()))


def _flatten(path: str, value: object) -> Iterator[tuple[str, int]]:
    if isinstance(value, dict) and (value or not path):
        for key, inner in value.items():
            yield from _flatten(f"{path}.{key}" if path else key, inner)
    else:
        yield path, crc32(ascii(value).encode())


def describe_differences(before: Mapping[str, int], after: Mapping[str, int]) -> str:
    """Such as `changed queues.normal.priority; added limits.big.slots`."""
    sorts = {
        "changed": [key for key in after if key in before and before[key] != after[key]],
        "added": [key for key in after if key not in before],
        "removed": [key for key in before if key not in after],
    }
    parts = [
        f"{verb} {', '.join(key[:100] for key in keys[:_NAMED])}"
        + (f" and {len(keys) - _NAMED:,} more" if len(keys) > _NAMED else "")
        for verb, keys in sorts.items()
        if keys
    ]
    return "; ".join(parts) or "no key changed"
