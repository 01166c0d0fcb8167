"""Generates the reference pages that derive from declarations in the source. Run `python -m tools.reference`.

Each page has a module with `PAGE`, its path from the repository's root, and `render()`, which returns its text.
"""

from pathlib import Path

from tools.reference import api_keywords, configuration, job_options

ROOT = Path(__file__).parents[2]
GENERATORS = (api_keywords, configuration, job_options)
