import pytest

from tests.fast.web.helpers import dashboard


@pytest.fixture
def address(client):
    with dashboard() as printed:
        yield printed
