"""Boots a machine with systemd and cgroup v2 under qemu, and runs guest.py in it: `make test-vm`.

The guest has Debian's kernel and a root in memory. It mounts this machine's /usr, Python and checkout read-only, so
it runs the systemd that is installed here. For another, set XCE_TEST_VM_USR to the /usr of a tree from debootstrap.
Arguments are added to the kernel's command line: systemd.unified_cgroup_hierarchy=0 gives cgroup v1.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
DOWNLOADS = Path(sys.prefix, "vm")
PACKAGES = ["qemu-system-x86", "cpio", "procps", "systemd", "dbus", "dbus-user-session", "libpam-systemd"]
MODULES = [
    *("virtio_ring", "virtio", "virtio_pci_modern_dev", "virtio_pci_legacy_dev", "virtio_pci"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p"),
]
TIME_LIMIT = 3600
PASSED = "All checks passed"  # guest.py's last line

_PAM = "auth required pam_permit.so\naccount required pam_permit.so\nsession required pam_systemd.so\n"
ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\nmessagebus:x:100:100::/:/bin/false\nann:x:1000:1000::/home/ann:/bin/sh\n",
    "group": "root:x:0:\nmessagebus:x:100:\nann:x:1000:\n",
    "hostname": "head\n",
    "hosts": "127.0.0.1 localhost head\n",
    "machine-id": "0123456789abcdef0123456789abcdef\n",
    "pam.d/other": _PAM,
    "pam.d/runuser-l": _PAM,
    "pam.d/systemd-user": _PAM,
    "systemd/system/check.service": f"""\
[Unit]
Wants=dbus.service systemd-logind.service
After=dbus.service systemd-logind.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
Type=oneshot
Environment=PATH={sys.prefix}/bin:/usr/bin:/usr/sbin
ExecStart={sys.executable} -u {CHECKOUT}/tests/slow/vm/guest.py
StandardOutput=tty
""",
}


def require_packages():
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status} ", *PACKAGES]
    if subprocess.run(query, capture_output=True, text=True).stdout.split() != ["installed"] * len(PACKAGES):
        subprocess.run(["apt-get", "update", "-qq"], check=True)
        install = ["apt-get", "install", "-qq", "--no-install-recommends", *PACKAGES]
        subprocess.run(install, check=True, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})


def download_kernel():
    """Unpack Debian's kernel and busybox, without installing them."""
    if DOWNLOADS.exists():
        return
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    depends = subprocess.check_output(["apt-cache", "depends", "linux-image-amd64"], text=True)
    kernel = re.search(r"Depends: (linux-image-\S+)", depends)[1]
    with tempfile.TemporaryDirectory(dir=sys.prefix) as folder:
        subprocess.run(["apt-get", "download", "-qq", kernel, "busybox-static"], cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, f"{folder}/files"], check=True)
        Path(folder, "files").rename(DOWNLOADS)


def shared_folders():
    folders = {Path("/usr"), CHECKOUT, Path(sys.prefix), Path(sys.base_prefix)}
    if server := shutil.which("nats-server"):
        folders.add(Path(server).resolve().parent)
    return sorted(folder for folder in folders if not folders.intersection(folder.parents))


def build_initramfs(root, shares):
    for name, text in ETC.items():
        (root / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "etc" / name).write_text(text)
    shutil.copy(next(DOWNLOADS.glob("**/bin/busybox")), root)
    for module in MODULES:
        shutil.copy(next(DOWNLOADS.glob(f"**/{module}.ko")), root)
    mounts = "\n".join(
        f"mkdir -p '/new{folder}'; mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 s{number} '/new{folder}'"
        for number, folder in enumerate(shares)
    )
    (root / "init").write_text(f"""\
#!/busybox sh
set -e
/busybox mkdir -p /bin /new
/busybox --install -s /bin
for module in {" ".join(MODULES)}; do insmod /$module.ko; done
ip link set lo up
mount -t tmpfs -o mode=755 root /new
{mounts}
cd /new
cp -r /etc .
mkdir -p dev proc sys run tmp root var/lib home/ann
chmod 1777 tmp
chown 1000:1000 home/ann
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
exec switch_root /new /lib/systemd/systemd
""")
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    return subprocess.check_output(["cpio", "--quiet", "-o", "-H", "newc"], input=names.encode(), cwd=root)


def boot(initramfs, shares, kernel_options):
    """Print the guest's console, and return whether its checks passed."""
    options = ["console=ttyS0 loglevel=1 panic=-1 mitigations=off systemd.unit=check.service systemd.show_status=no"]
    command = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-m", "2048", "-smp", "1", "-no-reboot"]
    # The guest's clock counts its instructions while it works, so no lease or timeout expires because the host is busy.
    command += ["-icount", "shift=0"]
    command += ["-nodefaults", "-display", "none", "-serial", "stdio", "-append", " ".join(options + kernel_options)]
    command += ["-kernel", next(DOWNLOADS.glob("boot/vmlinuz-*")), "-initrd", initramfs]
    for number, folder in enumerate(shares):
        source = os.environ.get("XCE_TEST_VM_USR", folder) if folder == Path("/usr") else folder
        share = f"local,path={source},mount_tag=s{number},security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", share]
    passed = False
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace") as qemu:
        timer = threading.Timer(TIME_LIMIT, qemu.kill)
        timer.start()
        try:
            for line in qemu.stdout:
                print(line, end="", flush=True)
                passed |= line.strip() == PASSED
        finally:
            timer.cancel()
            qemu.kill()
    return passed


def main():
    os.umask(0o022)
    require_packages()
    download_kernel()
    shares = shared_folders()
    with tempfile.TemporaryDirectory() as folder:
        initramfs = Path(folder, "initramfs")
        initramfs.write_bytes(build_initramfs(Path(folder, "root"), shares))
        if not boot(initramfs, shares, sys.argv[1:]):
            sys.exit("The checks in the virtual machine failed, or did not finish")


main()
