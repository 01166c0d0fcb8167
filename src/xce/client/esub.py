"""Runs a site's esubs and epsubs for the daemon, as the user and on the user's host."""

import os
import sys
import time

from xce.client import wire

TYPE_CHECKING = False  # importing `typing` is slow
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ABORT_VALUE = 97
MAX_MESSAGE_BYTES = 2**20  # of one program's stderr
MAX_FILE_BYTES = 2**18  # of each file that an esub writes

_FILES = {"changes": "LSB_SUB_MODIFY_FILE", "variables": "LSB_SUB_MODIFY_ENVFILE"}
_LONGEST_PAUSE = 0.02  # seconds between two looks at a running program


class HookRunner:
    """Answers the LIST_HOOKS and RUN_HOOKS frames of one command or request. `show` prints to the user's stderr.

    It keeps the results, so that no program runs twice when a lost connection makes the daemon ask again.
    """

    def __init__(self, show: "Callable[[bytes], object]") -> None:
        self._show = show
        self._answers: dict[str, bytes] = {}
        self._signal = 0  # that has arrived, and ends the command

    def answer(self, kind: bytes, payload: bytes) -> tuple[bytes, bytes]:
        if kind == wire.LIST_HOOKS:
            return _list(payload)
        import json  # a site without esubs never loads it

        request = json.loads(payload)
        if request["key"] not in self._answers:
            self._answers[request["key"]] = json.dumps(self._run_all(request)).encode()
        return wire.ANSWER, self._answers[request["key"]]

    def _run_all(self, request: "dict[str, Any]") -> "list[dict[str, object]]":
        """Run the programs in order. The first esub that fails or aborts is the last."""
        results = []
        for name, *arguments in request["programs"]:
            result: dict[str, object] = {"name": name}
            try:
                result |= self._run(request, [_bytes(f"{request['folder']}/{name}"), *map(_bytes, arguments)])
            except _Failed as failure:
                result["problem"] = str(failure)
            except OSError as error:
                result["problem"] = f"cannot be run: {error}"
            results.append(result)
            if name.startswith("esub") and (result.get("problem") or result.get("is_aborted")):
                break
        return results

    def _run(self, request: "dict[str, Any]", argv: list[bytes]) -> "dict[str, object]":
        import tempfile

        with tempfile.TemporaryDirectory(
            prefix="xce-esub-", dir=_temporary_folder(), ignore_cleanup_errors=True
        ) as folder:
            paths = {name: f"{folder}/{name}" for name in ("LSB_SUB_PARM_FILE", *_FILES.values())}
            for name, path in paths.items():
                with open(path, "xb") as file:
                    file.write(_bytes(request["parameters"]) if name == "LSB_SUB_PARM_FILE" else b"")
            added = {**request["environment"], **paths, "LSB_SUB_ABORT_VALUE": str(ABORT_VALUE)}
            environment = _base_environment() | {_bytes(name): _bytes(value) for name, value in added.items()}
            code = self._supervise(argv, environment, folder, request["timeout"])
            if code < 0:
                raise _Failed(f"was killed by signal {-code}")
            if code == ABORT_VALUE:
                return {"is_aborted": True}
            return {key: _read(paths[name]) for key, name in _FILES.items()}

    def _supervise(self, argv: list[bytes], environment: dict[bytes, bytes], folder: str, timeout: float) -> int:
        """Run a program within its limits, show its stderr, and return its exit code.

        Its stderr is a file, and no pipe, so that a background process that it leaves is not waited for.
        """
        import signal

        with open(f"{folder}/stderr", "ab") as stderr, open(f"{folder}/stderr", "rb", buffering=0) as messages:
            process, began = _start(argv, environment, stderr.fileno()), time.monotonic()
            try:
                while True:
                    if self._signal:
                        raise _Signalled
                    code = process.poll()
                    if text := messages.read(MAX_MESSAGE_BYTES - messages.tell()):
                        self._show(text)
                    if os.fstat(messages.fileno()).st_size > MAX_MESSAGE_BYTES:
                        self._show(b"\n")
                        raise _Failed(f"wrote more than {MAX_MESSAGE_BYTES >> 20} MB to stderr")
                    for name in _FILES.values():
                        if os.path.exists(path := f"{folder}/{name}") and os.path.getsize(path) > MAX_FILE_BYTES:
                            raise _Failed(f"wrote more than {MAX_FILE_BYTES >> 10} KB to {name}")
                    if code is not None:
                        return int(code)
                    if (elapsed := time.monotonic() - began) > timeout:
                        raise _Failed(f"did not finish within {timeout:g} s (esub_timeout)")
                    time.sleep(min(0.0005 + elapsed / 20, _LONGEST_PAUSE))
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()


class CommandHookRunner(HookRunner):
    """The runner of a b* command, which owns its process's signals: one that ends it kills the running program too."""

    def _run_all(self, request: "dict[str, Any]") -> "list[dict[str, object]]":
        import signal

        def stop(number: int, _: object) -> None:
            self._signal = number  # raising here could abandon a program that is just being started

        fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
        try:
            for number in fatal:
                signal.signal(number, stop)
            return super()._run_all(request)
        finally:
            for number in fatal:
                signal.signal(number, signal.SIG_DFL)
            if self._signal:
                signal.raise_signal(self._signal)


class _Signalled(BaseException):
    """A signal that ends the command has arrived."""


class _Failed(Exception):
    """A program did not end as it should. The message continues a sentence that begins with its path."""


def _list(folder: bytes) -> tuple[bytes, bytes]:
    try:
        names = [name for name in os.listdir(folder) if name.partition(b".")[0] in (b"esub", b"epsub")]
    except OSError as error:
        return wire.ERROR, str(error.strerror).encode()
    return wire.ANSWER, b"\0".join([os.environb.get(b"LSB_ESUB_METHOD", b""), *names])


def _start(argv: list[bytes], environment: dict[bytes, bytes], stderr: int) -> "Any":
    """Start a program in a process group of its own. Its stdout is for LSF's eexec, which XCE does not have."""
    import errno
    from subprocess import DEVNULL, Popen

    try:
        return Popen(argv, stdin=DEVNULL, stdout=DEVNULL, stderr=stderr, env=environment, process_group=0)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script without #!
            return _start([b"/bin/sh", *argv], environment, stderr)
        if error.errno == errno.ENOENT and os.path.exists(argv[0]):
            raise _Failed("cannot be run: its #! line names no program, or ends with a carriage return") from None
        raise _Failed(f"cannot be run: {error.strerror}") from None


def _base_environment() -> dict[bytes, bytes]:
    commands = os.fsencode(os.path.dirname(sys.executable))
    return ({b"LSF_BINDIR": commands} if os.path.exists(commands + b"/bsub") else {}) | dict(os.environb)


def _temporary_folder() -> str | None:
    """/tmp in place of a TMPDIR with spaces, since scripts seldom quote the paths of these files."""
    return "/tmp" if len(os.environ.get("TMPDIR", "").split()) > 1 else None


def _read(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return file.read(MAX_FILE_BYTES).decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
