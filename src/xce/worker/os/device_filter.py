"""Denies character devices to a v2 cgroup, with a BPF program. The constants are from linux/bpf.h."""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterable

Device = tuple[int, int]  # a character device's major and minor number

_libc = ctypes.CDLL(None, use_errno=True)

_SYS_BPF = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351}
_PROG_LOAD, _PROG_ATTACH = 5, 8
_PROG_TYPE_CGROUP_DEVICE = 15
_ATTACH_CGROUP_DEVICE = 6
_ALLOW_MULTI = 2  # the programs of the groups above, such as systemd's, apply too
_CHARACTER_DEVICE = 2
_LOAD_WORD, _AND, _MOVE, _SKIP_IF_EQUAL, _SKIP_UNLESS_EQUAL, _EXIT = 0x61, 0x57, 0xB7, 0x15, 0x55, 0x95


def is_available() -> bool:
    """Whether this process may load such a program, which takes root and Linux 4.15."""
    try:
        os.close(_load([]))
    except OSError:
        return False
    return True


def deny(group: str, devices: Iterable[Device]) -> None:
    """Make opening any of `devices` fail with EPERM in the cgroup, for as long as it exists."""
    program = _load(devices)
    try:
        folder = os.open(group, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _bpf(_PROG_ATTACH, struct.pack("=IIII", folder, program, _ATTACH_CGROUP_DEVICE, _ALLOW_MULTI))
        finally:
            os.close(folder)
    finally:
        os.close(program)


def _load(denied: Iterable[Device]) -> int:
    result, request, kind, major, minor = range(5)  # registers
    program = [
        _instruction(_LOAD_WORD, kind, source=request, offset=0),
        _instruction(_LOAD_WORD, major, source=request, offset=4),
        _instruction(_LOAD_WORD, minor, source=request, offset=8),
        _instruction(_AND, kind, 0xFFFF),  # the upper half is the kind of access
        _instruction(_MOVE, result, 1),  # allowed
        _instruction(_SKIP_IF_EQUAL, kind, _CHARACTER_DEVICE, offset=1),
        _instruction(_EXIT),
    ]
    for device in denied:
        program += [
            _instruction(_SKIP_UNLESS_EQUAL, major, device[0], offset=3),
            _instruction(_SKIP_UNLESS_EQUAL, minor, device[1], offset=2),
            _instruction(_MOVE, result, 0),
            _instruction(_EXIT),
        ]
    program.append(_instruction(_EXIT))
    code, licence = ctypes.create_string_buffer(b"".join(program)), ctypes.create_string_buffer(b"")
    addresses = map(ctypes.addressof, (code, licence))
    return _bpf(_PROG_LOAD, struct.pack("=IIQQ", _PROG_TYPE_CGROUP_DEVICE, len(program), *addresses))


def _instruction(operation: int, register: int = 0, value: int = 0, *, source: int = 0, offset: int = 0) -> bytes:
    registers = source << 4 | register if sys.byteorder == "little" else register << 4 | source
    return struct.pack("=BBhi", operation, registers, offset, value)


def _bpf(command: int, attributes: bytes) -> int:
    if (call := _SYS_BPF.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    result: int = _libc.syscall(ctypes.c_long(call), command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
