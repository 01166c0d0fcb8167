"""badmin rc view: the providers of elastic hosts, with their templates, requests and machines."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from xce.commands.command import CommandContext
from xce.commands.effects import Out, Steps
from xce.commands.lsf.output import text
from xce.config.schema import Config
from xce.model.errors import XceError
from xce.protocol.elastic import ElasticState, HostRequest
from xce.util.text import columns, counted

_STATES = ("starting", "joined", "draining", "returning")


def resource_connector(context: CommandContext, argv: list[str]) -> Steps:
    if argv != ["view"]:
        raise XceError("Expected: badmin rc view [-json]")
    providers = _providers(context.cluster.config, context.cluster.elastic_state)
    if context.has("-json"):
        yield Out(json.dumps({"numProviders": len(providers), "providers": providers}) + "\n")
    else:
        blocks = ("\n".join(_lines(provider, context.cluster.now)) + "\n" for provider in providers)
        yield Out("\n".join(blocks) or "No host provider is configured.\n")
    return 0


def _providers(config: Config, state: ElasticState) -> list[dict[str, Any]]:
    """Those of the configuration, and those that were removed from it and still have machines."""
    requests = state.requests.values()
    providers = {each.provider.name: each.provider for each in requests} | config.providers
    templates = {each.template.name: each.template for each in requests} | config.templates
    return [
        {
            "name": name,
            "type": provider.type,
            "max_hosts": provider.max_hosts,
            "templates": [
                _template(each.name, each.max_hosts if each.name in config.templates else 0, state)
                for each in templates.values()
                if each.provider == name
            ],
            "requests": [
                _request(each) for each in requests if each.provider.name == name and (each.held or each.unnamed)
            ],
        }
        for name, provider in providers.items()
    ]


def _template(name: str, most: int, state: ElasticState) -> dict[str, Any]:
    requests = [each for each in state.requests.values() if each.template.name == name]
    counts = Counter[str](machine.state for each in requests for machine in each.held)
    counts["starting"] += sum(each.unnamed for each in requests)
    failure = state.failures.get(name)
    return {
        "name": name,
        "max_hosts": most,
        **{key: counts[key] for key in _STATES},
        "failure": failure and {"count": failure.count, "retry_at": failure.retry_at, "why": failure.why},
    }


def _request(request: HostRequest) -> dict[str, Any]:
    return {
        "key": request.key,
        "id": request.provider_id,
        "template": request.template.name,
        "time": request.time,
        "count": request.count,
        "unnamed": request.unnamed,
        "note": request.note,
        "machines": [
            {
                "id": each.id,
                "name": each.host or each.name,
                "state": each.state,
                "since": each.since,
                "end": each.end,
                "note": each.note,
            }
            for each in request.held
        ],
    }


def _lines(provider: dict[str, Any], now: float) -> Iterator[str]:
    most = "" if provider["max_hosts"] is None else f", at most {counted(provider['max_hosts'], 'host')}"
    yield f"Provider {provider['name']} ({provider['type']}{most})"
    rows = [[str(each[key]) for key in ("name", "max_hosts", *_STATES)] for each in provider["templates"]]
    yield from columns([("TEMPLATE", "MAX", *map(str.upper, _STATES)), *rows], range(1, 6))
    for template in provider["templates"]:
        if failure := template["failure"]:
            retry = f"; the next try is at {text.long_time(failure['retry_at'])}" if failure["retry_at"] > now else ""
            failures = counted(failure["count"], "failure")
            yield f"Template {template['name']}, {failures} in a row: {failure['why']}{retry}"
    for request in provider["requests"]:
        asked = f"{counted(request['count'], 'machine')} at {text.long_time(request['time'])}"
        note = f": {request['note']}" if request["note"] else ""
        yield f"Request {request['key']} ({request['id'] or 'not confirmed'}) for {asked}{note}"
        yield from columns(
            [
                (
                    each["name"] or "-",
                    each["id"],
                    each["state"],
                    f"since {text.long_time(each['since'])}",
                    each["note"] or (f"until {text.long_time(each['end'])}" if each["end"] else ""),
                )
                for each in request["machines"]
            ]
        )
