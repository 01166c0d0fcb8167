"""Sums up a pending job's reasons in one sentence."""

from msgspec.structs import replace

from xce.model.reasons import RULED_OUT, Code, Reason, on_idle
from xce.util.text import counted, listed

_SHORT_FORMS = {
    Code.SLOTS: "too few slots",
    Code.RESOURCE: "too little {}",
    Code.GPU: "too few GPUs",
    Code.AFFINITY: "too few cores",
    Code.HOST_LIMIT: "limit {} reached",
    Code.HOST_CLOSED: "closed",
    Code.HOST_DISPATCH_WINDOW: "dispatch window closed",
    Code.EXCLUSIVE: "other jobs present",
    Code.ACCEPT_INTERVAL: "a job just started",
}


def pending(label: str, reasons: list[Reason], hosts: int) -> str:
    if reasons[0].code is Code.HELD:
        return f"Job {label} is on hold until bresume releases it."
    if reasons[0].code is Code.DEPENDENCY_NEVER:
        return f"Job {label} will never start: {reasons[0].text}."
    text = main_reason(reasons, hosts)
    return f"Job {label} is pending{' because' if ': ' in text else ':'} {text}."


def never(label: str, reasons: list[Reason], hosts: int) -> str:
    """The summary of a job that would not fit, for these reasons, even if the cluster were idle."""
    reworded = [replace(reason, text=on_idle(reason)) for reason in reasons]
    return f"Job {label} can never run on this cluster: {main_reason(reworded, hosts)}."


def main_reason(reasons: list[Reason], hosts: int) -> str:
    where = reasons[0].where
    if where.startswith("branch"):  # one that some host could serve says more than one that none can
        where = next((reason.where for reason in reasons if reason.code not in RULED_OUT), where)
    own = [reason for reason in reasons if reason.where == where]
    relevant = [reason for reason in own if reason.code not in RULED_OUT] or own
    first = relevant[0]
    if first.hosts and len(relevant) > 1:
        causes = [f"{_short_form(reason)} ({counted(reason.hosts, 'host')})" for reason in relevant[:3]]
        text = f"no host fits: {listed(causes)}"
    elif first.text.startswith(("needs ", "waits ")):
        text = first.text.removeprefix("needs 1 job; ") if first.code is Code.LIMIT else first.text
        text = f"it {text}" if text == first.text else text
        if first.hosts < hosts:
            text = text.replace("none is free", "none is free on the hosts that it may use")
            text = text.replace("no host has any", "no host that it may use has any")
    elif first.hosts:
        text = _on_all_hosts(first, "every host" if first.hosts == hosts else "every host that it may use")
    else:
        text = first.text
    choice = next((kind for kind in ("branch", "rusage option") if where.startswith(kind)), "")
    return f"{f'no {choice} fits; ' * bool(choice)}in {where}, {text}" if where else text


def _on_all_hosts(reason: Reason, hosts: str) -> str:
    if reason.code is Code.EXCLUSIVE:
        return f"it wants hosts to itself, and {hosts} has other jobs"
    if reason.code in (Code.SELECT, Code.HOST_LIMIT):
        failure, separator, note = reason.text.partition("; ")
        return f"{failure} on {hosts}{separator}{note}"
    return f"{hosts} {'' if reason.code is Code.ACCEPT_INTERVAL else 'is '}{reason.text}"


def _short_form(reason: Reason) -> str:
    return _SHORT_FORMS[reason.code].format(reason.subject) if reason.code in _SHORT_FORMS else reason.text
