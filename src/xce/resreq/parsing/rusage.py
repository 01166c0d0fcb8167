"""Parses resource reservations: the rusage section and the -gpu string."""

import re
from math import ceil

from msgspec.structs import replace

from xce.resreq.errors import ParseError, did_you_mean, quote
from xce.resreq.names import GPUS, Kind, Known, is_rising, scale
from xce.resreq.parsing.grammar import Parsed
from xce.resreq.parsing.sections import Notes, read_gpu_tile
from xce.resreq.parsing.settings import Setting, by_key, choose, read_count, read_duration, read_resource, unquote
from xce.resreq.tree import Phase, Scope, Usage
from xce.resreq.units import MAX_AMOUNT, minutes_text, read_quantity

MAX_OPTIONS = 64
MODEL_WITH_MEMORY = re.compile(r"(.+)[-#]([0-9.]+[MGT]B?)", re.IGNORECASE)

_SCOPES: tuple[Scope, ...] = ("task", "host", "job")
_TIMING = ("duration", "decay")

# The values of each GPU switch, and how many of the first ones XCE honours. A job always has its GPUs to itself.
_SWITCHES: dict[str, tuple[tuple[str, ...], int]] = {
    "mode": (("shared", "exclusive_process"), 2),
    "j_exclusive": (("no", "yes"), 2),
    "mps": (("no", "yes", "per_socket", "per_gpu"), 1),
    "gvendor": (("nvidia", "amd"), 1),
    **dict.fromkeys(("aff", "block", "gpack", "glink", "nvlink"), (("no", "yes"), 1)),
}
_GPU_KEYS = ("gmodel", "gmem", "gtile", "mig", *_SWITCHES)
_MPS_FLAGS = ("share", "shared", "nocvd")


def read_rusage(settings: list[Setting], known: Known | None, notes: Notes) -> tuple[tuple[Usage, ...], ...]:
    options: list[list[Setting]] = []
    for setting in _without_mps_flags(settings):
        if not options or setting.separator == "||":
            if len(options) == MAX_OPTIONS:
                raise ParseError(setting.key, f'There may be {MAX_OPTIONS} options joined by "||".')
            options.append([])
        options[-1].append(setting)
    return tuple(dict.fromkeys(_read_option(option, known, notes) for option in options))


def read_gpu(settings: list[Setting], notes: Notes) -> Usage:
    given = by_key(_without_mps_flags(settings), ("num", *_GPU_KEYS))
    count = given.pop("num", None)
    usage = Usage(GPUS, (Phase(1),))
    if count is not None:
        usage = Usage(GPUS, (Phase(read_count(count.word("per"), least=0)),), _scope(count, GPUS))
    return _with_gpu_settings(usage, given, notes)


def _without_mps_flags(settings: list[Setting]) -> list[Setting]:
    kept: list[Setting] = []
    for setting in settings:
        if not (kept and kept[-1].key == "mps" and setting.key in _MPS_FLAGS and setting.value is None):
            kept.append(setting)
    return kept


def _read_option(settings: list[Setting], known: Known | None, notes: Notes) -> tuple[Usage, ...]:
    """Parse one `||` option: groups of resources joined by colons, each followed by its duration and decay."""
    groups: list[tuple[dict[str, Setting], list[Setting]]] = []
    gpu_settings: list[Setting] = []
    seen: set[str] = set()
    for setting in settings:
        if setting.key in _TIMING:
            if not groups or setting.separator != ":":
                raise ParseError(setting.key, f'{setting.key} follows the resources that it applies to, after a ":".')
            groups[-1][1].append(setting)
        elif setting.key in _GPU_KEYS and GPUS in seen:
            gpu_settings.append(setting)
        else:
            name = _reservable(setting.key, known)
            if name in seen:
                raise ParseError(setting.key, f"{name} is reserved twice.")
            seen.add(name)
            if not groups or groups[-1][1] or setting.separator == ",":
                groups.append(({}, []))
            groups[-1][0][name] = setting

    usages = []
    for resources, timing in groups:
        for name, setting in resources.items():
            usage = Usage(name, _phases(name, setting, by_key(timing, _TIMING)), _scope(setting, name))
            if name == GPUS:
                usage = _with_gpu_settings(
                    _for_whole_run(usage, setting, notes), by_key(gpu_settings, _GPU_KEYS), notes
                )
            usages.append(usage)
    return tuple(usages)


def _reservable(word: Parsed, known: Known | None) -> str:
    if word in ("gmodel", "gmem"):
        raise ParseError(word, f"{word} follows a number of GPUs, as in {GPUS}=1:{word}=...")
    if known is not None and word not in known and (hint := did_you_mean(word, _TIMING)):
        raise ParseError(word, f"Unknown resource {quote(word)}.{did_you_mean(word, (*known, *_TIMING)) or hint}")
    name, kind = read_resource(word, known)
    if known is None or kind is None:
        return name
    if name == "slots":
        raise ParseError(word, "Slots are asked for with -n.")
    if kind not in (Kind.CONSUMABLE, Kind.SHARED) and not is_rising(name, known):
        hint = f' Did you mean "{GPUS}"?' if name == "ngpus" else f" Test it in select[{name}..] instead."
        raise ParseError(word, f"{name} cannot be reserved.{hint}")
    return name


def _scope(setting: Setting, name: str) -> Scope | None:
    return choose(setting.per, _SCOPES[:2] if name == GPUS else _SCOPES) if setting.per else None


def _phases(name: str, setting: Setting, timing: dict[str, Setting]) -> tuple[Phase, ...]:
    setting.only("value", "per")
    words = setting.value.words() if setting.value else []
    amounts = [_amount(name, word) for word in words] or [0]
    for word, amount, before in zip(words[1:], amounts[1:], amounts, strict=False):
        if amount > before:
            raise ParseError(word, "An amount cannot grow from one phase to the next.")

    lists = {key: given.given().words() for key, given in timing.items()}
    for key, values in lists.items():
        if len(values) > len(amounts):
            raise ParseError(values[len(amounts)], f"There are more {key} values than amounts of {name}.")
    durations = [read_duration(word) for word in lists.get("duration", ())]
    decays = [choose(word, ("0", "1")) == "1" for word in lists.get("decay", ())]
    if len(durations) < len(amounts) - 1:
        raise ParseError(setting.key, "Every phase but the last needs a duration.")
    return tuple(
        Phase(amount, durations[i], i < len(decays) and decays[i]) if i < len(durations) else Phase(amount)
        for i, amount in enumerate(amounts)
    )


def _amount(name: str, word: Parsed, text: str | None = None) -> int:
    value = read_quantity(word if text is None else text)
    if value is None:
        raise ParseError(word, f"Expected an amount such as 4, 0.5 or 16G but found {quote(word)}.")
    if name == GPUS and value.denominator != 1:
        raise ParseError(word, "GPUs are reserved whole.")
    if value * scale(name) > MAX_AMOUNT:
        raise ParseError(word, "This amount is too large.")
    return ceil(value * scale(name))


def _for_whole_run(usage: Usage, setting: Setting, notes: Notes) -> Usage:
    """Reserve GPUs for the whole run, because a running program cannot release a device."""
    if len(usage.phases) > 1:
        raise ParseError(setting.key, "GPUs are held for a job's whole run, not in phases.")
    if usage.phases[0].duration:
        notes["rusage", "duration"] = minutes_text(usage.phases[0].duration)
    return replace(usage, phases=(Phase(usage.amount),))


def _with_gpu_settings(usage: Usage, given: dict[str, Setting], notes: Notes) -> Usage:
    if "gmodel" in given:
        word = given["gmodel"].word()
        if match := MODEL_WITH_MEMORY.fullmatch(word):
            usage = replace(usage, gpu_model=match[1], gpu_memory=_amount("mem", word, match[2]))
        else:
            usage = replace(usage, gpu_model=unquote(word))
    if "gmem" in given:
        usage = replace(usage, gpu_memory=max(_amount("mem", given["gmem"].word()), usage.gpu_memory or 0))
    if "gtile" in given:
        notes["rusage", "gtile"] = read_gpu_tile(given["gtile"].word())
    if "mig" in given:
        sizes = (given["mig"].word("per"), given["mig"].per)
        notes["rusage", "mig"] = "/".join(str(read_count(size)) for size in sizes if size)
    for key, (values, honoured) in _SWITCHES.items():
        if key in given and (value := choose(given[key].word(), values)) not in values[:honoured]:
            notes["rusage", key] = value
    return usage
