"""Generates the reference pages that derive from declarations in the source. Run `python -m tools.reference`.

Each page has a module with `PAGE`, its path from the repository's root, and `render()`, which returns its text.
"""

from pathlib import Path

from tools.reference import configuration

ROOT = Path(__file__).parents[2]
GENERATORS = (configuration,)
