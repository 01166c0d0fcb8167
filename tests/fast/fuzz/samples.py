"""Good input, from which the fuzzers start."""

import json
import re
from pathlib import Path

from tests.fast.core.jobs.chaos import COMPOUNDS, REQUIREMENTS
from xce.commands.submit.options import JOB_OPTIONS

_ROOT = Path(__file__).parents[3]

_DEPENDENCIES = (
    "done(1) && !exit('a*', >2)",
    "(ended(2[1-5:2]) || started(2[*])) && numdone(2, *)",
    'numrun(1,>=3) || "x"',
)
_OPTIONS = (
    "-J a[1-9:2,20]%3 -n 2,4 -W 1:30 -We 5 -M 2G -c 10 -q normal -P p -m h1 -sp 60 -r -x",
    "-b 2030:1:2:3:4 -t 2031:12:31:23:59 -wa USR1 -wt 2 -o out.%J -eo err -cwd /tmp -env all,~A,B=c -L /bin/sh",
    "-gpu num=2:mode=shared:gmem=1G -R rusage[mem=1G] -nnodes 2 -w done(1) -ti -g /a/b -u a@b -N -B -E true",
)
_COMMANDS = (
    *(f"bsub {options} true" for options in _OPTIONS),
    "bjobs -a -u all -o jobid:5,stat -json", "bjobs -l 2[1-3] 1", "bjobs -p -w -J a* -q normal", "bjobs -A -sum",
    "bkill -s 15 -J a* 0", "bstop 2[3]", "bresume 2", "brequeue -a 3", "btop 2[2] 1", "bswitch normal 1",
    "bmod -W 10 -n 2 -J %2 -wn 2", "bwait -w ended(1) -t 1", "bpeek -f 3", "bhist -l -a -C 2027/1/1,2027/12/31/10:30 3",
    "bacct -l -S .-2, -u all", "bhosts -l h1", "bqueues -l", "lsload -l", "lshosts -w",
    "bhosts -R 'select[mem>1 && status==ok] order[-slots]' -o all:5:G", "lsload -n 1 -R r1m/0 -json -o all",
    "blimits", "badmin hclose h1", "busers all", "bparams -a", "lsinfo",
)  # fmt: skip
SWEEP = {"words": ["dHJ1ZQ=="], "directory": "Lw==", "environment": "", "pieces": [[5, None, 1, 1, 0]], "retries": 1}
_CALLER = {"key": "a", "scripts": ["true"], "variables": [{"A": "b"}], "environment": {}, "cwd": "/", "umask": 18}
_REQUESTS = {
    "act": {"command": "bkill", "words": ["1"]},
    "census": {},
    "events": {"after": "0", "seconds": 0.1, "user": "ann"},
    "export": {"seconds": 60.0},
    "hosts": {"offset": 0, "limit": 5},
    "job": {"job": "2[3]"},
    "jobs": {
        "search": {"states": ["PEND", "EXIT"], "id": 2, "text": "a", "user": "u", "host": "h"},
        "before": [9, 9],
        "limit": 5,
    },
    "levels": {"seconds": 3600.0},
    "owner": {"say": "busy", "hosts": ["h1"], "seconds": 5.0},
    "program": {"name": "p", "hosts": ["h1"], "offer": {"words": ["eA=="], "needs": "mem>1"}},
    "submit": {"jobs": [[["-n", "2"], ["true"], 0, 0]], **_CALLER},
    "submit_jobs": {"jobs": [[[], ["true"], 0, 0, {"tasks": 2, "run_limit": 9, "array": "1-2", "gpus": 1}]], **_CALLER},
    "modify": {"keywords": {"name": "a", "mem_limit": "1G"}, "words": ["-W", "5", "1"]},
    "sweep_follow": {"job": 4, "cursor": 0, "wait": 0.1},
    "sweep_submit": {"sweep": SWEEP},
    "usage": {"search": {"queue": "q", "project": "p"}, "since": 0.0, "until": 1900000000.0, "by": "user", "top": 3},
    "sweep_rerun": {"job": 4, "key": "k"},
    "wait": {"jobs": ["1", "2[1]"], "seconds": 0.1},
}


def _files(*patterns):
    return [path.read_bytes() for pattern in patterns for path in sorted(_ROOT.glob(pattern))]


def samples(target):
    documented = re.findall(r"```toml\n(.*?)```", (_ROOT / "docs/reference/configuration.md").read_text(), re.DOTALL)
    found = {
        "requirement": [
            *REQUIREMENTS,
            *COMPOUNDS,
            "select[defined(big) && (rack=='r1' || -ut*2<=1e3)] order[r1m:-mem]",
        ],
        "directive": [f"#!/bin/sh\n#BSUB {each} # why\ncat <<'E'\n#BSUB -H\nE\n" for each in _OPTIONS],
        "dependency": _DEPENDENCIES,
        "configuration": [*documented, *_files("tests/fast/sim/scenarios/*.toml", "examples/simulator/*.toml")],
        "log": _files("tests/fast/sim/logs/*"),
        "socket": [
            *(f"${line}" for line in _COMMANDS),
            *(json.dumps({"name": name, "arguments": given}) for name, given in _REQUESTS.items()),
            *("+J1 0 1", "+T1 0 key h1", "+Kticket", b"R\0\0\0\2{}"),
        ],
    }[target]
    return [each if isinstance(each, bytes) else each.encode() for each in found]


def words(target):
    """What a mutation may put in."""
    awkward = ["nan", "inf", "1e999", "1e308", "-1", "0", "9" * 19, "9" * 400, "٣", "²", "\\ud800", "null", "[]"]
    keys = re.findall(r"`([a-z_]+)`", (_ROOT / "docs/reference/configuration.md").read_text())
    options = [f" {name} " for name in JOB_OPTIONS]
    return awkward + {"directive": options, "socket": options, "configuration": [f"\n{key} = " for key in keys]}.get(
        target, []
    )
