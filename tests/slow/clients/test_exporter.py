"""IBM's Prometheus exporter, which hides every error and just leaves metrics out."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.waiting import until

PYTHON = Path(sys.prefix, "servers/bin/python")  # see servers.txt
# The exporter collects only on the machine that lsid names as the master.
MASTER = socket.gethostname().lower()
CONFIG = f"""
[cluster]
name = "demo"
[hosts."{MASTER}"]
slots = 2
mem = "8G"
[hosts.worker]
slots = 4
mem = "16G"
"""


@contextmanager
def exporter():
    """Yields a function that scrapes it. A sample's key is its name and its labels' values, without the cluster's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "LSF_BINDIR": str(Path(shutil.which("lsid")).parent),
        "LSF_PROMETHEUS_BINDING_ADDRESS": "127.0.0.1",
        "LSF_PROMETHEUS_PORT": str(port),
        "LSF_PROMETHEUS_POLLING_INTERVAL_SECONDS": "600",
        "LSF_PROMETHEUS_DEBUG": "Y",
        "PYTHONUNBUFFERED": "1",
    }

    def scrape():
        samples = {}
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
            for family in text_string_to_metric_families(reply.read().decode()):
                for sample in family.samples:
                    assert sample.labels.pop("cluster_name", "demo") == "demo"
                    labels = (value for _, value in sorted(sample.labels.items()))
                    samples[" ".join((sample.name.removeprefix("ibm_lsf_"), *labels))] = sample.value
        return samples

    with subprocess.Popen([PYTHON, "-m", "lsf_prometheus_exporter"], env=os.environ | settings) as process:
        try:
            yield scrape
        finally:
            process.terminate()


@pytest.mark.xce_cluster(config=CONFIG)
def test_every_collector_reports_the_clusters_figures(xce_cluster):
    xce_cluster.run("bsub", "-K", "true")
    xce_cluster.run("bsub", "-m", "worker", "-n", "3", "-R", "rusage[mem=1024]", "sleep", "600")
    xce_cluster.run("bsub", "-H", "-J", "held[1-5]", "true")
    xce_cluster.run("bwait", "-w", "started(2)")
    xce_cluster.run("badmin", "hclose", MASTER)
    product = xce_cluster.run("lsid").stdout.splitlines()[0]
    expected = {
        "queue normal PEND": 5,
        "queue normal RUN": 3,
        "performance_gauge total jobs-submitted": 7,
        "performance_gauge total jobs-dispatched": 2,
        "performance_gauge total jobs-completed": 1,
        "performance_gauge total queue-queries": 1,
        "servers total": 2,
        "servers ok": 1,
        "servers closed": 1,
        "jobs total": 7,
        "jobs running": 1,
        "jobs pending": 5,
        "jobs finished": 1,
        "users numactive": 1,
        "available_hosts servers": 2,
        "available_hosts slots": 6,
        f"host_status {MASTER} management closed": 1,
        "host_status worker compute ok": 1,
        f"host_max {MASTER} management": 2,
        "host_run worker compute": 3,
        "host_mem_reserved worker compute": 1024,
        "host_mem_avail worker compute": 15 * 1024,
        f"host_mem {MASTER} management": 8 * 1024,
        "host_mem worker compute": 15 * 1024,
    }
    with exporter() as scrape:
        until(lambda: f"cluster_info {product}" in scrape())  # the last collector's
        samples = scrape()
    assert {key: samples.get(key) for key in expected} == expected
    assert samples["performance_gauge current file-descriptors-used"] > 0
