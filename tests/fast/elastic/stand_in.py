"""A resource connector plugin whose machines are entries in a file, or else nodes on this machine.

A file NAME.sh.instead in its data folder is run in place of that script.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPTS = ("requestMachines", "getRequestStatus", "requestReturnMachines", "getReturnRequests")


def install(folder):
    (folder / "scripts").mkdir(parents=True)
    for name in SCRIPTS:
        script = folder / "scripts" / f"{name}.sh"
        instead = f'"$PRO_DATA_DIR/{name}.sh.instead"'
        script.write_text(
            f'#!/bin/sh\n[ -e {instead} ] && . {instead}\nexec {sys.executable} -S {__file__} {name} "$@"\n'
        )
        script.chmod(0o755)
    return folder


def machines(data):
    """The status of each machine that was ever started, by name."""
    return {path.stem: path.read_text() for path in sorted(data.glob("*.status"))}


def node(data, name, *words):
    """With NODES set, a machine is a node in a folder below it."""
    if nodes := os.environ.get("NODES"):
        with (data / "nodes.log").open("ab") as log:
            return subprocess.Popen(["xce", *words, "--dir", f"{nodes}/{name}"], stdout=log, stderr=log)
    return None


def answer(script, given, data):
    if script == "requestMachines":
        first = len(machines(data)) + 1
        names = [f"vm{number}" for number in range(first, first + given["template"]["machineCount"])]
        (data / "last.json").write_text(json.dumps({"input": given, "environment": dict(os.environ)}))
        for name in names:
            (data / f"{name}.status").write_text("running")
            node(data, name, "join", os.environ["XCE_JOIN_TOKEN"], "--name", name)
        return {"requestId": "+".join(["req", *names]), "message": "ok"}
    if script == "requestReturnMachines":
        names = [each["machineId"].removeprefix("i-") for each in given["machines"]]
        for name in names:
            if process := node(data, name, "cluster", "stop"):
                process.wait()
            (data / f"{name}.status").write_text("terminated")
        return {"requestId": "+".join(["ret", *names]), "message": "ok"}
    status = machines(data)
    if script == "getReturnRequests":
        gone = [each for each in given["machines"] if status[each["machineId"][2:]] != "running"]
        return {"requests": [{"machine": each["name"], "machineId": each["machineId"]} for each in gone]}
    return {
        "requests": [
            {
                "requestId": each["requestId"],
                "status": "complete",
                "machines": [
                    {"machineId": f"i-{name}", "name": f"{name}.internal", "result": "succeed", "status": status[name]}
                    for name in each["requestId"].split("+")[1:]
                ],
            }
            for each in given["requests"]
        ]
    }


if __name__ == "__main__":
    _, script, flag, path = sys.argv
    assert flag == "-f"
    print(json.dumps(answer(script, json.loads(Path(path).read_text()), Path(os.environ["PRO_DATA_DIR"])), indent=2))
