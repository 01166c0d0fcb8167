"""A provider that runs a plugin of LSF's resource connector: `scripts/NAME.sh -f input.json`, which prints JSON."""

import asyncio
import fcntl
import logging
import os
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from xce.cluster.node import Node
from xce.config.schema import Provider
from xce.model.errors import XceError
from xce.protocol.elastic import HostRequest, Machine, MachineReport, RequestReport
from xce.util.text import one_line

log = logging.getLogger("xce")

MAX_OUTPUT = 16 * 2**20
_POLL_INTERVAL = 0.05  # seconds between two looks at a running script
_ENDED = ("terminated", "shutting-down", "deleted", "deleting")  # a machine's `status`, in lower case

T = TypeVar("T")


class _Accepted(Struct, rename="camel"):
    request_id: str | int | None = None
    message: str | None = None


class _Machine(Struct, rename="camel"):
    machine_id: str | int | None = None
    name: str | None = None
    result: str | None = None
    status: str | None = None
    message: str | None = None


class _Request(Struct, rename="camel"):
    request_id: str | int
    status: str
    machines: list[_Machine] | None = None
    message: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.status.lower().startswith("complete")


class _Statuses(Struct):
    requests: list[_Request]


class _Reclaimed(Struct, rename="camel"):
    machine: str | None = None
    machine_id: str | int | None = None


class _AllReclaimed(Struct):
    requests: list[_Reclaimed] | None = None


class ResourceConnector:
    """Calls a plugin's scripts.

    The protocol cannot list machines, or repeat a request safely. So `requestMachines.sh` outlives a timeout and its
    leader, and prints to a file that `find` reads. It holds a lock on that file while it runs.
    """

    def __init__(self, provider: Provider, node: Node) -> None:
        assert provider.script_path
        self._provider, self._node = provider, node
        self._scripts = Path(provider.script_path, "scripts")
        self._data = Path(provider.data_path or node.folder / "providers" / provider.name)
        self._asking: dict[str, subprocess.Popen[bytes]] = {}  # by the request's key
        self._killed: set[str] = set()
        self._returns: dict[tuple[str, str], str] = {}  # by request and machine: the id of the request to end it

    async def request(self, request: HostRequest, join_token: str) -> str:
        template = request.template
        wanted = {"templateId": template.id, "machineCount": request.count}
        given = {"template": wanted, "rc_account": template.account, "userData": {}}
        output = self._output_of(request)
        process = await asyncio.to_thread(self._start, "requestMachines", given, output, {"XCE_JOIN_TOKEN": join_token})
        self._asking[request.key] = process
        answer = await _answer("requestMachines", process, output, _Accepted)
        return _request_id("requestMachines", answer)

    async def find(self, request: HostRequest) -> str | None:
        output, process = self._output_of(request), self._asking.get(request.key)
        if process and process.poll() is None and time.time() >= request.deadline:
            _kill(process)
            self._killed.add(request.key)
        try:
            is_running, data = await asyncio.to_thread(lambda: (_is_locked(output), _read(output)))
        except FileNotFoundError:
            if request.leader != self._node.name and not self._provider.data_path:
                raise XceError(f"its answer is on {request.leader}; give the controllers one data_path") from None
            return None
        with suppress(XceError):
            return _request_id("requestMachines", _decode("requestMachines", data, _Accepted))
        if request.key in self._killed:
            raise XceError("requestMachines.sh hung, and was killed before it gave a request id")
        if is_running:
            raise XceError("requestMachines.sh has not finished")
        await self._forget([request])
        return None

    async def status(self, requests: Sequence[HostRequest]) -> dict[str, RequestReport]:
        unfinished = [each for each in requests if each.unnamed or any(m.state == "starting" for m in each.held)]
        await self._forget(unfinished)
        found = await self._statuses([str(each.provider_id) for each in unfinished])
        reports = {each.key: _report(found[each.provider_id]) for each in unfinished if each.provider_id in found}
        try:
            # A cloud may not list a new machine at once, and a plugin would then report it as ended.
            ids, names = await self._reclaimed([m for each in requests for m in each.held if m.state != "starting"])
        except XceError as error:
            if not reports:
                raise
            log.warning("Provider %s: %s", self._provider.name, error)
            return reports
        for request in requests:
            gone = [MachineReport(m.id, is_gone=True) for m in request.held if m.id in ids or m.name in names]
            report = reports.get(request.key, RequestReport())
            reports[request.key] = msgspec.structs.replace(report, machines=(*report.machines, *gone))
        return reports

    async def release(self, request: HostRequest, machines: Sequence[Machine]) -> Collection[str]:
        if new := [machine for machine in machines if (request.key, machine.id) not in self._returns]:
            answer = await self._call("requestReturnMachines", _listed(new), _Accepted)
            id = _request_id("requestReturnMachines", answer)
            self._returns |= {(request.key, machine.id): id for machine in new}
        ids = {machine.id: self._returns.pop((request.key, machine.id)) for machine in machines}
        found, ended, failures = await self._statuses(sorted(set(ids.values()))), [], []
        for machine, id in ids.items():
            status = found.get(id)
            results = {str(each.machine_id): each for each in (status and status.machines) or ()}
            result = (results[machine].result or "").lower() if machine in results else ""
            if result == "succeed" or (status and status.status.lower() == "complete" and not result):
                ended.append(machine)
            elif status and not status.is_complete and result != "fail":
                self._returns[request.key, machine] = id
            else:  # the next call asks again
                own = results[machine].message if machine in results else None
                failures.append(_text(own or (status.message if status else None)))
        if failures and not ended:
            raise XceError("the plugin could not end a machine" + (f' ("{failures[0]}")' if failures[0] else ""))
        return ended

    async def _statuses(self, ids: Sequence[str]) -> dict[str, _Request]:
        if not ids:
            return {}
        answer = await self._call("getRequestStatus", {"requests": [{"requestId": id} for id in ids]}, _Statuses)
        return {str(each.request_id): each for each in answer.requests}

    async def _reclaimed(self, machines: Sequence[Machine]) -> tuple[set[str], set[str]]:
        """The ids of the machines that the provider takes back, and the names of those for which it gives no id."""
        answer = await self._call("getReturnRequests", _listed(machines), _AllReclaimed) if machines else None
        every = (answer and answer.requests) or ()
        names = {each.machine for each in every if each.machine and not each.machine_id}
        return {str(each.machine_id) for each in every if each.machine_id}, names

    # Running scripts

    def _output_of(self, request: HostRequest) -> Path:
        return self._data / "xce" / f"{request.key}-{request.time:.0f}.out"

    async def _forget(self, requests: Sequence[HostRequest]) -> None:
        """Remove the files of requests whose result is in the journal."""
        for request in requests:
            if process := self._asking.pop(request.key, None):
                process.poll()
            await asyncio.to_thread(_remove, self._output_of(request))

    async def _call(self, script: str, given: object, kind: type[T]) -> T:
        output = self._data / "xce" / f"{self._provider.name}-{self._node.name}-{script}.out"
        process = await asyncio.to_thread(self._start, script, given, output, {})
        try:
            return await _answer(script, process, output, kind)
        finally:
            _kill(process)

    def _start(self, script: str, given: object, output: Path, extra: Mapping[str, str]) -> "subprocess.Popen[bytes]":
        path, input_file = self._scripts / f"{script}.sh", output.with_suffix(".json")
        try:
            output.parent.mkdir(0o700, parents=True, exist_ok=True)
            _remove(output)  # an earlier call's child may still write to it
            input_file.write_bytes(msgspec.json.encode(given))
            with output.open("wb") as stdout, output.with_suffix(".err").open("wb") as stderr:
                fcntl.flock(stdout, fcntl.LOCK_EX)
                return subprocess.Popen(
                    [path, "-f", input_file],
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=self._data,
                    env={**os.environ, **self._variables(), **extra},
                    start_new_session=True,
                )
        except OSError as error:
            raise XceError(f"{script}.sh could not be run: {error.filename or path}: {error.strerror}") from None

    def _variables(self) -> dict[str, str]:
        """The variables that LSF's ebrokerd sets, under the provider's own."""
        provider = self._provider
        conf = provider.conf_path or provider.script_path or ""
        return {
            "PRO_LSF_TOP": conf.partition("/conf/resource_connector/")[0],
            "PRO_CONF_DIR": conf,
            "PRO_DATA_DIR": str(self._data),
            "PRO_LSF_LOGDIR": str(self._data),
            "PROVIDER_NAME": provider.name,
            "SCRIPT_OPTIONS": "",
            **provider.environment,
        }


async def _answer(script: str, process: "subprocess.Popen[bytes]", output: Path, kind: type[T]) -> T:
    while process.poll() is None:
        await asyncio.sleep(_POLL_INTERVAL)
    data, errors = await asyncio.to_thread(lambda: (_read(output), _read(output.with_suffix(".err"))))
    if process.returncode:
        said = _text((data.strip() or errors.strip())[-200:])
        raise XceError(f"{script}.sh ended with code {process.returncode}" + (f": {said}" if said else ""))
    return _decode(script, data, kind)


def _decode(script: str, data: bytes, kind: type[T]) -> T:
    if len(data) > MAX_OUTPUT:
        raise XceError(f"{script}.sh printed more than {MAX_OUTPUT >> 20} MB")
    try:  # some plugins let a library print a warning first
        return msgspec.json.decode(data[max(0, data.find(b"{")) :], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise XceError(f'{script}.sh did not print the expected JSON ({error}): "{_text(data[:100])}"') from None


def _request_id(script: str, answer: _Accepted) -> str:
    if answer.request_id in (None, ""):
        raise XceError(f"{script}.sh gave no requestId" + (f' ("{_text(answer.message)}")' if answer.message else ""))
    return str(answer.request_id)


def _report(status: _Request) -> RequestReport:
    every = status.machines or []
    machines = tuple(
        MachineReport(
            str(each.machine_id),
            _text(each.name),
            is_gone=(each.result or "").lower() == "fail" or (each.status or "").lower() in _ENDED,
            message=_text(each.message),
        )
        for each in every
        if each.machine_id
    )
    message = status.message or next((each.message for each in every if each.message), "")
    return RequestReport(machines, status.is_complete, _text(message))


def _listed(machines: Sequence[Machine]) -> object:
    return {"machines": [{"name": machine.name, "machineId": machine.id} for machine in machines]}


def _text(said: str | bytes | None) -> str:
    return " ".join(one_line(b" ".join(said.split()) if isinstance(said, bytes) else (said or "")[:255]).split())


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_OUTPUT + 1)


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _remove(output: Path) -> None:
    for suffix in (".out", ".err", ".json"):
        output.with_suffix(suffix).unlink(missing_ok=True)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        asyncio.get_running_loop().run_in_executor(None, process.wait)
