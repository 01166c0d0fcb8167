from tests.slow.cluster.conftest import pytest_runtest_makereport  # noqa: F401
