"""dvsim never calls bjobs. It takes a job's non-empty -o file to mean that the job has ended, and reads the report."""

import json
from pathlib import Path

import pytest

LICENCES = """
[resources]
vcssim = { type = "number", shared = 2 }
vcssim_dynamic = { type = "number", shared = 2 }
"""
# dvsim gives up on a report after ten polls, a second apart, so the job must take longer than that.
MAKEFILE = """
build:
\t@$(if $(findstring broken,$(build_dir)),echo 'Error: no such module'; exit 1,sleep 30; echo compiled)
"""


def flow(root):
    builds = ("slow", "broken")
    return {
        "name": "uart",
        "project": "chip",
        "flow": "sim",
        "tool": "vcs",
        "flow_makefile": str(root / "flow.mk"),
        "book": "example.org",  # only for a link in the results
        "results_html_name": "report.html",
        "rel_path": "uart",
        "scratch_base_path": "{scratch_root}",
        "scratch_path": "{scratch_root}/uart",
        "build_dir": "{scratch_path}/{build_mode}",
        "run_dir": "{scratch_path}/{run_dir_name}",
        "run_dir_name": "{test}",
        "cov_db_dir": "{scratch_path}/coverage/{build_mode}",
        "build_pass_patterns": ["^compiled$"],
        "build_fail_patterns": ["^Error:.*$"],
        "build_modes": [
            {"name": name, "build_opts": [f"+define+{name.upper()}"]} for name in (*builds, "waves_off", "xprop")
        ],
        "tests": [{"name": f"{name}_test", "build_mode": name} for name in builds],
        "primary_build_mode": "slow",
        "reseed": 1,
        "exports": [],
        "run_timeout_mins": 0,
        **dict.fromkeys(("sv_flist_gen_cmd", "sv_flist_gen_dir", "build_cmd", "run_cmd", "cov_db_test_dir"), ""),
        **dict.fromkeys(("uvm_test", "uvm_test_seq", "sw_build_cmd", "sw_build_device"), ""),
        **{key: [] for key in ("sv_flist_gen_opts", "run_pass_patterns", "run_fail_patterns")},
    }


@pytest.mark.xce_cluster(slots=2, config=LICENCES)
def test_a_slow_build_passes_and_a_broken_one_fails(xce_cluster, jobs, tmp_path, monkeypatch):
    Path("flow.mk").write_text(MAKEFILE)
    Path("uart.hjson").write_text(json.dumps(flow(tmp_path)))
    monkeypatch.setenv("DVSIM_LAUNCHER", "lsf")
    options = ("--proj-root", tmp_path, "--scratch-root", tmp_path / "scratch", "--branch", "main")
    options += ("--build-timeout-mins", "0")  # dvsim passes any other value to subprocess as a number, and fails
    result = xce_cluster.run("dvsim", "uart.hjson", *options, "--items", "*_test", "--build-only", check=False)

    said = result.stdout + result.stderr
    assert [path.name for path in Path("scratch/uart/passed").glob("*")] == ["slow"], said
    assert [path.name for path in Path("scratch/uart/failed").glob("*")] == ["broken"], said
    assert "Error: no such module" in said
    assert "Traceback" not in said, said
    ended = {name: rest for name, *rest in jobs("job_name stat proj_name run_time combined_resreq")}
    state, project, run_time, requirement = ended["uart_build_slow[1]"]
    assert (state, project) == ("DONE", "chip")
    assert int(run_time.split()[0]) >= 30
    assert "vcssim=1" in requirement
    assert ended["uart_build_broken[1]"][0] == "EXIT"
