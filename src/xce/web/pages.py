"""The dashboard's routes. Each queries the daemon and renders a template."""

import json
import re
import time
from collections.abc import Callable
from datetime import date, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
import msgspec
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from xce.api.connection import Unreachable
from xce.api.options import label_of
from xce.explain.shares import Shares, shown_trees
from xce.model.errors import NoSuchJob, NotPermitted, XceError
from xce.model.sweep import Failure
from xce.protocol.sweeps import SweepUpdate
from xce.protocol.views import Job
from xce.util.charts import Sample
from xce.web import figures, filters
from xce.web.actions import Actions
from xce.web.connection import TimeoutConnection
from xce.web.metrics import Metrics
from xce.web.output import job_output

JOBS_ON_PAGE = 50
HOSTS_ON_PAGE = 50
SHARES_ON_PAGE = 500
FAILURES_ON_PAGE = 100
USAGE_ROWS_ON_PAGE = 500
WASTEFUL_ON_PAGE = 10

PERIODS = {"15m": 900, "1h": 3600, "6h": 6 * 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400}
USAGE_PERIODS = {"24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400, "90d": 90 * 86400}
USAGE_TIMEOUT = 600  # seconds; a large cluster's month has millions of jobs
USAGE_GROUPS = ("user", "project", "queue")
STATES = {
    "waiting": ["PEND", "PSUSP"],
    "active": ["RUN", "USUSP", "SSUSP"],  # what is on a host
    "running": ["RUN"],
    "suspended": ["USUSP", "SSUSP"],
    "done": ["DONE"],
    "failed": ["EXIT"],
}
EVERYONE = "all"

Context = dict[str, Any]

_FOLDER = Path(__file__).parent
_ERROR_PAGES = {
    Unreachable: (503, "The cluster does not answer"),
    NoSuchJob: (404, "No such job"),
    NotPermitted: (403, "Permission denied"),
}


class Dashboard:
    """The Starlette application, with a method that gathers the data for each page."""

    def __init__(self, connection: TimeoutConnection, root: str, allow_actions: bool = False) -> None:
        self._connection, self._root = connection, root
        self._cluster: Context = connection.ask("cluster")
        self._actions = Actions(connection, self._cluster["user"]) if allow_actions else None
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= filters.FILTERS
        pages: dict[str, tuple[str, Callable[[Request], Context]]] = {
            "/": ("overview", self._overview),
            "/jobs": ("jobs", self._jobs),
            "/jobs/{job}": ("job", self._job),
            "/hosts": ("hosts", self._hosts),
            "/usage": ("usage", self._usage_form),
            "/shares": ("shares", self._shares),
            # Slow queries are parts, which the page fetches after it has loaded.
            "/parts/why/{job}": ("parts/why", self._why),
            "/parts/trace/{job}": ("parts/trace", self._trace),
            "/parts/output/{job}": ("parts/output", self._output),
            "/parts/failures/{job}": ("parts/failures", self._failures),
            "/parts/memory/{job}": ("parts/memory", self._memory),
            "/parts/usage": ("parts/usage", self._usage),
            "/parts/shares": ("parts/shares", self._shares),
        }
        routes = [Route(path, partial(self._respond, *page)) for path, page in pages.items()]
        others = [Route("/metrics", self._metrics), Mount("/static", StaticFiles(directory=_FOLDER / "static"))]
        routes.append(Route("/jobs/{job}/actions/{action}", self._act, methods=["POST"]))
        self.app = Starlette(routes=[*routes, *others], exception_handlers={404: self._not_found})

    def _respond(self, template: str, gather: Callable[[Request], Context], request: Request) -> Response:
        try:
            self._cluster = self._connection.ask("cluster")
            return self._render(request, template, gather(request))
        except XceError as error:
            status, title = _ERROR_PAGES.get(type(error), (400, "Invalid request"))
            template = "parts/problem" if template.startswith("parts/") else "problem"
            return self._render(request, template, {"title": title, "message": str(error), "status": status}, status)

    def _act(self, request: Request) -> Response:
        try:
            if self._actions is None:
                raise NotPermitted("This dashboard is read-only. Start it with: xce web --allow-actions")
            text, status = self._actions.run(self._ask_job(request), request.path_params["action"]), 200
        except XceError as error:
            text, status = str(error), _ERROR_PAGES.get(type(error), (409,))[0]
        return PlainTextResponse(text.encode(errors="replace"), status)

    def _not_found(self, request: Request, _: Exception) -> Response:
        return self._render(request, "problem", {"title": "No such page", "message": "", "status": 404}, 404)

    def _render(self, request: Request, template: str, context: Context, status: int = 200) -> Response:
        query = dict(request.query_params)

        def here(**changes: object) -> str:
            return "?" + urlencode({name: value for name, value in (query | changes).items() if value})

        text = self._templates.get_template(f"{template}.html").render(
            root=self._root, page=template, cluster=self._cluster, now=time.time(), query=query, here=here, **context
        )
        return HTMLResponse(text.encode(errors="replace"), status, {"cache-control": "no-store"})

    def _metrics(self, _: Request) -> Response:
        return PlainTextResponse(Metrics(self._connection).text(), media_type="text/plain; version=0.0.4")

    def _overview(self, request: Request) -> Context:
        period = request.query_params.get("period", "")
        period = period if period in PERIODS else "1h"
        census, levels = self._connection.ask("census"), self._connection.ask("levels", seconds=PERIODS[period])
        return {
            **census,
            "periods": PERIODS,
            "period": period,
            "slots_chart": figures.chart(
                [Sample(a, b, slots) for a, b, slots, _ in levels], census["resources"]["slots"][1]
            ),
            "waiting_chart": figures.chart([Sample(a, b, waiting) for a, b, _, waiting in levels]),
            "map": figures.host_map(self._connection.ask("hosts")["map"]),
        }

    def _jobs(self, request: Request) -> Context:
        query = request.query_params
        user, text = query.get("user", "").strip() or self._cluster["user"], query.get("q", "").strip()
        search: Context = {name: query.get(name, "").strip() or None for name in ("queue", "project", "host")}
        text, whole_arrays = text.removesuffix("[*]"), not search["host"]
        by_name = {**search, "text": text, "user": None if user == EVERYONE else user}
        match = re.fullmatch(r"#?([0-9]{1,18})(\[.*\])?", text)
        by_id = match and {**search, "id": int(match[1]), "text": match[2] or ""}
        if by_id and text.startswith("#"):
            return {**self._listing(request, by_id, whole_arrays), "user": user}
        listing = self._listing(request, by_name, whole_arrays)
        if by_id:  # digits may be an id or part of a name, and the job with that id comes first
            others = [job for job in listing["jobs"] if job["id"] != by_id["id"]]
            first = [] if query.get("before") else self._listing(request, by_id, whole_arrays)["jobs"]
            listing["jobs"] = first + others if first else listing["jobs"]
        return {**listing, "user": user}

    def _listing(self, request: Request, search: Context, whole_arrays: bool = False) -> Context:
        if states := STATES.get(request.query_params.get("state", "")):
            search["states"] = states
        match = re.fullmatch(r"([0-9]{1,18})\.([0-9]{1,18})", request.query_params.get("before", ""))
        before = match and [int(part) for part in match.groups()]
        found = self._connection.ask(
            "jobs", search=search, before=before, limit=JOBS_ON_PAGE, whole_arrays=whole_arrays
        )
        return {"jobs": found["jobs"], "older": ".".join(map(str, found["before"] or ())), "states": STATES}

    def _job(self, request: Request) -> Context:
        view = self._ask_job(request)
        job, controls = msgspec.structs.asdict(view), self._actions.controls(view) if self._actions else []
        is_array = sum(job["elements"].values()) > 1 or (job["elements"] and job["label"] == str(job["id"]))
        elements = {"id": job["id"], "text": "".join(re.findall(r"\[[0-9]+-[0-9]+\]", job["label"]))}
        listing = self._listing(request, elements) if is_array else {}
        return {"job": job, "is_array": is_array, "controls": controls, **listing}

    def _hosts(self, request: Request) -> Context:
        query = request.query_params
        offset = int(query["from"]) if re.fullmatch("[0-9]{1,9}", query.get("from", "")) else 0
        wanted: Context = {"text": query.get("q", "").strip(), "state": query.get("state", "")}
        found = self._connection.ask("hosts", offset=offset, limit=HOSTS_ON_PAGE, **wanted)
        paging = {"offset": offset, "size": HOSTS_ON_PAGE, "total": len(found["map"])}
        return {"hosts": found["page"], "map": figures.host_map(found["map"]), **paging}

    def _usage_form(self, request: Request) -> Context:
        query, periods, today = request.query_params, [*USAGE_PERIODS, "dates"], date.today()
        return {
            "periods": periods,
            "period": query["period"] if query.get("period") in periods else "7d",
            "timeout": USAGE_TIMEOUT,
            "groups": USAGE_GROUPS,
            "by": query["by"] if query.get("by") in USAGE_GROUPS else "user",
            "first": query.get("first") or today.replace(day=1).isoformat(),
            "last": query.get("last") or today.isoformat(),
        }

    def _usage(self, request: Request) -> Context:
        form, now = self._usage_form(request), time.time()
        seconds = USAGE_PERIODS.get(form["period"])
        since, until = (now - seconds, now) if seconds else _days(form["first"], form["last"])
        connection = TimeoutConnection(USAGE_TIMEOUT)
        usage = connection.ask("usage", search={}, by=form["by"], since=since, until=until, top=WASTEFUL_ON_PAGE)
        return {**usage, "rows": usage["rows"][:USAGE_ROWS_ON_PAGE], "omitted": len(usage["rows"][USAGE_ROWS_ON_PAGE:])}

    def _shares(self, _: Request) -> Context:
        shares = msgspec.json.decode(self._connection.ask("shares", json=True), type=Shares)
        trees = shown_trees(shares)
        omitted = sum(len(rows[SHARES_ON_PAGE:]) for rows in trees.values())
        shown = {title: rows[:SHARES_ON_PAGE] for title, rows in trees.items()}
        return {"shares": shares, "trees": shown, "omitted": omitted}

    def _why(self, request: Request) -> Context:
        why = json.loads(self._connection.ask("why", job=_label(request), json=True))
        return {
            "why": why,
            "label": _label(request),
            "is_of_one_element": bool(why["receipt"]) and why["job"] != _label(request),
            "actions": self._actions.advice(self._ask_job(request), why) if self._actions else {},
        }

    def _memory(self, request: Request) -> Context:
        memory = self._connection.ask("job_memory", job=_label(request))
        samples = [Sample(*each) for each in memory["samples"]]
        return {**memory, "chart": samples and figures.memory_chart(samples, memory["reserved"], memory["limit"])}

    def _trace(self, request: Request) -> Context:
        trace = json.loads(self._connection.ask("trace", words=[_label(request)], json=True))
        latest = trace["records"][-3:]
        return {"on_copy": trace["on_copy"], "records": [(each, figures.tree(each["entries"])) for each in latest]}

    def _output(self, request: Request) -> Context:
        job = self._ask_job(request)
        return {"job": job, "streams": job_output(self._connection, job)}

    def _ask_job(self, request: Request) -> Job:
        return msgspec.convert(self._connection.ask("job", job=_label(request)), Job)

    def _failures(self, request: Request) -> Context:
        """A sweep's first failures, in the order of their items."""
        job, failures, cursor = self._ask_job(request), list[Failure](), 0
        while len(failures) < min(job.items.get("failed", 0), FAILURES_ON_PAGE):
            update = msgspec.convert(
                self._connection.ask("sweep_follow", job=job.id, cursor=cursor, output=False), SweepUpdate
            )
            if update.cursor == cursor:
                break
            failures, cursor = failures + update.failures, update.cursor
        return {"job": job, "failures": sorted(failures, key=lambda failure: failure.number)[:FAILURES_ON_PAGE]}


def _days(first: str, last: str) -> tuple[float, float]:
    """The period from the start of one local day to the end of another."""
    try:
        since = datetime.strptime(first, "%Y-%m-%d").timestamp()
        until = (datetime.strptime(last, "%Y-%m-%d") + timedelta(days=1)).timestamp()
    except (ValueError, OverflowError):
        raise XceError("Give the first and the last day as dates, such as 2026-03-01") from None
    if since >= until:
        raise XceError("The first day must not be after the last")
    return since, until


def _label(request: Request) -> str:
    return label_of(request.path_params["job"])
