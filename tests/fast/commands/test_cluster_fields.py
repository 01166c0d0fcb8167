"""-o and -R of the commands that list hosts and queues."""

import json
import re
from pathlib import Path

import pytest

from xce.commands.lsf.output.cluster_fields import HOSTS, LOADS, MACHINES, QUEUES

DOCS = (Path(__file__).parents[3] / "docs/reference/listings.md").read_text()
LISTINGS = pytest.mark.parametrize("listing", [HOSTS, QUEUES, MACHINES, LOADS], ids=lambda listing: listing.command)
HOST_COMMANDS = ("bhosts", "lshosts", "lsload")


def hosts(sh, line):
    return sh(f"{line} -noheader -o hname").out.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("bhosts -o 'hname stat max njobs run'", "HOST_NAME STATUS MAX NJOBS RUN\nh1 closed_Full 4 4 4\nh2 ok 4 1 1\n"),
        ("bhosts h2 -noheader -o 'ngpus ngpus_alloc ngpus_excl_avail jl_u'", "2 1 1 -\n"),
        ("bhosts h2 -noheader -o 'available_mem reserved_mem total_mem::G'", "57344M 8192M 64G\n"),
        ("bqueues -o \"qname:7 prio:-4 pend delimiter='|'\"", "QUEUE_N|PRIO|PEND\nshort  |  50|3\nnormal |  30|0\n"),
        ("lshosts h1 -o 'HOST_NAME NCPUS maxmem res'", "HOST_NAME ncpus maxmem RESOURCES\nh1 4 16384M (cs)\n"),
        ("lshosts h1 -noheader -o 'maxmem:4:S maxmem::kb'", "16G  16777216K\n"),
        ("lsload h2 -o 'host_name status ut mem'", "HOST_NAME status ut mem\nh2 ok 0% 57344M\n"),
        ("bjobs -noheader -o 'memlimit memlimit::M gpu_num' 2", "8 G 8192 M 1\n"),
    ],
)
def test_chosen_fields(sh, line, expected):
    sh.start("-m h1 -n 4 work", "-M 8G -R rusage[mem=8G] -gpu num=1 work", "-H -n 3 -q short work")
    assert sh(line) == (expected, "", 0)


def test_megabytes_are_whole(sh):
    sh.configure('[hosts.h3]\nmem = "1.3G"\n')
    assert sh("lshosts h3 -noheader -o 'maxmem maxmem::G'").out == "1331M 1.3G\n"


def test_a_queues_limits(sh):
    sh.configure('[queues.big]\nmax_run_limit = "2h"\nmax_mem_limit = "4G"\nmax_tasks = 3\nhosts = "h2"\n')
    (record,) = json.loads(sh("bqueues -json -o 'runlimit memlimit tasklimit cpulimit hosts' big").out)["RECORDS"]
    assert list(record.values()) == ["120.0 min", "4 G", "3", "", "h2"]
    assert "MAXIMUM LIMITS:\n RUNLIMIT\n 120.0 min\n MEMLIMIT\n 4 G\n TASKLIMIT\n 3\n" in sh("bqueues -l big").out


@LISTINGS
def test_json_has_every_field(sh, listing):
    document = json.loads(sh(f"{listing.command} -json -o all").out)
    assert (document["COMMAND"], document[listing.counted], len(document["RECORDS"])) == (listing.command, 2, 2)
    assert [key.lower() for key in document["RECORDS"][0]] == [field.name.lower() for field in listing.fields]


@LISTINGS
def test_a_variable_gives_the_format_unless_an_option_names_another(sh, listing):
    name, command = listing.fields[0].name, listing.command
    environment = {listing.variable: name}
    assert sh(command, environment=environment).rows[0] == [name.upper()]
    assert sh(f"{command} -json", environment=environment) == sh(f"{command} -json -o {name}")
    assert sh(f"{command} -l", environment=environment) == sh(f"{command} -l")


@LISTINGS
@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("-o nonsense", "not a valid field name"),
        ("-o all:3:X", "UNIT is K, M, G, T or S"),
        ("-o ''", "needs 1 to 256 fields"),
        ("-json", "-json needs -o"),
        ("-l -o all", "-o does not go with -l"),
    ],
)
def test_refusals(sh, listing, words, complaint):
    reply = sh(f"{listing.command} {words}")
    assert (reply.out, reply.code, complaint in reply.err) == ("", 255, True)


@LISTINGS
def test_the_manual_lists_each_field(listing):
    (row,) = re.findall(rf"(?m)^\| {listing.command} \|(.*)", DOCS)
    assert set(re.findall(r"`(\w+)`", row.lower())) == {*listing.by_name, listing.variable.lower()}


@pytest.mark.parametrize("command", HOST_COMMANDS)
@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("-R cs", "h1"),
        ("-R 'select[!cs && ngpus>0] rusage[mem=1T] span[hosts=1]'", "h2"),
        ("-R 'type==any'", "h1 h2"),
        ("-R 'mem>10G'", "h1"),
        ("-R 'order[maxmem]'", "h2 h1"),
        ("-R 'order[mem]'", "h1 h2"),
        ("-R 'lic>0' h2", "h2"),
    ],
)
def test_a_requirement_chooses_and_orders_hosts(sh, command, choice, expected):
    sh.start("-R rusage[mem=60G] work")
    assert hosts(sh, f"{command} {choice}") == expected.split()
    assert [row[0] for row in sh(f"{command} -noheader {choice}").rows] == expected.split()


@pytest.mark.parametrize("command", HOST_COMMANDS)
def test_a_requirement_that_chooses_nothing(sh, command):
    assert sh(f"{command} -R 'ncpus>99'") == ("", "Not enough host(s) currently eligible\n", 255)
    assert json.loads(sh(f"{command} -R 'ncpus>99' -json -o hname").out)["RECORDS"] == []
    assert 'Unknown resource "ncpu"' in sh(f"{command} -R 'ncpu>1'").err
    assert "compound" in sh(f"{command} -R '1*{{cs}} + 1*{{!cs}}'").err


def test_lsload_puts_the_least_loaded_first(sh):
    sh.cluster.controller.report_load("h1", {"r15s": 3.0})
    assert hosts(sh, "lsload") == ["h2", "h1"]
    assert hosts(sh, "lsload -n 1 -R order[-maxmem]") == ["h1"]


def test_a_silent_host_has_no_load(sh):
    sh.cluster.controller.set_unavailable("h1", "It does not answer")
    assert sh("lsload").rows[2] == ["h1", "unavail", *"-" * 10]
    assert hosts(sh, "lsload -R status==ok") == hosts(sh, "bhosts -R 'r1m<9'") == ["h2"]
    assert hosts(sh, "lsload -R status!=ok") == hosts(sh, "lshosts -R cs") == ["h1"]


def test_lsload_shows_the_sites_own_resources(sh):
    sh.configure(
        '[resources.scratch]\ntype = "number"\n[resources.os]\ntype = "string"\n'
        '[hosts.h3]\nresources = { scratch = 50, os = "el9" }\n'
    )
    sh.start("-R rusage[scratch=20] work")
    assert sh("lsload -noheader -o 'scratch os' h1 h3").rows == [["-", "-"], ["30", "el9"]]


def test_ncpus_is_what_select_compares(sh):
    sh.configure("[hosts.h3]\nsockets = 2\ncores = 3\nthreads = 2\n")
    assert sh("lshosts -R ncpus==6 -noheader -o 'hname ncpus nprocs ncores nthreads'").out == "h3 6 2 3 2\n"
    assert sh("lshosts h3").rows[1][4] == "6"
