"""bsub -json and -yaml, and what -is, -f, -ptl and -eptl store."""

import json

import pytest

from xce.commands.submit.options import JOB_OPTIONS

DOCUMENT = {
    "io": {"inputFile": "/tmp/in", "oo": "out.%J"},
    "limit": {"coreLimit": 5, "W": "1:30"},
    "resource": {"R": ["cs", "rusage[mem=1]"], "n": 2, "x": False},
    "properties": {"queueName": "short", "rerun": None, "J": "no"},
    "schedule": {"hold": ""},
    "command": "echo café | wc",
}
YAML = """\
# a comment
io: {inputFile: /tmp/in, oo: out.%J}
limit:
  coreLimit: 5
  W: 1:30
resource:
  R: [cs, "rusage[mem=1]"]
  n: 2
  x: false
properties:
  queueName: short
  rerun: null
  J: no
schedule:
  hold:
notify:
command: echo café | wc
"""
TYPED = "-i /tmp/in -oo out.%J -C 5 -W 1:30 -R cs -R rusage[mem=1] -n 2 -q short -r -J no -H 'echo café | wc'"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("option", "text"), [("-json", json.dumps(DOCUMENT, indent=1)), ("-yaml", YAML)])
def test_a_file_gives_the_same_job_as_its_options_typed(sh, option, text, encoding):
    sh.files["job"] = text.replace("\n", "\r\n").encode(encoding)
    sh.submit(f"{option} job", TYPED)
    assert sh.spec(1) == sh.spec(2)


def test_the_command_line_beats_the_file_and_the_file_beats_the_script(sh):
    sh.save("job.sh", "#BSUB -J script -P script -Jd script -R rusage[mem=1]\ntrue\n")
    sh.save("job.yaml", "properties: {J: file, P: file}\nresource: {R: cs}\ncommand: job.sh")
    sh.save("pack", "-yaml job.yaml -R rusage[mem=2] hostname")
    sh.submit("-J typed -yaml job.yaml", "-pack pack")
    first, second = sh.spec(1), sh.spec(2)
    assert (first.name, first.request.project, first.description) == ("typed", "file", "script")
    assert first.request.requirements == ("cs",)
    assert (second.name, second.request.requirements) == ("file", ("rusage[mem=2]",))
    assert second.program.command == b"hostname"


@pytest.mark.parametrize(
    ("option", "text", "cause"),
    [
        ("-json", '{\n"io": }', "job: Line 2: Not valid JSON"),
        ("-yaml", "io: [\n", "job: Line 2: Not valid YAML"),
        ("-yaml", "io: \x01", "Not valid YAML"),
        ("-yaml", "", "Expected categories"),
        ("-yaml", "properties: {queuName: short}", "queueName"),
        ("-yaml", "limit: {W: soon}", "job: -W soon: Expected"),
        ("-yaml", "schedule: {H: 5}", "H takes no value"),
        ("-yaml", "io: {o: {a: b}}", "o: Expected text"),
        ("-yaml", "io: {json: other}", "-json cannot be used in this file"),
        ("-json", '{"command": "\\ud800"}', "no character"),
        ("-json", '{"command": "a\\u0000"}', "NUL"),
        ("-yaml x -json", "{}", "-json cannot be used with -yaml"),
        pytest.param("-json", "[" * 60_000, "nested too deeply", id="deep"),
        pytest.param("-json", " " * 70_000, "may have 64 KB", id="large"),
        pytest.param("-yaml", f"J: &a {'x' * 4000}\nP: [{'*a,' * 100}]", "characters in all", id="repeated"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(sh, option, text, cause):
    sh.save("job", text)
    reply = sh(f"bsub {option} job true")
    assert (reply.code, reply.out) == (255, "")
    assert cause in reply.err


def test_a_file_that_bsub_does_not_read_is_shown_as_ignored(sh):
    sh.submit("", stdin="#BSUB -json job\ntrue\n")
    assert sh("bmod -yaml job 1").code == 0
    assert sh.spec(1).ignored == ("-json job", "-yaml job")


def test_is_copies_a_small_file_and_warns_of_any_other(sh):
    sh.save("small", "x" * 2**16)
    sh.save("large", "x" * (2**16 + 1))
    assert sh("bsub -is small cat").err == ""
    assert "larger than 64 KB. It is not copied" in sh("bsub -is large cat").err
    assert "No such file or directory. It is not copied" in sh("bsub -is later cat").err
    assert [sh.spec(job).program.input_copy for job in (1, 2, 3)] == [b"x" * 2**16, None, None]
    sh("bmod -i other 1")
    sh("bmod -is small 2")
    assert [sh.spec(job).program.input_copy for job in (1, 2)] == [None, b"x" * 2**16]


def test_file_copies_add_up_and_only_their_owner_sees_them(sh):
    sh.submit("", stdin="#BSUB -f 'my data >'\n#BSUB -f log << /tmp/log\ntrue\n")
    assert sh.spec(1).program.file_copies == ((b"my data", ">", b"my data"), (b"log", "<<", b"/tmp/log"))
    assert '"log << /tmp/log"' in sh("bjobs -UF 1").out
    assert "/tmp/log" not in sh("bjobs -UF 1", user="bob").out
    assert "with spaces around" in sh("bsub -f 'a>b' true").err


def test_pending_time_limits_are_shown_and_can_be_changed(sh):
    sh.start("-ptl 1:30 -eptl 5 sleep 100")
    assert "\n PENDING TIME LIMIT\n 90.0 min\n\n ELIGIBLE PENDING TIME LIMIT\n 5.0 min\n" in sh("bjobs -l 1").out
    assert sh("bmod -ptln -eptl 6 1").code == 0
    assert (sh.spec(1).pending_limit, sh.spec(1).eligible_pending_limit) == (None, 360)


def test_every_ignored_option_is_accepted(sh):
    ignored = [f"{o.name} x" if o.value else o.name for o in JOB_OPTIONS.values() if not o.parse]
    sh.submit(f"{' '.join(ignored)} true")
    assert sh.spec(1).ignored == tuple(ignored)
    assert {"-Lp x", "-sla x"} <= set(ignored)
