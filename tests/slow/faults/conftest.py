from tests.fast.server.conftest import _own_folder, home  # noqa: F401
