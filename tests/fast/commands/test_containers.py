"""Which container a job gets. tests/slow/containers runs real ones."""

import pytest

from xce.model.container import Container
from xce.model.errors import XceError

SITE = """
[queues.boxed]
container = { runtime = "apptainer", image = "/images/base.sif", options = "-B /a -B '/b c'" }
[applications.own]
container = { runtime = "podman", image = "$LSB_CONTAINER_IMAGE" }
[applications.listed]
container = { runtime = "apptainer", image = "/images/${LSB_CONTAINER_IMAGE:-base}.sif" }
"""


@pytest.fixture
def site(sh):
    sh.configure(SITE)
    return sh


def test_a_profiles_container_overrides_the_queues(site):
    choice = "-env LSB_CONTAINER_IMAGE=tool:1"
    site.start(*(f"{words} true" for words in ("", f"-q boxed {choice}", f"-q boxed -app own {choice}", "-app listed")))
    site.start("-app listed true", environment={"NOT_LSB_CONTAINER_IMAGE": "x", "LSB_CONTAINER_IMAGE": "sim"})
    images = dict(site("bjobs -noheader -o 'id image'").rows)
    assert images == {"1": "-", "2": "/images/base.sif", "3": "tool:1", "4": "/images/base.sif", "5": "/images/sim.sif"}
    assert site.spec(2).program.container == Container("apptainer", "/images/base.sif", ("-B", "/a", "-B", "/b c"))
    assert "Container Image <tool:1>" in site("bjobs -UF 3").out
    assert site("bjobs -noheader -o container_name 3").out.startswith("job.3.")


def test_a_waiting_job_gets_the_container_of_its_queue_at_its_start(site):
    site.start("-H -q boxed true")
    assert site("bjobs -noheader -o image").out == "/images/base.sif\n"
    assert "needs a container image" in site("bmod -app own 1").err
    site("bswitch normal 1")
    site("bresume 1")
    site.cluster.session()
    assert site("bjobs -noheader -o 'stat image'").rows == [["RUN", "-"]]


@pytest.mark.parametrize(
    ("profile", "image", "complaint"),
    [
        ("own", "", "needs a container image"),
        ("own", "--privileged", "not the name of an image"),
        ("own", "a\nb", "not the name of an image"),
        ("own", "$(id)", "not the name of an image"),
        ("own", "x" * 5000, "not the name of an image"),
        ("listed", "../home/ann/x", "may not hold '..'"),
    ],
)
def test_an_unfit_image_is_refused(site, profile, image, complaint):
    reply = site(f"bsub -app {profile} true", environment={"LSB_CONTAINER_IMAGE": image})
    assert reply.code == 255
    assert complaint in reply.err
    assert f"application profile {profile}" in reply.err


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ('runtime = "docker", image = "a"', "unknown container runtime"),
        ('runtime = "podman"', "needs 'image'"),
        ('runtime = "podman", image = "$HOME/a"', "the only variable"),
        ('runtime = "podman", image = "a", options = "@opts.sh"', "absolute path"),
        ('runtime = "podman", image = "a", options = "\'"', "quotation"),
    ],
)
def test_the_configuration_is_checked(sh, table, complaint):
    text = f"[queues.boxed]\ncontainer = {{ {table} }}\n"
    with pytest.raises(XceError, match=complaint):
        sh.configure(text)
