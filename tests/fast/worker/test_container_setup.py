"""The folders and variables of a container. tests/slow/containers runs real ones."""

from xce.model.container import Container
from xce.worker.job_setup.container import Mount, merged_environment, runtime_argv, shared_folders


def test_links_are_followed_and_the_images_own_folders_stay(tmp_path):
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    (home / "below").mkdir(parents=True)
    scratch.mkdir()
    (home / "link").symlink_to(scratch)
    wanted = [*map(bytes, (home / "link", home / "below", home, tmp_path / "absent")), b"/", b"/usr/bin", b"/etc", b""]
    assert shared_folders(wanted) == [bytes(home), bytes(scratch)]


def test_the_sites_mounts_and_network_are_not_repeated():
    mounts = [Mount(path, path) for path in (b"/data", b"/work")]
    argv = runtime_argv(Container("podman", "a"), "n", [b"-v", b"/data:/data:ro", b"--net=none"], mounts, b"", 1000)
    assert [word for word in argv if word.startswith((b"--mount", b"--net"))] == [mounts[1].as_option(), b"--net=none"]


def test_a_clean_environment_keeps_only_the_schedulers_variables():
    job = {b"SECRET": b"x", b"LSB_JOBID": b"7", b"PATH": b"/host"}
    image = {b"LSB_JOBID": b"1", b"PATH": b"/bin"}
    assert merged_environment(job, image, clean=True) == {b"LSB_JOBID": b"7", b"PATH": b"/bin:/.xce/bin"}
    assert merged_environment(job, image, clean=False) == job | {b"PATH": b"/bin:/.xce/bin:/host"}
