"""The generated reference pages."""

import pytest

from tools.reference import GENERATORS, ROOT


@pytest.mark.parametrize("generator", GENERATORS, ids=lambda generator: generator.PAGE)
def test_the_committed_page_is_up_to_date(generator):
    assert (ROOT / generator.PAGE).read_text() == generator.render(), "Run: python -m tools.reference"
