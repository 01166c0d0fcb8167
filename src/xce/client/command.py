"""The Python client of the b* commands: sends argv to the daemon, and does the I/O that must be done as the user.

`front_end.c` does the ordinary cases in the same way, so a change to the call, to `_read` or to connecting needs both.
"""

import os
import stat
import sys
import time

from xce.client import FAILED, caller_environment, connect, current_directory, wire, write
from xce.client.wire import Channel, ClientError, ConnectionLost

TYPE_CHECKING = False  # importing `typing` is slow
if TYPE_CHECKING:
    from xce.client.attachment import Attachment
    from xce.client.esub import HookRunner
    from xce.client.handover import Handover
    from xce.client.outage import Outage
    from xce.util.backoff import Backoff

# The build makes a program of each.
COMMANDS = (
    "bacct", "badmin", "bapp", "battach", "bbot", "bgadd", "bgdel", "bgmod", "bhist", "bhosts", "bjgroup", "bjobs",
    "bkill", "blaunch", "blimits", "blstat", "bmgroup", "bmod", "bparams", "bpeek", "bpost", "bqueues", "bread",
    "brequeue", "bresume", "brsvadd", "brsvdel", "brsvmod", "brsvs", "brun", "bstatus", "bstop", "bsub", "bswitch",
    "btop", "bugroup", "busers", "bwait", "lsadmin", "lsclusters", "lshosts", "lsid", "lsinfo", "lsload",
)  # fmt: skip

# After a lost connection most commands run again if they have printed nothing. These print the same each time, so they
# run again and skip what they have printed. So does any command after a RESUME_POINT, for as long as an outage lasts.
_RESUMABLE = ("bsub", "bwait")
# These never run again, because they would act twice.
_UNREPEATABLE = (
    "bgadd", "bgdel", "bkill", "brequeue", "bresume", "brsvadd", "brsvdel", "brsvmod", "brun", "bstop", "bswitch",
)  # fmt: skip
# These concern only jobs that exist, so they create no private cluster: a tool may run one after its cluster is gone.
_ABOUT_JOBS = (
    "bacct", "bbot", "bhist", "bjobs", "bkill", "bmod", "bpeek", "bpost", "bread", "brequeue", "bresume", "brun",
    "bstatus", "bstop", "bswitch", "btop", "bwait",
)  # fmt: skip
_HELP = (["-h"], ["--help"], ["-V"])
_UNKNOWN_REPLY = "The daemon sent an unknown reply. It may run another version of XCE"
_LONGEST_RETRY_PAUSE = 4.0  # seconds
_MAX_QUICK_LOSSES = 10
_SITE_TIMEOUT = 60  # seconds for which a command tries to reconnect to a shared cluster

TIMED_OUT = 1  # bwait's
INTERRUPTED = 130
PIPE_CLOSED = 141


def take_over() -> None:
    """The entry point of xce-client, which continues a command for the C front end."""
    from xce.client import handover

    if len(sys.argv) < 3 or sys.argv[2] not in COMMANDS:
        sys.exit(f"{handover.PROGRAM} is run by bsub and the other commands, and has no use of its own")
    descriptors, name = sys.argv.pop(1), sys.argv.pop(1)
    handover.name_process(name)
    main(name, None if descriptors == handover.NOTHING_SENT else descriptors)


def main(name: str, handed_over: str | None = None) -> None:
    """The entry point of a command. `handed_over` has the descriptors of a call that the C front end has begun."""
    open_standard_streams()
    try:
        if name == "blaunch":  # it talks to the job's shepherds, and the daemon has no such command
            from xce.client.blaunch import run

            code = run(sys.argv[1:])
        elif name == "battach":  # likewise
            from xce.client import battach

            code = battach.run(sys.argv[1:])
        elif handed_over:
            from xce.client.handover import Handover

            code = Command(name, sys.argv[1:]).run(Handover(handed_over))
        else:
            code = Command(name, sys.argv[1:]).run()
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        code = PIPE_CLOSED
    except (ClientError, OSError) as error:
        code = FAILED
        try:
            write(2, f"{name}: {error}\n".encode(errors="backslashreplace"))
        finally:
            os._exit(code)
    os._exit(code)


def open_standard_streams() -> None:
    """Open /dev/null on closed standard streams, or the socket would take their descriptors."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.open(os.devnull, os.O_RDWR), mode, closefd=False))  # noqa: SIM115


class Command:
    """One run of a b* command, including its reconnections."""

    def __init__(self, name: str, argv: list[str]) -> None:
        self._name = name
        self._call = _encode_call(name, argv)
        self._is_help = argv[:1] in _HELP
        self._began = 0.0  # when it first reached the daemon
        self._backoff: Backoff | None = None
        self._has_printed = False
        self._printed: list[tuple[bytes, bytes]] = []  # by a resumable command
        self._written = 0  # bytes of the next frame that the C front end has printed
        self._read: dict[bytes, tuple[bytes, bytes]] = {}
        self._hooks: HookRunner | None = None
        self._resume_point: bytes | None = b"" if name == "bwait" and not _has_timeout(argv) else None
        self._resume_until = float("inf")
        self._offset: int | None = None  # how far bpeek has printed its file since the resume point
        self._attachment: Attachment | None = None
        self._outage: Outage | None = None
        self._is_interactive = False

    def run(self, handover: "Handover | None" = None) -> int:
        try:
            return self._continue(handover) if handover else self._start()
        except wire.WaitTimedOut:
            write(2, f"{self._name}: The timeout passed while the cluster could not be reached\n".encode())
            return TIMED_OUT
        except ClientError as error:
            if self._name == "bsub" and self._has_printed and str(error) == wire.SHUT_DOWN:
                raise ClientError(f"{error}. See with bjobs what becomes of the job") from None
            raise
        finally:
            if self._attachment:
                self._attachment.restore_terminal()

    def _start(self) -> int:
        if self._name == "bsub" and wire.site_socket() is None and os.path.exists(os.path.dirname(wire.SITE_FILE)):
            from xce.client.site import before_submitting

            before_submitting("bsub")
        channel = _connect_for_help() if self._is_help else connect(create=self._name not in _ABOUT_JOBS)
        return self._run_with_retries(channel, wire.cluster_identity(wire.private_home()), has_called=False)

    def _continue(self, handover: "Handover") -> int:
        self._call, self._read, self._written = handover.call, handover.read, handover.written
        for kind, text in handover.printed:
            self._note_printed(kind, text)
        return self._run_with_retries(handover.channel, handover.identity, has_called=True)

    def _run_with_retries(self, channel: Channel, identity: tuple[int, int] | None, *, has_called: bool) -> int:
        quick_losses, self._began = 0, time.monotonic()
        while True:
            began = time.monotonic()
            try:
                if (code := self._exchange(channel, has_called=has_called)) is not None:
                    return code
                channel.close()
                if not self._outage:
                    self._back_off()
            except ClientError as error:
                channel.close()
                quick_losses = quick_losses + 1 if time.monotonic() - began < 1 else 0
                self._raise_unless_retried(error, is_crash_loop=quick_losses > _MAX_QUICK_LOSSES)
            channel = self._await_cluster(self._outage, identity) if self._outage else _reconnect(identity)
            has_called = False

    def _raise_unless_retried(self, error: ClientError, *, is_crash_loop: bool) -> None:
        is_lost, text = isinstance(error, ConnectionLost), str(error)
        is_outage = is_lost or wire.is_without_leader(text) or (text == wire.SHUT_DOWN and self._is_interactive)
        if is_outage and self._resume_point is not None and not (is_crash_loop and wire.site_socket() is None):
            self._note_outage(text)
            return
        if self._attachment:
            self._attachment.finish_output()
        if is_lost and self._name in _UNREPEATABLE:
            raise ClientError(f"{error}. See with bjobs whether the request took effect") from None
        if not is_lost or is_crash_loop or (self._has_printed and self._name not in _RESUMABLE):
            raise error

    def _note_outage(self, why: str) -> None:
        from xce.client.outage import Outage

        self._outage = self._outage or Outage(self._name, self._resume_until, self._attachment)
        self._outage.why = why

    def _await_cluster(self, outage: "Outage", identity: tuple[int, int] | None) -> Channel:
        """Reconnect, however long it takes. After `xce down` only an interactive job's client waits for `xce up`."""
        while True:
            outage.pause()
            if wire.site_socket() is None:
                wire.check_same_cluster(wire.private_home(), identity)
            if not wire.was_shut_down():
                try:
                    return connect(timeout=0)
                except ClientError as error:
                    outage.why = str(error)
            elif self._is_interactive:
                outage.why = wire.SHUT_DOWN
            else:
                raise ClientError(wire.SHUT_DOWN)

    def _back_off(self) -> None:
        """Sleep before asking a daemon again that is short of descriptors. The jitter spreads out many commands."""
        from xce.util.backoff import Backoff

        self._backoff = self._backoff or Backoff(0.5, _LONGEST_RETRY_PAUSE, factor=1.2)
        time.sleep(self._backoff.next_delay() * (0.5 + os.urandom(1)[0] / 512))

    def _exchange(self, channel: Channel, *, has_called: bool) -> int | None:
        """Send the call and serve the daemon's frames. Returns the exit code, or None if the daemon says to retry."""
        already_printed = [] if has_called else self._printed.copy()
        if not has_called:
            waited = b"\0XCE_WAITED=%d" % (time.monotonic() - self._began) if self._name == "bwait" else b""
            channel.send(wire.CALL, self._resumed_call() + waited)
        must_resume = self._name == "bpeek" and self._has_printed and self._resume_point is not None
        while True:
            if self._outage:
                self._outage.await_frame(channel)
            kind, payload = channel.receive()
            if kind == wire.ATTACH:
                if (why := self._attach(channel, payload)) is None:
                    continue
                kind, payload = wire.RETRY, why
            if kind == wire.RETRY:
                if payload:
                    self._note_outage(payload.decode(errors="replace"))
                return None
            if kind == wire.RESUME_POINT:
                self._set_resume_point(payload)
                must_resume = False
                continue
            if must_resume and kind == wire.OUT:  # an older leader would print everything again
                self._resume_point = None
                raise ConnectionLost
            if self._attachment and (kind, payload) not in already_printed:
                self._attachment.finish_output()
            if kind == wire.EXIT:
                return _number(payload)
            if kind == wire.OUTPUT_AT:
                offset, _, data = payload.partition(b" ")
                self._print_at(int(offset), data)
            elif (kind, payload) in already_printed:
                already_printed.remove((kind, payload))
            elif kind in (wire.OUT, wire.ERR):
                self._print(kind, payload)
            elif kind == wire.READ:
                if payload not in self._read:
                    self._read[payload] = _read(payload)
                channel.send(*self._read[payload])
            elif kind in (wire.LIST_HOOKS, wire.RUN_HOOKS):
                from xce.client.esub import CommandHookRunner

                self._hooks = self._hooks or CommandHookRunner(_show_hook_output)
                channel.send(*self._hooks.answer(kind, payload))
            elif kind == wire.PEEK:
                from xce.client.streams import peek

                self._has_printed, self._outage = True, None
                channel.send(*peek(channel, payload, self._print_at, self._offset))
            else:
                raise ClientError(_UNKNOWN_REPLY)

    def _resumed_call(self) -> bytes:
        if not self._resume_point:
            return self._call
        *head, terminals, tail = self._call.split(b"\0", 6)
        offset = b"" if self._offset is None else b"@%d" % self._offset
        return b"\0".join([*head, terminals[:-1] + self._resume_point + offset + terminals[-1:], tail])

    def _set_resume_point(self, payload: bytes) -> None:
        seconds, _, state = payload.partition(b" ")
        if state != self._resume_point:
            self._offset = None
        self._resume_point = state if payload else None
        self._resume_until = time.monotonic() + float(seconds or 0)
        self._is_interactive = state == wire.INTERACTIVE.encode()
        if not self._attachment and (self._name != "bpeek" or not payload):  # those also need the job's host
            self._outage = None

    def _attach(self, channel: Channel, mode: bytes) -> bytes | None:
        from xce.client.attachment import Attachment

        self._attachment = self._attachment or Attachment(is_terminal=mode.startswith(b"terminal"))
        self._outage = None
        return self._attachment.relay(channel, mode)

    def _print_at(self, offset: int, data: bytes) -> None:
        write(1, data)
        self._has_printed, self._outage = True, None
        if data and self._resume_point:  # each stream gets one, which resets the offset
            self._offset = offset + len(data)

    def _note_printed(self, kind: bytes, text: bytes) -> None:
        self._has_printed = True
        if self._name in _RESUMABLE or self._resume_point:
            self._printed.append((kind, text))

    def _print(self, kind: bytes, text: bytes) -> None:
        self._note_printed(kind, text)
        written, self._written = self._written, 0
        try:
            write(1 if kind == wire.OUT else 2, text[written:])
        except BrokenPipeError:
            if self._name not in _RESUMABLE + _UNREPEATABLE:  # `bkill 0 | head -1` still kills every job
                raise
        except ClientError as error:
            if self._name not in _RESUMABLE + _UNREPEATABLE:
                raise
            # It has taken effect, and a script that saw a failure would submit the job again.
            try:  # noqa: SIM105 (contextlib is slow to load)
                write(2, f"{self._name}: {error}. It was: ".encode() + text)
            except (ClientError, BrokenPipeError):
                pass


def _show_hook_output(text: bytes) -> None:
    try:  # noqa: SIM105 (contextlib is slow to load)
        write(2, text)
    except (ClientError, BrokenPipeError):
        pass


def _connect_for_help() -> Channel:
    """Connect for -h or -V, without starting a cluster."""
    try:
        if channel := wire.connect_if_running():
            return channel
    except ClientError:
        pass
    from xce.client.start import connect_empty_cluster

    return connect_empty_cluster()


def _reconnect(identity: tuple[int, int] | None) -> Channel:
    site = wire.site_socket()
    deadline = time.monotonic() + (_SITE_TIMEOUT if site else 0)
    while True:
        time.sleep(0.05)
        if not site:
            wire.check_same_cluster(wire.private_home(), identity)
        if wire.was_shut_down():
            raise ClientError(wire.SHUT_DOWN)
        try:
            return connect(timeout=0)
        except ClientError:
            if time.monotonic() > deadline:
                raise


def submission_key() -> str:
    return f"{time.time_ns():x}{os.urandom(8).hex()}"  # rising keys keep the journal's index compact


def _has_timeout(argv: list[str]) -> bool:
    """Whether bwait may have a -t, which only the daemon can read."""
    return any(word.startswith("-t") for word in argv)


def _encode_call(name: str, argv: list[str]) -> bytes:
    umask = os.umask(0)
    os.umask(umask)
    cwd = current_directory()
    terminals = b"%d%s%d" % (os.isatty(0), wire.CAN_RESUME.encode(), os.isatty(2))
    head = [wire.VERSION, name.encode(), submission_key().encode(), cwd, b"%d" % umask, terminals, b"%d" % len(argv)]
    return b"\0".join([*head, *map(os.fsencode, argv), caller_environment()])


def _number(digits: bytes) -> int:
    if not digits.removeprefix(b"-").isdigit() or len(digits) > 9:
        raise ClientError(_UNKNOWN_REPLY)
    return int(digits)


def _read(request: bytes) -> tuple[bytes, bytes]:
    digits, named, path = request.partition(b" ")
    limit = _number(digits)
    if b"\0" in path:
        return wire.ERROR, b"A file's name cannot contain NUL"
    try:
        if not named:
            return wire.ANSWER, _read_up_to(0, limit)
        if not stat.S_ISREG(os.stat(path).st_mode):
            return wire.ERROR, b"Not a regular file"
        with open(path, "rb", buffering=0) as file:
            return wire.ANSWER if os.access(path, os.X_OK) else wire.NOT_EXECUTABLE, _read_up_to(file.fileno(), limit)
    except OSError as error:
        return wire.ERROR, str(error.strerror).encode()


def _read_up_to(descriptor: int, limit: int) -> bytes:
    data = bytearray()
    while len(data) < limit:
        try:
            chunk = os.read(descriptor, min(limit - len(data), 65536))
        except BlockingIOError:
            import select

            select.select([descriptor], [], [])
            continue
        if not chunk:
            break
        data += chunk
    return bytes(data)
