"""An ordinary user follows docs/user/allocations.md on a real Slurm."""

import json
import re
from pathlib import Path

import tomli_w

from tests.slow.cluster import slurm
from tests.slow.cluster.harness import QUICK
from tests.waiting import until

MANUAL = (Path(__file__).parents[3] / "docs/user/allocations.md").read_text()


def test_jobs_run_in_slurm_allocations_and_outlive_one_that_is_cancelled():
    config, steps = (re.search(rf"```{kind}\n(.*?)```", MANUAL, re.DOTALL)[1] for kind in ("toml", "sh"))
    config = config.replace('type = "slurm"', 'interval = "1s"\ntype = "slurm"')
    timing = tomli_w.dumps({"timing": QUICK | {"heartbeat": 1, "leader_lease": 6}})
    with slurm.login() as login:
        run, home = login.run, login.home

        def allocations():
            """The Slurm job, CPUs, memory, time limit and partition of each host."""
            rows = map(str.split, run("squeue", "-h", "-o", "%j %i %C %m %l %P").splitlines())
            return {name.split("-", 2)[2]: rest for name, *rest in rows}

        def host_of_run(job, number):
            path = home / f"{job}.hosts"
            return until(lambda: path.exists() and path.read_text().split()[number - 1 :], 120)[0]

        def submit(name, rerun):
            script = f"echo $$ >{name}.pid; env >{name}.env; echo $LSB_HOSTS | cut -d' ' -f1 >>{name}.hosts; "
            script += "until [ -e go ]; do sleep 0.2; done"
            return re.search(r"\d+", run("bsub", rerun, "-n", "2", "-W", "10", "-o", "/dev/null", script))[0]

        run("tee", "xce.toml", input=config)
        quick = f"--dir ~/lab --no-start && echo '{timing}' >>lab/node.toml && xce cluster start --dir ~/lab"
        run("bash", "-ec", steps.replace("--dir ~/lab", quick))
        assert "hello\n" in (home / "hello.out").read_text()
        login.variables["XCE_SERVER"] = str(home / "lab/daemon.sock")

        too_long = re.search(r"\d+", run("bsub", "-W", "241", "touch too-long"))[0]
        jobs = {"a": submit("a", "-r"), "b": submit("b", "-rn")}
        hosts = {name: host_of_run(name, 1) for name in jobs}
        held = allocations()
        assert sorted(held) == sorted(hosts.values())
        assert [rest for _, *rest in held.values()] == [["2", "1G", "4:00:00", "batch"]] * 2
        assert run("bhosts", "-noheader", "-o", "max", *held).split() == ["2", "2"]
        assert re.findall(r"(?m)^SLURM\w+", (home / "a.env").read_text()) == ["SLURM_CONF"]  # the submitter's
        assert "xce1." not in run("scontrol", "write", "batch_script", held[hosts["a"]][0], "-") + run("ps", "axww")

        # Slurm may signal the job before the node.
        run("sh", "-c", f"kill $(cat a.pid) && sleep 0.5 && scancel {held[hosts['a']][0]}")
        assert host_of_run("a", 2) not in held
        assert f"Slurm job {held[hosts['a']][0]} is C" in run("bhist", "-l", jobs["a"]).replace("\n" + " " * 21, "")

        run("sed", "-i", 's/idle_time = "5m"/idle_time = "1s"/', "lab/xce.toml")
        run("badmin", "reconfig")
        run("touch", "go")
        run("bwait", "-w", " && ".join(f"done({job})" for job in jobs.values()))
        until(lambda: not allocations())
        assert (home / "b.hosts").read_text().split() == [hosts["b"]]
        assert json.loads(run("bjobs", "-json", "-o", "stat", too_long))["RECORDS"] == [{"STAT": "PEND"}]
        assert not [*home.glob("lab/providers/centre/*.json"), *home.glob("xce-*")]
