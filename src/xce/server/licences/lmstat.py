"""Parses the output of FlexLM's `lmstat -a`."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from xce.model.licences import UNCOUNTED, Checkout, FeatureUse
from xce.util.text import one_line

_LONGEST_LINE = 2000
_LONGEST_QUOTE = 200

_SERVER = re.compile(r"License server status:\s*(.*)")
_UP = re.compile(r"\S+: (license server )?UP\b")
_DOWN = re.compile(
    r"(\S+): .*(?:\bdown\b|cannot (?:connect|read|find)|not (?:running|responding)|no socket|\(-\d+,\d+)", re.IGNORECASE
)
_ERROR = re.compile(r"Error getting status|lmgrd is not running")
_FEATURE = re.compile(r"Users of (\S+):\s*(.*)")
_TOTALS = re.compile(r"\(Total of (\d{1,9}) licenses? issued;\s+Total of (\d{1,9}) (?:[\w-]+ )*?licenses? in use\)")
_VENDOR = re.compile(r'"[^"]*" v\S+, vendor: ([^\s,]+)')
_RESERVATION = re.compile(r"(\d{1,9}) RESERVATIONs? for ([^(]+)")
_HANDLE = re.compile(r" \(v[^\s()]*\) \(([^\s()]+ \d+)\),? ?((?:start [^,(]*)?)")
_TOKENS = re.compile(r"(?:, |queued for )(\d{1,9}) licenses?")
_LINGER = re.compile(r"\(linger: (?:\d+ / )?(\d{1,12})")


@dataclass
class _Section:
    """The lines under one `Users of FEATURE`."""

    heading: str
    vendors: set[str] = field(default_factory=set)
    checkouts: list[Checkout] = field(default_factory=list)
    reservations: list[tuple[str, int]] = field(default_factory=list)


@dataclass
class _Server:
    """The lines under one `License server status`. Three redundant servers share one."""

    is_up: bool = False
    has_vendor_up: bool = False
    down: dict[str, str] = field(default_factory=dict)  # lmstat's words, by server or vendor daemon
    sections: dict[str, list[_Section]] = field(default_factory=dict)


def read_lmstat(text: str, features: Collection[str]) -> dict[str, FeatureUse | str]:
    """Return each feature's use, or else why it is not known."""
    lines = text.splitlines()
    servers = _read_servers(lines, features)
    if not any(server.is_up or server.down or server.sections for server in servers.values()):
        first = next(filter(None, map(str.strip, lines)), "")
        problem = f'"{_quoted(first)}", which is not the output of lmstat -a' if first else "nothing"
        return dict.fromkeys(features, f"its licence command printed {problem}")
    return {feature: _feature_use(feature, servers) for feature in features}


def _read_servers(lines: list[str], features: Collection[str]) -> dict[str, _Server]:
    servers = {"": (server := _Server())}
    section, is_in_usage = None, False
    for whole in lines:
        line = whole[:_LONGEST_LINE].strip()
        if line.startswith("Users of ") and (match := _FEATURE.match(line)):
            section, is_in_usage = _Section(match[2]) if match[1] in features else None, True
            if section:
                server.sections.setdefault(match[1], []).append(section)
        elif line.startswith("License server status") and (match := _SERVER.match(line)):
            server, section, is_in_usage = _Server(), None, False
            servers.setdefault(_quoted(match[1]), server)  # a server that the command names twice counts once
        elif _ERROR.match(line):
            server.down[""] = _quoted(line)
        elif line.startswith("Vendor daemon status"):
            section, is_in_usage = None, False
        elif section:
            _read_usage(line, section)
        elif is_in_usage:
            continue
        elif match := _UP.match(line):
            server.is_up |= bool(match[1])
            server.has_vendor_up |= not match[1]
        elif match := _DOWN.match(line):
            server.down[match[1]] = _quoted(line)
    return servers


def _read_usage(line: str, section: _Section) -> None:
    if match := _HANDLE.search(line):
        words, rest = line[: match.start()].split(), line[match.end(1) :]
        if len(words) > 1:
            host = _place_of_host(words)
            tokens, linger = _TOKENS.search(rest), _LINGER.search(rest)
            user = " ".join(words[:host])
            section.checkouts.append(
                Checkout(
                    f"{user} {words[host]} {match[1]} {match[2].strip()}",
                    user,
                    words[host],
                    int(tokens[1]) if tokens else 1,
                    "queued for" in rest,
                    int(linger[1]) if linger else 0,
                )
            )
    elif match := _RESERVATION.match(line):
        section.reservations.append((_quoted(match[2].strip()), int(match[1])))
    elif match := _VENDOR.match(line):
        section.vendors.add(match[1])


def _place_of_host(words: list[str]) -> int:
    """Which word is the host. A user's name may have spaces, which shows only if the display is recognised."""
    for place in range(1, len(words) - 1):
        if words[place + 1].startswith(("/dev/", words[place])):
            return place
    return 1


def _feature_use(feature: str, servers: dict[str, _Server]) -> FeatureUse | str:
    issued, in_use, unreadable = 0, 0, ""
    counted: list[_Section] = []
    names: dict[str, None] = {}
    for name, server in servers.items():
        for section in server.sections.get(feature, ()):
            if server.down and not (server.is_up and server.has_vendor_up and section.vendors.isdisjoint(server.down)):
                continue
            if totals := _TOTALS.match(section.heading):
                issued, in_use = issued + int(totals[1]), in_use + int(totals[2])
            elif section.heading.startswith("(Uncounted"):
                issued, in_use = issued + UNCOUNTED, in_use + sum(each.tokens for each in section.checkouts)
            else:
                unreadable = f'the licence server gives no total for {feature}: "{_quoted(section.heading)}"'
                continue
            counted.append(section)
            names[name] = None
    down = next((line for server in servers.values() for line in server.down.values()), "")
    if not counted:
        missing = f"the licence server lists no feature {feature}"
        return unreadable or (f'the licence server is down: "{down}"' if down else missing)
    return FeatureUse(
        issued,
        in_use,
        tuple(checkout for section in counted for checkout in section.checkouts),
        tuple(reservation for section in counted for reservation in section.reservations),
        tuple(filter(None, names)),
        f'a licence server or vendor daemon is down: "{down}"' if down else "",
    )


def _quoted(text: str) -> str:
    return one_line(text[:_LONGEST_QUOTE])
