import re
from pathlib import Path

import pytest

from xce.config import parse_duration, read_config
from xce.config.hosts import expand_names
from xce.config.schema import Config, Cpu, Gpu, Host, Limit, Queue, Weights
from xce.config.times import DAY, HOUR, WEEK, parse_windows
from xce.model.errors import ConfigError

GB = 2**30
MACHINE = Host("here", 4, 8 * GB, gpus=(Gpu("GPU-a", "T4", 16 * GB),), measured=frozenset({"mem", "tmp"}))

SITE = """\
# Café cluster
[cluster]
name = "site"
half_life = "2d"

[resources]
rack = { type = "string" }
lic = { shared = 4, per = "task" }
mem = { per = "task" }

[hosts."n[08-10]"]
slots = 4
mem = "16G"
sockets = 2
gpus = 2
gpu_mem = "8G"
resources = { rack = "r1" }

[host_groups]
pair = ["n[08-09]"]
every = [
    "pair",
    "n10",
]

[groups.eng]
members = ["u1", "u2"]

[queues.low]
default = true

[queues.high]
priority = 50
hosts = "pair"
preempts = ["low"]
max_run_limit = "1h30m"
requirement = "rusage[lic=1]"

[limits.each]
per = "user"
groups = ["eng"]
mem = 1024
lic = 1.5
gpus = 1

[score]
spread = 1
"""

# The line at fault ends in #!.
FAULTS = [
    ("[queus.a] #!", 'queus: unknown key "queus". Did you mean "queues"?'),
    ("[queues.a]\n\nprority = 1 #!\nopen = true", 'queues.a.prority: unknown key "prority". Did you mean "priority"?'),
    ('[queues.a]\npriority = "high" #!', 'expected a whole number from -1,000,000,000 to 1,000,000,000, not "high"'),
    ('[queues.a]\ndescription = """\nopen = 1\n"""\nopen = 1 #!', "queues.a.open: expected true or false"),
    ('[queues.a]\nrequirement = "rusage[men=1]" #!', 'Did you mean "mem"?\n  rusage[men=1]\n         ^'),
    ('[queues.a]\nhosts = [ #!\n"here",\n"hear",\n]', 'Did you mean "here"?'),
    ("[hosts.n[1-3]] #!", "a name with a range goes in quotes"),
    ("[hosts.n1.example.org] #!\nslots = 1", "a host name with dots goes in quotes"),
    ('[resources]\nbigmem.type = "boolean"\n[hosts.a]\nbigmem = true #!', "resources = { bigmem = ... }"),
    ("[queues.a]\nhosts = [] #!", "the list is empty"),
    ("[queues.a]\ndefault = true\n[queues.b]\ndefault = true #!", "a is the default queue already"),
    ('[queues.a]\n[queues.b]\npreempts = "a" #!', "only a queue below 30"),
    ('[queues.a]\nmax_run_limit = "1h"\ndefault_run_limit = "2h" #!', "more than max_run_limit"),
    ('[queues.a]\nmax_run_limit = "1:30" #!', "not a duration"),
    ('[queues.a]\nrun_windows = "mnday 1-2" #!', 'Did you mean "monday"?'),
    ('[queues."a b"] #!', "expected a name"),
    ('[cluster]\nbackfill = "esy" #!', 'Did you mean "easy"?'),
    ("[cluster]\nallocators = [] #!", "no job could start"),
    ("[cluster]\nname = site #!", "straight quotes"),
    ("[cluster]\nname = “site” #!", "straight quotes"),
    ("[hosts.a]\nmem = 16G #!", "straight quotes"),
    ("[cluster]\n[cluster] #!", "twice"),
    ('[hosts.a]\nmem = "lots" #!', "not a size"),
    ("[hosts.a]\nmem = -1 #!", "not a size"),
    ('[hosts.a]\nslots = "8" #!', "a number without quotes"),
    ("[hosts.a]\nslots\xa0= 8 #!", "U+00A0"),
    ("[host_groups]\ng = [\n" + '"h[1]",\n' * 50 + "]\n[queus] #!", "unknown key"),
    ("[hosts.a]\nslots = true #!", "not true"),
    ("[hosts.a]\ncpuf = nan #!", "expected a number"),
    ('[hosts.a]\ngpu_mem = "8G" #!', "no GPUs"),
    ("[hosts.a]\nsockets = 2\ncores = 4\nnuma = 3 #!", "evenly"),
    ('[hosts."n[1-3]"]\n[hosts.n2] #!', "declared twice"),
    ('[hosts."n[3-1]"] #!', "rises"),
    ('[hosts."n[1-999][1-999]"] #!', "100,000 hosts"),
    ('[resources]\nssd = {type = "boolean"}\n[hosts.a]\nresources = {sdd = true} #!', 'Did you mean "ssd"?'),
    ("[resources]\nlic = {shared = 1}\n[hosts.a.resources]\nlic = 1 #!", "shared by the cluster"),
    ("[resources]\nlic = {} #!", "type is missing"),
    ('[resources]\nmem = {type = "number"} #!', "built in"),
    ('[resources.a]\ntype = "string"\nshared = 1 #!', "only for a resource whose type is number"),
    ('[limits.a] #!\nper = "user"', "nothing is limited"),
    ('[limits.a]\nslots = 1\nqueues = "norml" #!', 'Did you mean "normal"?'),
    ('[limits.a]\nslots = 1\nper = "users" #!', 'Did you mean "user"?'),
    ("[[queues]] #!", "expected a table"),
]


def read(text, machine=MACHINE, slots=None):
    return read_config(text.encode(), "xce.toml", machine, slots)


def test_a_site_is_read():
    config = read(SITE)
    assert (config.name, config.half_life, config.weights) == ("site", 2 * DAY, Weights(spread=1))
    assert list(config.hosts) == ["n08", "n09", "n10"]
    assert config.hosts["n10"] == Host(
        "n10",
        4,
        16 * GB,
        gpus=(Gpu("0", "", 8 * GB), Gpu("1", "", 8 * GB)),
        cpus=(Cpu(0, 0, 0, 0), Cpu(1, 1, 0, 0), Cpu(2, 2, 1, 1), Cpu(3, 3, 1, 1)),
        resources={"rack": "r1"},
    )
    assert config.host_groups == {"pair": ("n08", "n09"), "every": ("n08", "n09", "n10")}
    assert config.default_queue == "low"
    assert config.queues["high"] == Queue(
        "high", 50, requirement="rusage[lic=1]", hosts=("pair",), preempts=("low",), max_run_limit=5400
    )
    assert config.limits == (
        Limit("each", {"mem": GB, "lic": 1500, "ngpus_physical": 1}, groups=("eng",), per=("user",)),
    )
    assert [config.default_scope(name) for name in ("mem", "tmp", "lic")] == ["task", "host", "task"]


def test_no_file_means_this_machine_and_one_queue():
    assert read("") == Config({"here": MACHINE}, {"normal": Queue("normal")}, "normal")
    assert read("", slots=9).hosts["here"].slots == 9


def test_localhost_amends_what_was_probed():
    config = read('[hosts.localhost]\nmem = "2G"\ngpu_mem = "4G"\n[queues.a]\nhosts = "localhost"')
    host = config.hosts["here"]
    assert (host.slots, host.mem, host.measured, host.gpus) == (4, 2 * GB, {"tmp"}, (Gpu("GPU-a", "T4", 4 * GB),))
    assert config.queues["a"].hosts == ("here",)


def test_a_simulated_host_has_a_default_size():
    assert read("[hosts.a]\nslots = 2", None).hosts["a"].mem == 8 * GB
    assert read("[hosts.a]", None).hosts["a"].slots == 8


@pytest.mark.parametrize(("text", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_refused_with_its_place(text, message):
    with pytest.raises(ConfigError) as caught:
        read(text + "\n")
    line = text[: text.index("#!")].count("\n") + 1
    assert str(caught.value).startswith(f"xce.toml:{line}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, line_end):
    assert read_config(SITE.replace("\n", line_end).encode(encoding), "xce.toml", MACHINE) == read(SITE)


@pytest.mark.parametrize(
    ("data", "limit"), [(b"#" * (2**24 + 1), "16 MB"), (b"a=" + b"[" * 5000, "too deeply")], ids=len
)
def test_a_limit_is_stated(data, limit):
    with pytest.raises(ConfigError, match=limit):
        read_config(data, "xce.toml")


def test_host_ranges_keep_their_zeros():
    assert expand_names("r[1-2]n[09-10,7]") == ["r1n09", "r1n10", "r1n7", "r2n09", "r2n10", "r2n7"]


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1h30m", 5400), ("1.5 days", 1.5 * DAY), ("250ms", 0.25)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("texts", "spans"),
    [
        (["Mon 8-9:30, tue"], [(8 * HOUR, 9.5 * HOUR), (DAY, 2 * DAY)]),
        (["sat-sun", "fri 20:00-06:00"], [(4 * DAY + 20 * HOUR, WEEK)]),
        (["5:19:00-1:8:30"], [(0, 8.5 * HOUR), (4 * DAY + 19 * HOUR, WEEK)]),
        (["0:00-24:00"], [(0, WEEK)]),
    ],
)
def test_windows(texts, spans):
    assert list(parse_windows(texts)) == spans


MANUAL = Path(__file__).parents[3] / "docs/reference/configuration.md"


@pytest.mark.parametrize(
    "table",
    [
        "cluster",
        "resources.a",
        "hosts.a",
        "hosts.a.owner",
        "queues.a",
        "limits.a",
        "groups.a",
        "projects.a",
        "users.a",
        "score",
    ],
)
def test_the_manual_lists_every_key(table, monkeypatch):
    keys = []
    monkeypatch.setattr("xce.config.values.did_you_mean", lambda _, valid: keys.extend(valid) or "")
    with pytest.raises(ConfigError):
        read(f"[{table}]\nunheard_of = 1")
    assert keys
    assert [key for key in keys if f"`{key}`" not in MANUAL.read_text()] == []


def test_the_examples_in_the_manual_are_accepted():
    examples = re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        assert read(example).queues
