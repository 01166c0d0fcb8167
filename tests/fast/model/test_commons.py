from msgspec import msgpack

from xce.model.spec import JobSpec, Program, Request, SpecInterner


def test_recurring_parts_become_one_object_and_nothing_else_changes():
    def spec(command, stdout):
        program = Program(command, b"/home/ann", b"environment", b"script", stdout=stdout)
        return JobSpec(Request("ann"), program, from_host="login")

    originals = [spec(b"first", b"%J.out"), spec(b"second", b"%J.out"), spec(b"third", b"login")]
    copies = msgpack.decode(msgpack.encode(originals), type=list[JobSpec])
    interner = SpecInterner()
    for copy in copies:
        interner.share(copy)

    first, second, _ = copies
    assert copies == originals
    assert first.request is second.request and first.from_host is second.from_host
    for name in ("submit_dir", "environment", "script", "stdout"):
        assert getattr(first.program, name) is getattr(second.program, name)
