"""The annotations that declare a job attribute: its bsub option and esub name, its Python keyword and its bmod rules.

The attributes themselves are the fields of the structs in `xce.model.spec`. This module is plain data, because the
launcher imports it too. The parsers for its value types are in `xce.commands.submit.options` and `xce.api.options`.
"""

from dataclasses import dataclass
from enum import Enum, Flag, auto
from functools import reduce
from operator import or_
from typing import Any

from msgspec import Struct
from msgspec.structs import fields


class Value(Enum):
    """The syntax of a bsub option's value."""

    FLAG = auto()  # no value; the option sets the field to True
    TEXT = auto()
    NAME = auto()
    COUNT = auto()  # 1 or more
    DURATION = auto()  # [hours:]minutes, stored as seconds
    TIME = auto()  # [[[year:]month:]day:]hour:minute, stored as seconds since the epoch
    SIZE = auto()  # stored as bytes; a bare number is in `unit_for_limits`
    SIZE_KB = auto()  # the same, but a bare number is in KB
    SIGNAL = auto()
    PATH = auto()
    COMMAND = auto()
    # Each of the rest is the syntax of one option.
    DEPENDENCY = auto()
    EXIT_CODES = auto()
    FILE_COPY = auto()
    GPU = auto()
    HOST_COUNT = auto()
    HOSTS = auto()
    JOB_GROUP = auto()
    MEM_LIMIT = auto()
    NOTIFY_EVENTS = auto()
    PRIORITY = auto()
    PROJECT = auto()
    QUEUE = auto()
    REQUIREMENT = auto()
    RUN_LIMIT = auto()
    TASKS = auto()


class Argument(Enum):
    """The type of a keyword argument of `xce.Client`."""

    FLAG = auto()
    TEXT = auto()
    INTEGER = auto()
    SECONDS = auto()  # a number or a timedelta
    SIZE = auto()  # text with a unit
    PATH = auto()
    # Each of the rest is the type of one keyword.
    GPU_COUNT = auto()
    INDICES = auto()
    JOB_NAME = auto()
    JOBS = auto()


class Rule(Flag):
    """Exceptions to the default treatment of a field. Each default is the safe one."""

    AFTER_START = auto()  # bmod may change it after the job has started
    FIXED = auto()  # bmod may never change it
    OWNER_ONLY = auto()  # an administrator may not change it. This is the default for the fields of `Program`
    ADMIN_MAY_CHANGE = auto()  # for a field of `Program` that gives no way to act as the owner
    NOT_COMPILED = auto()  # for a field of `Request`: requests that differ only in it share a compiled form


@dataclass(frozen=True, slots=True)
class Bsub:
    """The option of bsub and bmod that sets a field."""

    usage: str  # as the help shows it: "-q QUEUE"
    value: Value
    help: str
    esub: str = ""  # its name in an esub's files

    @property
    def name(self) -> str:
        return self.usage.partition(" ")[0]


@dataclass(frozen=True, slots=True)
class Keyword:
    """The keyword argument of `Client.submit` and `Client.modify` that sets a field."""

    name: str
    type: Argument
    like: str = ""  # the option whose checks and side effects it has, if the field declares none


@dataclass(frozen=True, slots=True)
class Attribute:
    """A field of a job, with all that its annotations declare."""

    name: str
    struct: type[Struct]
    default: Any
    option: Bsub | None
    keyword: Keyword | None
    rules: Rule


def read_attributes(*structs: type[Struct]) -> dict[str, Attribute]:
    """The attributes that the fields of `structs` declare, by field name."""
    attributes: dict[str, Attribute] = {}
    for struct in structs:
        for field in fields(struct):
            if field.name in attributes:
                raise TypeError(f"The job attribute {field.name} is declared twice")
            annotations = getattr(struct.__annotations__[field.name], "__metadata__", ())
            option = next((each for each in annotations if isinstance(each, Bsub)), None)
            keyword = next((each for each in annotations if isinstance(each, Keyword)), None)
            rules = reduce(or_, (each for each in annotations if isinstance(each, Rule)), Rule(0))
            attributes[field.name] = Attribute(field.name, struct, field.default, option, keyword, rules)
    return attributes
