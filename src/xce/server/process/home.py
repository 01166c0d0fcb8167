"""A private cluster's folder, `XCE_HOME`, and the options that are saved in it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import msgspec

from xce.client.wire import JOURNAL_NAME, LOCK_NAME, LOG_NAME, SOCKET_NAME
from xce.config.source import MAX_BYTES
from xce.model.errors import ConfigError
from xce.util.system import write_atomic


class Options(msgspec.Struct, frozen=True, omit_defaults=True):
    """The flags of `xce up`. They are remembered, so that a restart after a crash gives the same cluster."""

    config: str | None = None  # an absolute path
    slots: int | None = None

    @classmethod
    def decode(cls, text: str | bytes) -> Options:
        return msgspec.json.decode(text, type=cls)


@dataclass(frozen=True)
class Home:
    """The paths of the files in a cluster's folder."""

    path: Path

    @property
    def socket(self) -> Path:
        return self.path / SOCKET_NAME

    @property
    def lock(self) -> Path:
        return self.path / LOCK_NAME

    @property
    def journal(self) -> Path:
        return self.path / JOURNAL_NAME

    @property
    def log(self) -> Path:
        return self.path / LOG_NAME

    @property
    def conf_dir(self) -> Path:
        """The folder in which LSF's clients find lsf.conf."""
        return self.path / "conf"

    @property
    def _options(self) -> Path:
        return self.path / "options.json"

    def last_options(self) -> Options:
        """Return the options of the last `xce up`."""
        try:
            return Options.decode(self._options.read_bytes())
        except FileNotFoundError:
            return Options()
        except msgspec.DecodeError as error:
            raise ConfigError(f"{self._options} is damaged ({error}). Start with 'xce up --reset'") from None

    def remember(self, options: Options) -> None:
        """Save the options for the next start."""
        write_atomic(self._options, msgspec.json.encode(options))

    def config_file(self, options: Options) -> Path | None:
        """Return the configuration file to use, if there is one."""
        if options.config is not None:
            return Path(options.config)
        own = self.path / "xce.toml"
        return own if own.exists() or own.is_symlink() else None


def read_config_file(path: Path) -> bytes:
    """Return a configuration file's bytes. Raises ConfigError."""
    try:
        if path.exists() and not path.is_file():  # it is read again at each restart, and a pipe would block
            raise ConfigError(f"The configuration {path} is not a regular file")
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"The configuration {path} is larger than {MAX_BYTES // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(
            f"Cannot read the configuration {path}: {error.strerror}. "
            "Name another with 'xce up --config', or none with 'xce up --reset'"
        ) from None
