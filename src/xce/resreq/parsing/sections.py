"""Parses the placement sections: order, span, same, cu and affinity."""

from typing import Literal

from msgspec.structs import replace

from xce.resreq.errors import ParseError, quote
from xce.resreq.names import Kind, Known
from xce.resreq.parsing.grammar import Parsed
from xce.resreq.parsing.settings import Setting, by_key, choose, read_count, read_resource, unquote
from xce.resreq.tree import Affinity, ComputeUnit, Level, OrderKey, Span

Notes = dict[tuple[str, str], str]  # the value of each (section, key) that has no effect

_LEVELS: dict[str, Level] = {
    "numa": "numa",
    "socket": "socket",
    "core": "core",
    "thread": "thread",
    "mcm": "numa",
    "cpu": "thread",
}
_PREFERENCES: tuple[Literal["config", "maxavail", "minavail", "bestfit"], ...] = (
    "config",
    "maxavail",
    "minavail",
    "bestfit",
)
_EXCLUSIONS: tuple[Literal["intask", "injob", "alljobs"], ...] = ("intask", "injob", "alljobs")
_BINDINGS: tuple[Literal["localonly", "localprefer"], ...] = ("localonly", "localprefer")
_DISTRIBUTIONS: tuple[Literal["any", "pack", "balance"], ...] = ("any", "pack", "balance")


def read_order(settings: list[Setting], known: Known | None) -> tuple[OrderKey, ...]:
    keys: dict[str, OrderKey] = {}
    for setting in settings:
        word = setting.flag()
        signed = word.removeprefix("!")  # LSF's `!` asks to sort hosts again for each job, which XCE always does
        if signed:
            name, kind = read_resource(word, known, signed.removeprefix("-"))
            if known is not None and kind is Kind.STRING:
                raise ParseError(word, f"{name} is a string; hosts are ordered by numbers.")
            keys.setdefault(name, OrderKey(name, signed.startswith("-")))
    return tuple(keys.values())


def read_same(settings: list[Setting], known: Known | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_fixed_resource(setting.flag(), known) for setting in settings))


def _fixed_resource(word: Parsed, known: Known | None) -> str:
    name, kind = read_resource(word, known)
    if known is not None and kind not in (Kind.STATIC, Kind.STRING, Kind.BOOLEAN):
        raise ParseError(
            word, f"{name} changes as jobs run; hosts are grouped by a static, string or boolean resource."
        )
    return name


def read_span(settings: list[Setting], notes: Notes) -> Span | None:
    span = None
    rest = settings[::-1]
    while rest:
        setting = rest.pop()
        key = choose(setting.key, ("hosts", "ptile", "block", "stripe", "gtile"))
        if key == "gtile":
            notes["span", key] = read_gpu_tile(setting.word())
        elif span is not None:
            raise ParseError(setting.key, "A span is one of hosts, ptile, block and stripe.")
        elif key == "ptile":
            span = _read_ptile(setting.word(), rest)
        elif key == "hosts":
            span = Span("any") if setting.word() == "-1" else Span("hosts", read_count(setting.word()))
        elif key == "block":
            span = Span("block", read_count(setting.word()))
        else:
            setting.only("value")
            span = Span("stripe", read_count(setting.word()) if setting.value else None)
    return span


def read_gpu_tile(word: Parsed) -> str:
    return "'!'" if unquote(word) == "!" else str(read_count(word))


def _read_ptile(first: Parsed, rest: list[Setting]) -> Span:
    """`4`, `'!'`, `'!',HP:8,SGI:2` or `HP:8,SGI:2`. Takes what it uses from the end of `rest`."""
    words = [first]
    while rest and rest[-1].value is None:
        words.append(rest.pop().flag())
    default = words.pop(0) if len(words) % 2 or unquote(first) == "!" else None
    if len(words) % 2:
        raise ParseError(words[-1].end_pos, f'Expected ":" and a number of tasks after {quote(words[-1])}.')
    tiles = {unquote(name): read_count(size) for name, size in zip(words[::2], words[1::2], strict=True)}
    size = None if default is None or unquote(default) == "!" else read_count(default)
    return Span("ptile", size, tuple(tiles.items()))


def read_compute_unit(settings: list[Setting], known: Known | None) -> ComputeUnit | None:
    given = by_key(settings, ("type", "pref", "maxcus", "usablecuslots", "balance", "excl"))
    if not given:
        return None
    unit = ComputeUnit(
        type=_fixed_resource(given["type"].word(), known) if "type" in given else None,
        prefer=choose(given["pref"].word(), _PREFERENCES) if "pref" in given else "config",
        max_units=read_count(given["maxcus"].word(), least=0) or None if "maxcus" in given else None,
        min_tasks=read_count(given["usablecuslots"].word()) if "usablecuslots" in given else None,
        balance="balance" in given and bool(given["balance"].flag()),
        exclusive="excl" in given and bool(given["excl"].flag()),
    )
    if unit.balance and (unit.prefer == "bestfit" or unit.min_tasks):
        raise ParseError(given["balance"].key, "balance cannot go with pref=bestfit or usablecuslots.")
    return unit


def read_affinity(settings: list[Setting]) -> Affinity | None:
    given = by_key(settings, (*_LEVELS, "cpubind", "membind", "distribute"))
    if not given:
        return None
    units = [setting for key, setting in given.items() if key in _LEVELS]
    if len(units) > 1:
        raise ParseError(units[1].key, "A task asks for one kind of unit.")
    affinity = _read_unit(units[0]) if units else Affinity()
    if "cpubind" in given:
        affinity = replace(affinity, cpubind=_level(given["cpubind"].word()))
    if "membind" in given:
        affinity = replace(affinity, membind=choose(given["membind"].word(), _BINDINGS))
    if "distribute" in given:
        word, items = given["distribute"].given()
        affinity = replace(affinity, distribute=choose(word, _DISTRIBUTIONS))
        if items:
            if affinity.distribute != "pack" or len(items) > 1 or items[0].word() != "1":
                raise ParseError(word, "Expected any, balance, pack, or pack with one level as in pack(socket=1).")
            affinity = replace(affinity, pack_into=_level(items[0].key))
    return affinity


def _read_unit(setting: Setting) -> Affinity:
    setting.only("items", "times")
    items = list(setting.head.items or ())
    count = read_count(items.pop(0).flag()) if items and items[0].value is None else 1
    affinity = Affinity(_level(setting.key), count, read_count(setting.times) if setting.times else 1)
    given = by_key(items, ("same", "exclusive"))
    if "same" in given:
        affinity = replace(affinity, same=_level(given["same"].word()))
    if "exclusive" in given:
        level, *scopes = given["exclusive"].given().words()
        widest = max((choose(scope, _EXCLUSIONS) for scope in scopes), key=_EXCLUSIONS.index, default="injob")
        affinity = replace(affinity, exclusive=_level(level), exclusive_scope=widest)
    return affinity


def _level(word: Parsed) -> Level:
    return _LEVELS[choose(word, _LEVELS)]
