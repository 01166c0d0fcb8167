"""A job never starts on a host of the previous release that would ignore something that the job needs."""

import pytest
from msgspec.structs import replace

from tests.fast.core.scheduler.site import Site, hosts
from tests.fast.core.sweeps.world import World
from xce.config.old_hosts import NEW_OPTIONS
from xce.model.spec import Program


def outdate(controller, *names):
    config = controller.config
    changed = {name: replace(host, is_outdated=name in names) for name, host in config.hosts.items()}
    controller.reconfigure(replace(config, hosts=changed))


def site_with(toml=""):
    site = Site(hosts(4, 4) + toml)
    outdate(site.controller, "h1")
    return site


@pytest.mark.parametrize(
    ("toml", "options", "needed"),
    [
        ("", "-p 5", "-p"),
        ("", "-C 0", "-C"),
        ("", "-cwd /work/%U", "%U in a directory's name"),
        ("", "-cwd /work -outdir out", "a relative -outdir with -cwd"),
        ("[queues.normal]\npre_exec = 'mount'", "", "the pre_exec of queue normal"),
        ("[queues.normal]\nmax_stack_limit = '8M'", "", "the stack limit of queue normal"),
        ("[applications.sim]\njob_starter = 'wrap'", "-app sim", "the job_starter of application profile sim"),
        ("[cluster]\nconfine_jobs = true", "", "the cluster's confine_jobs"),
    ],
)
def test_a_job_that_needs_more_goes_to_an_upgraded_host_or_waits_for_one(toml, options, needed):
    site = site_with(toml)
    assert site.buckets(site.start(options))[0].host == "h2"
    job = site.start(f"-m h1 {options}")
    assert f"XCE 0.1.0 does not support {needed}" in site.why(job)
    assert "Host h1 is waiting for an upgrade" in site.refusal(f"brun -m h1 {job}")
    outdate(site.controller)
    site.do("session")
    assert site.state(job) == "RUN"


def test_other_jobs_use_the_old_host_and_bmod_changes_which_do():
    site = site_with("[applications.sim]\npre_exec = 'mount'")
    assert site.state(site.start("-m h1 -c 5 -cwd /work/%J -E check")) == "RUN"
    gains, loses = site.submit("-m h1"), site.submit("-m h1 -T 9")
    site.do(f"bmod -T 9 {gains}", f"bmod -Tn {loses}", "session")
    assert site.states(gains, loses) == "PEND RUN"


def test_a_sweep_that_needs_more_leaves_the_old_hosts_out():
    world = World('[hosts."h[1-3]"]\nslots = 2\nmem = "8G"\n[queues.normal]\njob_starter = "wrap"')
    outdate(world.controller, "h1", "h3")
    world.sweep(50)
    world.cluster.session()
    assert {host for _, host, _ in world.granted} == {"h2"}


def test_each_field_of_a_program_is_known_to_old_hosts_or_keeps_a_job_off_them():
    fields = Program.__struct_fields__
    harmless = {"script_path", "chosen_image"}  # the copy of a script runs; the image matters only with a container
    assert set(fields[fields.index("warning") + 1 :]) == NEW_OPTIONS.keys() | harmless
