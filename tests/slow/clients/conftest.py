"""Unmodified workflow tools against a real daemon. Those that listen are told to do so on loopback."""

import json

import pytest


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Also as the home folder, where the tools keep caches and histories."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def jobs(xce_cluster):
    """The chosen `bjobs -o` fields of every job so far."""

    def listed(fields):
        records = json.loads(xce_cluster.run("bjobs", "-a", "-json", "-o", f"jobid {fields}").stdout)["RECORDS"]
        return [tuple(record.values())[1:] for record in sorted(records, key=lambda record: int(record["JOBID"]))]

    return listed
