"""Matching `gmodel` against a GPU's model name, word by word.

The driver says `Tesla V100-SXM2-32GB`, LSF says `TeslaV100_SXM2_32GB`, and users write `TeslaV100` or `V100`.
"""

import re
from itertools import accumulate

# LSF drops the spaces from a name, so these words are recognised where nothing separates them.
_BRANDS = "nvidia|tesla|geforce|quadro|titan|rtx|gtx|amd|radeon|instinct"
_VARIANTS = r"pcie|sxm[0-9]?|nvl|hbm[0-9]e?|(?:141|[0-9]{2})gb|(?<=[0-9])(?:ti|super|ada)"
_SEPARATOR = re.compile(rf"[^a-z0-9]+|({_BRANDS}|{_VARIANTS})")
_VENDORS = frozenset({"nvidia", "tesla", "amd"})  # a site's own name for a card may leave them out


def model_matches(wanted: str, model: str) -> bool:
    """Whether every word of `wanted` is a whole word of `model`: `A10` is not `A100`, nor `A10G`."""
    asked, words = _words(wanted), _words(model)
    if _VENDORS.isdisjoint(words):
        asked = [word for word in asked if word not in _VENDORS] or asked
    fused = "".join(asked)
    return set(asked) <= set(words) or any(fused in accumulate(words[start:]) for start in range(len(words)))


def _words(name: str) -> list[str]:
    return [word for word in _SEPARATOR.split(name.lower()) if word]
