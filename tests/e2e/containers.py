"""Containers simulated without a Docker engine: an overlay of the root directory and a network namespace."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from string import Template

_PYTHON_PREFIX = Path(sys.base_prefix).resolve()


def run_tool(*arguments):
    subprocess.run(list(map(str, arguments)), check=True)


@contextmanager
def mount_private_tmpfs(directory):
    """Mount a tmpfs in a new mount namespace, so that no mount below `directory` outlives this process."""
    os.unshare(os.CLONE_NEWNS)
    run_tool("mount", "--make-rprivate", "/")
    run_tool("mount", "-t", "tmpfs", "tmpfs", directory)
    try:
        yield directory
    finally:
        run_tool("umount", "--lazy", directory)


class Container:
    def __init__(self, name, directory, stack):
        self.name, self.namespace = name, f"memoryd-test-{os.getpid()}-{name}"
        self.root, self.log_path = directory / name / "root", directory / name / "log"
        self.environment = {"PATH": f"{_PYTHON_PREFIX}/bin:{os.environ['PATH']}", "HOME": "/tmp"}
        self.user, self.working_directory = "0:0", "/"
        for child in ("root", "upper", "work"):
            (directory / name / child).mkdir(parents=True)
        options = f"lowerdir=/,upperdir={directory / name}/upper,workdir={directory / name}/work"
        run_tool("mount", "-t", "overlay", "-o", options, "overlay", self.root)
        for path in ("/dev", "/proc", "/sys"):
            self.mount_directory(path, path)
        for path in ("etc/hosts", "etc/resolv.conf"):
            (self.root / path).write_bytes(Path("/", path).read_bytes())
        # As in a base image, every user can run the interpreter. The mode changes only in the overlay.
        for parent in _PYTHON_PREFIX.parents:
            (self.root / parent.relative_to("/")).chmod(parent.stat().st_mode | 0o001)
        run_tool("ip", "netns", "add", self.namespace)
        stack.callback(run_tool, "ip", "netns", "delete", self.namespace)
        run_tool("ip", "-n", self.namespace, "link", "set", "lo", "up")

    def mount_directory(self, source, target, mode="rw"):
        mount_point = self.root / target.lstrip("/")
        mount_point.mkdir(parents=True, exist_ok=True)
        run_tool("mount", "--rbind", "-o", mode, source, mount_point)

    def link_to(self, peer, subnet):
        """Connect this container and `peer` as the hosts 2 and 3 of `subnet`, with host names."""
        interface = f"eth{subnet.replace('.', '')}"
        peer_options = ["peer", interface, "netns", peer.namespace]
        run_tool("ip", "-n", self.namespace, "link", "add", interface, "type", "veth", *peer_options)
        for container, other, address in ((self, peer, f"{subnet}.2"), (peer, self, f"{subnet}.3")):
            run_tool("ip", "-n", container.namespace, "address", "add", f"{address}/24", "dev", interface)
            run_tool("ip", "-n", container.namespace, "link", "set", interface, "up")
            with (other.root / "etc/hosts").open("a") as hosts_file:
                hosts_file.write(f"\n{address} {container.name}\n")

    @contextmanager
    def enter_network(self):
        """Create this thread's sockets and subprocesses in the container's network during the block."""
        with (
            Path("/proc/thread-self/ns/net").open() as original,
            Path("/run/netns", self.namespace).open() as target,
        ):
            os.setns(target, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(original, os.CLONE_NEWNET)

    def _build_command(self, arguments):
        chroot = [shutil.which("chroot"), f"--userspec={self.user}", self.root]
        return [*chroot, "env", f"--chdir={self.working_directory}", *arguments]

    def run_command(self, *arguments, **variables):
        with self.enter_network():
            command, environment = self._build_command(arguments), self.environment | variables
            return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    @contextmanager
    def run_service(self, *arguments):
        with self.enter_network(), self.log_path.open("a") as log:
            command = self._build_command(arguments)
            process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def build_image(self, context):
        """Run the Dockerfile in `context` on this machine's network. Return its instructions by name."""
        text = re.sub(r"\\\n|^#.*", "", (context / "Dockerfile").read_text(), flags=re.MULTILINE)
        instructions = re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE)
        # A base image has only system accounts.
        for path in ("etc/passwd", "etc/group"):
            (self.root / path).write_text(re.sub(r".*:x:1\d{3}:.*\n", "", (self.root / path).read_text()))
        for name, value in instructions:
            match name:
                case "ENV":
                    assignments = shlex.split(Template(value).substitute(self.environment))
                    self.environment |= dict(assignment.split("=", 1) for assignment in assignments)
                case "USER":
                    self.user = value
                case "RUN":
                    if mount := re.match(r"--mount=type=bind,target=(\S+)", value):
                        self.mount_directory(context, mount[1], "ro")
                        value = value[mount.end() :]
                    command = self._build_command(["sh", "-c", value])
                    subprocess.run(command, env=os.environ | self.environment, check=True)
                case _:
                    assert name in {"FROM", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD"}
        return dict(instructions)


def parse_exec_form(instruction):
    return json.loads(instruction[instruction.index("[") :])
