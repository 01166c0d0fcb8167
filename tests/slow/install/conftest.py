from tests.fast.server.conftest import _own_folder  # noqa: F401
