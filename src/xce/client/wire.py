"""The client's connection to the daemon, and its frames: a type byte, a four-byte big-endian length, the payload."""

import _socket
import os
import time

VERSION = b"1"
HEADER = 5
MAX_FRAME = 32 * 2**20
SOCKET_NAME = "daemon.sock"
CONTROLLER_SUFFIX = ".controller"  # after a node's socket: the one on which its controller reports its own status
JOURNAL_NAME = "journal.db"
LOCK_NAME = "daemon.lock"
LOG_NAME = "daemon.log"
SITE_FILE = "/etc/xce/server"
SHUT_DOWN = "The cluster was shut down"
NO_LEADER = "Cannot reach the cluster from"  # the start of a node's error while the cluster has no leader
REVOKED = "This host has been revoked"  # in such an error, these two mean that waiting will not help
NOT_A_MEMBER = "This host is not a member of the cluster"

# A connection's first frame says what kind of connection it is. Both sides of a newer XCE say that they can resume
# where an older daemon does not look: a CALL between the two digits of `terminals`, and a JOB with a final newline.
CAN_RESUME = "r"  # followed by the last RESUME_POINT's state, if any, and then by "@" and the OUTPUT_AT reached
CALL = b"C"  # joined by NUL: VERSION, command, key, cwd, umask, terminals, number of words, words, environment
REQUEST = b"R"  # JSON: {"name", "arguments"}
JOB = b"J"  # from an interactive job: b"JOB ELEMENT ATTEMPT"
TASK = b"T"  # from blaunch: b"JOB ELEMENT KEY HOST"
SHEPHERD = b"K"  # from the shepherd that was asked to serve a TASK: its ticket
FIRST_FRAMES = CALL + REQUEST + JOB + TASK + SHEPHERD

# From the daemon.
OUT = b"o"
ERR = b"e"
READ = b"r"  # b"LIMIT" for standard input, or b"LIMIT PATH"
PEEK = b"p"  # b"LAST PATH": copy a file to standard output until RELEASE, from its last bytes (0: all; -1: none)
ATTACH = b"a"  # b"pipe" or b"terminal": send INPUT and WINDOW until RELEASE. See also `xce.protocol.resumable`
RESUME_POINT = b"u"  # b"SECONDS STATE": reconnect for so long if cut off, and call with STATE. Empty: do not
INTERACTIVE = "interactive"  # the STATE of `bsub -I`
OUTPUT_AT = b"O"  # b"OFFSET DATA": bpeek's output, and where it lies in its file
RELEASE = b"d"
LIST_HOOKS = b"l"  # a folder: answer with LSB_ESUB_METHOD and the names of its esubs and epsubs, joined by NUL
RUN_HOOKS = b"h"  # JSON: esubs or epsubs to run; answer with their results
EXIT = b"x"  # the exit code
REPLY = b"j"  # JSON: the result of a REQUEST
KEPT_REPLY = b"k"  # the same, and the connection takes another REQUEST. RETRY or a failed send means it was not served
ERROR = b"!"  # the last frame of a failed command or request; also the client's reply to a failed READ or PEEK
DENIED = b"D"  # why a TASK will never be served; to a JOB, the termination reason and why its client is gone
RETRY = b"y"  # call again later. The payload says why, unless the daemon is only short of descriptors

# From a node to the leader, before a connection's first frame: the node is short of descriptors.
LOW_ON_FDS = b"c"

# From the client.
ANSWER = b"A"
NOT_EXECUTABLE = b"N"  # an ANSWER with the content of a file that the user may not run
INPUT = b"i"  # empty at the end of input
WINDOW = b"w"  # b"ROWS COLS"

_MAX_ADDRESS = 107
_SOCKET_TIMEOUT = 5  # seconds for a running daemon to replace its deleted socket


class ClientError(Exception):
    """An error whose message is written for the user."""


class ConnectionLost(ClientError):
    """The daemon closed the connection before it had answered."""

    def __init__(self) -> None:
        super().__init__("The connection to the daemon was lost")


class WaitTimedOut(Exception):
    """The command's own time limit has passed during an outage."""


def is_without_leader(error: str) -> bool:
    """Whether a node's error means an outage, which will pass."""
    return error.startswith(NO_LEADER) and REVOKED not in error and NOT_A_MEMBER not in error


def frame(kind: bytes, payload: bytes = b"") -> bytes:
    return kind + len(payload).to_bytes(4) + payload


def site_socket() -> str | None:
    """The shared cluster's socket, from XCE_SERVER or the site's file. None if commands go to a private cluster."""
    if named := os.environ.get("XCE_SERVER"):
        return named
    if os.environ.get("XCE_HOME"):
        return None
    try:
        with open(SITE_FILE, "rb") as file:
            return os.fsdecode(file.read().removeprefix(b"\xef\xbb\xbf").strip()) or None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ClientError(f"Cannot read {SITE_FILE}: {error.strerror}. Set XCE_HOME for a private cluster") from None


def private_home() -> str:
    """The folder of the user's own cluster. The default is per host, because home directories are often shared."""
    home = os.environ.get("XCE_HOME")
    if not home:
        state = os.environ.get("XDG_STATE_HOME", "")
        home = os.path.join(state if os.path.isabs(state) else "~/.local/state", "xce", os.uname().nodename)
    return os.path.abspath(os.path.expanduser(home))


class Channel:
    """A blocking connection to the daemon."""

    def __init__(self, path: str | _socket.socket, received: bytes = b"") -> None:
        """Connect to a path, or use a socket that is connected, and from which `received` has been read."""
        self._received = bytearray(received)
        if not isinstance(path, str):
            self.socket = path
            return
        self.socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            self._connect(path)
        except OSError:
            self.socket.close()
            raise

    def _connect(self, path: str) -> None:
        if len(os.fsencode(path)) <= _MAX_ADDRESS:
            self.socket.connect(path)
            return
        target = os.open(path, os.O_PATH)
        try:
            self.socket.connect(f"/proc/self/fd/{target}")
        finally:
            os.close(target)

    def close(self) -> None:
        self.socket.close()

    def send(self, kind: bytes, payload: bytes = b"") -> None:
        try:
            self.socket.sendall(frame(kind, payload))
        except ConnectionError:
            return  # `receive` reports it, after any last frame from the daemon

    def receive(self) -> tuple[bytes, bytes]:
        while not self.has_frame():
            self.fill()
        end = HEADER + int.from_bytes(self._received[1:HEADER])
        kind, payload = bytes(self._received[:1]), bytes(self._received[HEADER:end])
        del self._received[:end]
        if kind == ERROR:
            raise ClientError(payload.decode(errors="replace"))
        return kind, payload

    def has_frame(self) -> bool:
        return len(self._received) >= HEADER + int.from_bytes(self._received[1:HEADER])

    def fill(self) -> None:
        try:
            data = self.socket.recv(65536)
        except ConnectionError:
            data = b""
        if not data:
            raise ConnectionLost
        self._received += data


def was_shut_down() -> bool:
    """Whether a private daemon that has just gone was shut down. One that crashed leaves its socket behind."""
    return site_socket() is None and not os.path.exists(f"{private_home()}/{SOCKET_NAME}")


def cluster_identity(home: str) -> tuple[int, int] | None:
    """A value that tells a private cluster from a later one in the same folder."""
    try:
        return os.stat(home).st_ino, os.stat(f"{home}/{LOCK_NAME}").st_mtime_ns
    except OSError:
        return None


def check_same_cluster(home: str, earlier: tuple[int, int] | None) -> None:
    """Raise if the cluster was replaced. A retry would submit twice, or act on another job with the same id."""
    if earlier and cluster_identity(home) != earlier:
        raise ClientError(f"The cluster in {home} was deleted, and its jobs with it")


def connect_if_running(timeout: float = 0) -> Channel | None:
    """Connect without starting anything. None if the cluster is private and down. `timeout` is `connect_site`'s."""
    path = site_socket()
    if path is None:
        return connect_private(private_home())
    return connect_site(path, timeout)


def connect_site(path: str, timeout: float = 0) -> Channel:
    """Connect to a shared cluster's node. While its socket exists but nothing listens, retry for `timeout` seconds."""
    deadline = time.monotonic() + timeout
    try:
        while time.monotonic() < deadline:
            try:
                return Channel(path)
            except ConnectionRefusedError:
                time.sleep(0.05)
        return Channel(path)
    except OSError as error:
        if os.environ.get("XCE_SERVER"):
            source, way_out = "XCE_SERVER", "unset XCE_SERVER"
        else:
            source, way_out = SITE_FILE, "set XCE_HOME"
        raise ClientError(
            f"Cannot reach the cluster at {path}, named by {source}: {error.strerror}. "
            f"Start it with 'xce cluster start', or {way_out} to use a private cluster"
        ) from None


def connect_private(home: str) -> Channel | None:
    try:
        if not os.path.lexists(f"{home}/{SOCKET_NAME}"):
            _await_socket(home)
        channel = Channel(f"{home}/{SOCKET_NAME}")
    except (FileNotFoundError, ConnectionError):
        return None
    except OSError as error:
        raise ClientError(f"Cannot use {home}: {error.strerror}. Set XCE_HOME to a folder of your own") from None
    # A call carries the whole environment, which must not reach a daemon that another user has put here.
    if peer_uid(channel.socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)) != os.geteuid():
        channel.close()
        raise ClientError(f"The cluster in {home} is another user's. Set XCE_HOME to a folder of your own")
    return channel


def _await_socket(home: str) -> None:
    """Wait while a daemon has locked `home` and has no socket there: it replaces a deleted one within a second."""
    import fcntl

    folder = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
    deadline = time.monotonic() + _SOCKET_TIMEOUT
    try:
        while not os.path.lexists(f"{home}/{SOCKET_NAME}") and time.monotonic() < deadline:
            try:
                fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.02)
    finally:
        os.close(folder)


def peer_uid(credentials: bytes) -> int:
    """The uid in a `struct ucred`."""
    return memoryview(credentials).cast("I")[1]


def pack_text(text: str) -> str:
    """Encode text as one character per byte, since JSON cannot carry a path or variable that is not UTF-8."""
    return text if text.isascii() else os.fsencode(text).decode("latin-1")


def unpack_text(packed: str) -> str:
    return packed if packed.isascii() else packed.encode("latin-1", "replace").decode(errors="surrogateescape")
