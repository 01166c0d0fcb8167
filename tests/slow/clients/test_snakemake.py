import re
from pathlib import Path

import pytest

SNAKEFILE = """
rule all:
    input: "total.txt", "never.txt"

rule square:
    output: "square.{n}.txt"
    threads: 2
    resources: mem_mb=1000, runtime=10
    shell: "echo $(( {wildcards.n} ** 2 )) > {output}"

rule total:
    input: expand("square.{n}.txt", n=[3, 4])
    output: "total.txt"
    shell: "echo $(( $(cat {input} | paste -sd+) )) job $LSB_JOBID > {output}"

rule broken:
    output: "never.txt"
    shell: "echo 'the sample is missing' >&2; exit 3"
"""


@pytest.mark.xce_cluster(hosts=2, slots=4, config='[cluster]\nunit_for_limits = "GB"')
def test_a_workflow_with_a_failing_rule(xce_cluster, jobs, monkeypatch):
    monkeypatch.setenv("SNAKEMAKE_LSF_MEMFMT", "perjob")
    Path("Snakefile").write_text(SNAKEFILE)
    options = ("--executor", "lsf", "--jobs", "4", "--keep-going", "--seconds-between-status-checks", "1")
    options += ("--default-resources", "mem_mb=100")  # with perjob, the plugin fails on a rule without memory
    result = xce_cluster.run("snakemake", *options, check=False)

    assert result.returncode == 1, result.stderr
    assert "Error in rule broken" in result.stderr
    assert Path("total.txt").read_text() == "25 job 4\n"
    assert not Path("never.txt").exists()
    ended = sorted((name.split(":")[0].split("___")[0], *rest) for name, *rest in jobs("job_name stat slots"))
    assert ended == [
        ("Snakemake_rule_broken", "EXIT", "1"),
        ("Snakemake_rule_square", "DONE", "2"),
        ("Snakemake_rule_square", "DONE", "2"),
        ("Snakemake_rule_total", "DONE", "1"),
    ]
    squares = [wanted for name, wanted in jobs("job_name combined_resreq") if "square" in name]
    assert [float(re.search(r"mem=([\d.]+)", wanted)[1]) for wanted in squares] == [1000, 1000]
    (log,) = Path(".snakemake/lsf_logs/rule_broken").rglob("*.log")
    assert "the sample is missing" in log.read_text()
    assert "Exited with exit code 1." in log.read_text()
