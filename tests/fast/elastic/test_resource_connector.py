"""The provider for LSF's resource connector, with a stand-in plugin, and the import of its files."""

import asyncio
import json
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.fast.core.scheduler.site import config_of
from tests.fast.elastic import stand_in
from tests.waiting import until
from xce.cluster.elastic.resource_connector import ResourceConnector
from xce.config.schema import Host, Provider, Template
from xce.import_lsf.convert import import_lsf
from xce.model.errors import XceError
from xce.protocol.elastic import HostRequest, Machine, MachineReport


class Plugin:
    def __init__(self, folder):
        scripts, self.data = stand_in.install(folder / "aws"), folder / "providers" / "aws"
        self.data.mkdir(parents=True)
        conf = "/lsf/conf/resource_connector/aws"
        self.table = Provider("aws", "resource_connector", script_path=str(scripts), conf_path=conf)
        self.node = SimpleNamespace(name="c1", folder=folder)
        template = Template("small", Host("small", 2, 2**30), "aws", 5, "VM-1", account="chips")
        self.request = HostRequest("small-1", template, self.table, 2, time.time(), leader="c1")
        self.provider = self.successor()

    def successor(self):
        return ResourceConnector(self.table, self.node)

    def instead(self, script, text):
        (self.data / f"{script}.sh.instead").write_text(text)

    def start(self):
        self.request.provider_id = asyncio.run(self.provider.request(self.request, "TOKEN"))
        self.request.machines = {f"i-vm{n}": Machine(f"i-vm{n}", f"vm{n}") for n in (1, 2)}

    def ask_briefly(self):
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(self.provider.request(self.request, "TOKEN"), 0.2))
        until((self.data / "began").exists)


@pytest.fixture
def plugin(tmp_path):
    return Plugin(tmp_path)


def test_machines_are_requested_followed_and_returned_as_ebrokerd_does_it(plugin):
    plugin.start()
    last, request = json.loads((plugin.data / "last.json").read_text()), plugin.request
    assert last["input"] == {
        "template": {"templateId": "VM-1", "machineCount": 2},
        "rc_account": "chips",
        "userData": {},
    }
    names = ("PRO_LSF_TOP", "PRO_CONF_DIR", "PRO_DATA_DIR", "PROVIDER_NAME")
    assert [last["environment"][name] for name in names] == ["/lsf", plugin.table.conf_path, str(plugin.data), "aws"]
    report = asyncio.run(plugin.provider.status([request]))["small-1"]
    assert report.is_complete
    assert report.machines == (MachineReport("i-vm1", "vm1.internal"), MachineReport("i-vm2", "vm2.internal"))
    request.is_complete = True
    for machine in request.held:
        machine.state = "joined"
    (plugin.data / "vm2.status").write_text("reclaimed")
    assert asyncio.run(plugin.provider.status([request]))["small-1"].machines == (MachineReport("i-vm2", is_gone=True),)
    assert asyncio.run(plugin.provider.release(request, request.held[:1])) == ["i-vm1"]
    assert stand_in.machines(plugin.data) == {"vm1": "terminated", "vm2": "reclaimed"}


def test_a_return_counts_only_once_it_is_confirmed_and_is_repeated_if_it_failed(plugin):
    plugin.start()

    def release(status, result):
        machines = [{"machineId": "i-vm1", "result": result, "message": "protected"}]
        answer = {"requests": [{"requestId": "ret+vm1", "status": status, "machines": machines}]}
        plugin.instead("getRequestStatus", f"echo '{json.dumps(answer)}'; exit")
        (plugin.data / "vm1.status").write_text("running")
        return asyncio.run(plugin.provider.release(plugin.request, plugin.request.held[:1]))

    assert release("running", "executing") == []
    with pytest.raises(XceError, match=r'could not end a machine \("protected"\)'):
        release("complete_with_error", "fail")
    assert stand_in.machines(plugin.data)["vm1"] == "running"
    assert release("complete", "succeed") == ["i-vm1"]
    assert stand_in.machines(plugin.data)["vm1"] == "terminated"


def test_a_successor_finds_the_request_of_a_script_that_outlived_its_caller(plugin):
    assert asyncio.run(plugin.successor().find(plugin.request)) is None
    plugin.instead("requestMachines", "touch began; until [ -e go ]; do sleep 0.02; done")
    plugin.ask_briefly()
    try:
        with pytest.raises(XceError, match="has not finished"):
            asyncio.run(plugin.successor().find(plugin.request))
    finally:
        (plugin.data / "go").touch()
    plugin.provider._asking["small-1"].wait()
    assert asyncio.run(plugin.successor().find(plugin.request)) == "req+vm1+vm2"
    with pytest.raises(XceError, match="its answer is on c2"):
        asyncio.run(plugin.successor().find(replace(plugin.request, key="small-2", leader="c2")))


def test_a_script_that_hangs_is_killed_at_the_boot_timeout(plugin):
    plugin.instead("requestMachines", "touch began; sleep 60")
    plugin.request.time -= 900
    plugin.ask_briefly()
    with pytest.raises(XceError, match="hung, and was killed"):
        asyncio.run(plugin.provider.find(plugin.request))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("""echo '{"error": "quota"}'; exit 1""", 'ended with code 1: {"error": "quota"}'),
        ("echo no boto3 >&2; exit 2", "ended with code 2: no boto3"),
        ("echo hello; exit", "did not print the expected JSON"),
        ("printf '\\377\\033'; exit", "did not print the expected JSON"),
        ("""echo '{"requestId": []}'; exit""", "did not print the expected JSON"),
        ("""echo '{"message": "sold out"}'; exit""", 'gave no requestId \\("sold out"\\)'),
    ],
)
def test_a_failed_request_says_why_and_is_known_to_have_started_nothing(plugin, script, message):
    plugin.instead("requestMachines", script)
    with pytest.raises(XceError, match=f"requestMachines.sh {message}"):
        plugin.start()
    assert asyncio.run(plugin.provider.find(plugin.request)) is None


def lsf_site(folder, templates, encode=str.encode):
    provider = {"name": "aws", "confPath": "resource_connector/aws", "scriptPath": "resource_connector/aws"}
    files = {
        "lsf.conf": "LSF_TOP=/lsf\nLSF_VERSION=10.1\nLSB_RC_EXTERNAL_HOST_IDLE_TIME=5\nLSF_UNIT_FOR_LIMITS=MB\n",
        "lsf.shared": "Begin Resource\nRESOURCENAME TYPE INTERVAL INCREASING DESCRIPTION\n"
        "awshost Boolean () () (AWS)\nEnd Resource\n",
        "lsb.queues": "Begin Queue\nQUEUE_NAME=burst\nRC_HOSTS=awshost\nRC_ACCOUNT=chips\nEnd Queue\n"
        "Begin Queue\nQUEUE_NAME=normal\nEnd Queue\n",
        "resource_connector/hostProviders.json": json.dumps({"providers": [provider]}, indent=1),
        "resource_connector/aws/conf/awsprov_templates.json": templates,
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode(text))
    return import_lsf(folder)


ATTRIBUTES = {
    "ncpus": ["Numeric", "2"],
    "mem": ["Numeric", "2048"],
    "awshost": ["Boolean", "1"],
    "zone": ["String", "a"],
}
TEMPLATES = [{"templateId": "VM 1", "maxNumber": 7, "attributes": ATTRIBUTES}, {"templateId": "odd", "attributes": {}}]


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_import_lsf_carries_providers_templates_and_rc_hosts(tmp_path, encode):
    imported = lsf_site(tmp_path, json.dumps({"templates": TEMPLATES}, indent=1), encode)
    config = config_of(imported.toml)
    provider, (template,) = config.providers["aws"], config.templates.values()
    assert (provider.script_path, provider.conf_path) == tuple(
        f"/lsf/{top}/resource_connector/aws" for top in ("10.1", "conf")
    )
    assert (template.id, template.max_hosts, template.idle_time, template.account) == ("VM 1", 7, 300, "chips")
    assert (template.host.slots, template.host.mem, template.host.resources) == (2, 2**31, {"awshost": True})
    assert [queue.templates for queue in config.queues.values()] == [("VM_1",), ()]
    reasons = {note.value: note.reason for note in imported.notes}
    assert ("zone" in reasons["VM 1"], reasons["odd"], "xce join" in reasons["aws"]) == (
        True,
        "it has no attribute ncpus",
        True,
    )


@pytest.mark.parametrize("text", ['{"templates": [', "[]", '{"templates": [1]}', "[" * 100_000])
def test_a_damaged_templates_file_is_reported_and_the_rest_is_imported(tmp_path, text):
    imported = lsf_site(tmp_path, text)
    assert any(note.file.endswith("awsprov_templates.json") and not note.carried for note in imported.notes)
    assert list(config_of(imported.toml).queues) == ["burst", "normal"]
