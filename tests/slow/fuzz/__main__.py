"""`python -m tests.slow.fuzz SECONDS [TARGET...]` fuzzes each parser with atheris. Input that fails is saved, and
named.
"""

import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import count
from pathlib import Path

TARGETS = {  # with the modules whose coverage guides each
    "requirement": (
        "xce.resreq",
        "xce.core.scheduler.request.compiler",
        "xce.core.scheduler.request.select",
        "xce.core.scheduler.request.compiled",
    ),
    "directive": (
        "xce.commands.submit.script",
        "xce.commands.submit.options",
        "xce.commands.values",
        "xce.commands.parsing",
        "xce.commands.submit.spec_builder",
    ),
    "dependency": ("xce.model.dependency", "xce.model.indices", "xce.resreq.parsing.grammar"),
    "configuration": ("xce.config",),
    "log": ("xce.sim.readers",),
    "socket": ("xce.server", "xce.commands", "xce.protocol.sweeps", "xce.model.selection"),
}
HANG = 25  # seconds
_ONE_DAEMON = 500  # inputs


def fuzz(name, seconds, folder):
    import atheris

    with atheris.instrument_imports(include=["xce"], exclude=_not_guiding(name), enable_loader_override=False):
        from tests.fast.fuzz import samples, targets
        from tests.slow.faults.simulation import world

    corpus, dictionary = folder / "corpus", folder / "words"
    corpus.mkdir()
    for number, sample in enumerate(samples.samples(name)):
        (corpus / str(number)).write_bytes(sample)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()[:64]) for word in samples.words(name))
    dictionary.write_text("".join(f'"{word}"\n' for word in escaped))
    flags = [f"-max_total_time={seconds}", f"-timeout={HANG}", "-max_len=4096", f"-dict={dictionary}"]
    flags += [f"-artifact_prefix={tempfile.gettempdir()}/xce-{name}-", "-verbosity=0", "-print_final_stats=1"]
    tempfile.tempdir = world.SCRATCH = str(folder)  # libFuzzer ends the process without unwinding it
    atheris.Setup([name, str(corpus), *flags], targets.PLAIN.get(name) or _with_fresh_daemons(targets))
    atheris.Fuzz()


def _not_guiding(name):
    """Instrumenting all of XCE would take longer than a short run."""
    source = Path(__file__).parents[3] / "src"
    modules = (".".join(path.relative_to(source).with_suffix("").parts) for path in source.rglob("*.py"))
    return [module.removesuffix(".__init__") for module in modules if not module.startswith(TARGETS[name])]


def _with_fresh_daemons(targets):
    stack, inputs, socket = ExitStack(), count(), None

    def target(data):
        nonlocal socket
        if next(inputs) % _ONE_DAEMON == 0:
            stack.close()
            socket = stack.enter_context(targets.daemon())
        socket(data)

    return target


def main(seconds="60", *names):
    from tests.slow.faults.simulation.world import SCRATCH

    failed = False
    for name in names or TARGETS:
        with tempfile.TemporaryDirectory(prefix="xce-fuzz-", dir=SCRATCH) as folder:
            command = [sys.executable, "-m", "tests.slow.fuzz", "--in", folder, name, seconds]
            result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        lines = [line for line in result.stdout.splitlines() if not line.startswith("INFO:")]
        runs = next((line.split()[-1] for line in lines if "number_of_executed_units" in line), "no")
        print(f"{name}: {runs} inputs", *(lines if result.returncode else ()), sep="\n", flush=True)
        failed |= result.returncode != 0
    return failed


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in"]:
        fuzz(sys.argv[3], sys.argv[4], Path(sys.argv[2]))
    sys.exit(main(*sys.argv[1:]))
