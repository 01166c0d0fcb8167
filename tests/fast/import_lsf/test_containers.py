"""LSF's CONTAINER key."""

import tomllib

import pytest

from tests.fast.import_lsf.test_import import section
from xce.import_lsf import import_lsf


def imported(folder, value):
    (folder / "lsb.queues").write_text(section("Queue", "QUEUE_NAME = q", f"CONTAINER = {value}"))
    result = import_lsf(folder)
    reasons = " ".join(note.reason for note in result.notes if note.setting == "CONTAINER")
    return tomllib.loads(result.toml)["queues"]["q"].get("container"), reasons


def test_docker_becomes_rootless_podman(tmp_path):
    options = '--rm --net=host -v /a:/a --user 0 --gpus=all -v "/b (2):/b" @/site/opts.sh'
    container, reasons = imported(tmp_path, f"docker[image($LSB_CONTAINER_IMAGE) options({options})]")
    kept = ["--net=host", "-v", "/a:/a", "-v", "/b (2):/b", "@/site/opts.sh"]
    assert container == {"runtime": "podman", "image": "$LSB_CONTAINER_IMAGE", "options": kept}
    assert all(words in reasons for words in ("rootless Podman", "--user is left out", "--gpus is left out"))


def test_a_profile_takes_the_key_too(tmp_path):
    (tmp_path / "lsb.applications").write_text(section("Application", "NAME = a", "CONTAINER = podman[image(b:1)]"))
    imported(tmp_path, "podman[image(c)]")
    profiles = tomllib.loads(import_lsf(tmp_path).toml)["applications"]
    assert profiles == {"a": {"container": {"runtime": "podman", "image": "b:1"}}}


@pytest.mark.parametrize("runtime", ["apptainer", "singularity", "podman"])
def test_other_runtimes_need_no_note(tmp_path, runtime):
    assert imported(tmp_path, f"{runtime} [ image( /i/a.sif ) ]") == ({"runtime": runtime, "image": "/i/a.sif"}, "")


@pytest.mark.parametrize(
    "value", ["shifter[image(a)]", "docker[options(--rm)]", "docker[image(a]", "docker[image($X)]"]
)
def test_what_cannot_be_imported_is_reported(tmp_path, value):
    container, reasons = imported(tmp_path, value)
    assert container is None
    assert "outside any container" in reasons
