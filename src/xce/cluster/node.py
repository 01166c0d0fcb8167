"""A node of a shared cluster: its node.toml and the files in its folder."""

from __future__ import annotations

import shutil
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from xce.client.wire import JOURNAL_NAME, SOCKET_NAME
from xce.cluster.transport.subjects import TOKEN, Subjects
from xce.model.errors import ConfigError

Role = Literal["host", "controller", "server"]
_Token = Annotated[str, Meta(pattern=rf"^{TOKEN}\Z")]
_Seconds = Annotated[float, Meta(ge=0.1, le=86400)]

DEFAULT_FOLDER = Path("/var/lib/xce")
FILE_NAME = "node.toml"
IN_ALLOCATION = "XCE_IN_ALLOCATION"  # set in the environment of a node that is another cluster's job
LEAST_ROOM = 64 * 2**20  # bytes, below which a disk counts as full


class Timing(Struct, frozen=True, forbid_unknown_fields=True):
    """The `[timing]` table, in seconds. Nodes need not agree, since each lease is sent with its length."""

    heartbeat: _Seconds = 5  # a host that misses three is unavailable
    leader_lease: _Seconds = 6  # how long a standby waits for a silent leader
    host_lease: _Seconds = 120  # how long a host without a leader lets rerunnable jobs run

    def __post_init__(self) -> None:
        if self.host_lease < self.leader_lease + 3 * self.heartbeat:
            raise ValueError("host_lease must be at least leader_lease plus three heartbeats, to outlast a failover")


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """The content of node.toml. Relative paths start from its folder."""

    cluster: _Token
    name: str
    token: _Token  # the NATS user that the certificate maps to
    roles: tuple[Role, ...]
    servers: Annotated[tuple[str, ...], Meta(min_length=1)]  # tls://HOST:PORT
    replicas: Annotated[int, Meta(ge=1, le=5)] = 1  # of the streams, when this node creates them
    ca: str = "ca.pem"
    certificate: str = "node.pem"
    key: str = "node.key"
    socket: str = SOCKET_NAME
    report_script: str | None = None  # a shell command that prints a resource's name and amount on each line
    timing: Timing = Timing()


class Node:
    """One machine's settings and paths in a shared cluster."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder = folder.absolute()
        self.settings = settings
        self.name, self.token, self.roles, self.timing = settings.name, settings.token, settings.roles, settings.timing
        self.subjects = Subjects(settings.cluster)
        self.ca, self.certificate, self.key = folder / settings.ca, folder / settings.certificate, folder / settings.key
        self.socket = folder / settings.socket
        self.lock = folder / "node.lock"  # holds the id of the process that runs the roles
        self.conf_dir = folder / "conf"  # where LSF's clients find lsf.conf
        self.host_lease = folder / "lease"  # until when rerunnable jobs may run
        # Only on a controller
        self.journal = folder / JOURNAL_NAME
        self.controller_lock = folder / "controller.lock"  # holds the id of its process
        self.config_file = folder / "xce.toml"
        self.seed = folder / "seed"
        self.standby_problem = folder / "standby-problem"  # exists while it cannot replay the stream, and says why

    @property
    def has_room(self) -> bool:
        """Whether the folder's disk has enough free space."""
        return shutil.disk_usage(self.folder).free >= LEAST_ROOM

    @property
    def has_met_leader(self) -> bool:
        """Whether the node has ever been connected to a leader."""
        return self.conf_dir.exists()  # a leader's first message fills it

    @classmethod
    def read(cls, folder: Path) -> Node:
        """Load the node in `folder`. Raises ConfigError."""
        path = folder / FILE_NAME
        try:
            return cls(folder, msgspec.convert(tomllib.loads(path.read_text(encoding="utf-8-sig")), Settings))
        except FileNotFoundError:
            raise ConfigError(f"{folder} holds no {FILE_NAME}. Make it a node with 'xce join BUNDLE'") from None
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
        except (tomllib.TOMLDecodeError, msgspec.ValidationError, UnicodeDecodeError) as error:
            raise ConfigError(f"{path}: {error}") from None
