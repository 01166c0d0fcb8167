"""The supervision of real elims."""

import asyncio
import random

import pytest

from xce.protocol.elims import ElimSettings
from xce.worker.probes import elims
from xce.worker.probes.elim_process import ReportParser


def supervise(folder, scripts, is_done, **settings):
    """Run these elims until `is_done(report)`, and return that report."""
    for name, text in scripts.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o644 if name == "elim.mode" else 0o755)

    async def run():
        changed = asyncio.Event()
        supervisor = elims.Elims(changed.set)
        supervisor.configure(ElimSettings(str(folder), ("a", "b", "c"), **{"block_time": 30, **settings}))
        task = asyncio.create_task(supervisor.run())
        try:
            async with asyncio.timeout(60):
                while not is_done(report := supervisor.report()):
                    await changed.wait()
                    changed.clear()
            return report
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    return asyncio.run(run())


def test_reports_are_the_same_however_the_output_is_cut():
    output, rng = b"2 a 1.5 b two\r\n\n0\n1 a\n3\n", random.Random(1)
    for _ in range(50):
        cuts, parser = sorted(rng.sample(range(len(output)), 5)), ReportParser()
        pieces = [output[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert [each for piece in pieces for each in parser.feed(piece)] == [{"a": "1.5", "b": "two"}, {}, {"a": "3"}]


def test_each_fault_names_its_file_and_spares_the_other_elims(tmp_path):
    faults = {
        "elim.crash": ("echo 1 b 1; echo no server >&2; exit 3", "exited with code 3 after printing 'no server'"),
        "elim.crlf": ("#!/bin/sh\r\necho 1 b 1\r\n", "Windows line ends"),
        "elim.flood": ("exec yes 1 b 1", "printed more than 64 KiB in a second"),
        "elim.half": ("printf '2 b 1 c'; sleep 300", "did not finish the report '2 b 1 c' within 0.2 s"),
        "elim.mode": ("echo 1 b 1", "cannot be run: Permission denied"),
        "elim.mute": ("true", "exited without a report"),
        "elim.words": ("echo Usage: df; sleep 300", "printed 'Usage: df' instead of a count"),
    }
    scripts = {name: text for name, (text, _) in faults.items()} | {
        "elim": 'echo 2 a "$LSF_MASTER,$(echo $LSF_RESOURCES | tr " " +)" other 1; yes >&2',
        "elim.abort": "exit $ELIM_ABORT_VALUE",
        "elim.backup~": "false",
    }

    def is_done(report):
        return "a" in report.values and sum("used up" in problem for problem in report.problems) == len(faults)

    report = supervise(tmp_path, scripts, is_done, block_time=0.2, max_restarts=0)
    assert report.values == {"a": "N,a+b+c"}
    for problem, (name, (_, message)) in zip(report.problems, faults.items(), strict=True):
        assert problem.startswith(f"{tmp_path / name} ")
        assert message in problem
    assert "elim.crash" in report.missing["b"]


@pytest.mark.parametrize(("ending", "runs"), [("exit 1", 3), ("exit 0", 3), ("exit $ELIM_ABORT_VALUE", 1)])
def test_an_elim_is_restarted_up_to_the_limit_unless_it_aborts(tmp_path, monkeypatch, ending, runs):
    monkeypatch.setattr(elims, "FIRST_DELAY", 0.01)
    script = 'echo >> "$LSF_SERVERDIR/{0}"; echo 1 {0} 1; {1}'
    scripts = {"elim.a": script.format("a", ending), "elim.b": script.format("b", "sleep 0.2; false")}
    report = supervise(
        tmp_path, scripts, lambda report: str(report.problems).count("used up") > (runs > 1), max_restarts=2
    )
    assert (len((tmp_path / "a").read_text()), report.values) == (runs, {})
