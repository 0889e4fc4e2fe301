"""The `s3` fixture: a real S3 server, SeaweedFS, on loopback for the length of the test run."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import pytest

HOST = "127.0.0.1"
BUCKET = "tests"
ACCESS_KEY, SECRET_KEY = "dummy-access-key-id", "dummy-secret-access-key"
OTHER_BUCKET = "other"
_SERVICES = ("master", "volume", "filer", "s3")


@dataclass(frozen=True)
class S3:
    port: int
    server: subprocess.Popen
    home: Path

    def uri(self, name, bucket=BUCKET):
        return f"s3://{bucket}/{name}"

    def admit(self, **buckets):
        """Give each user a bucket, or with None take it away. Returns each one's options."""
        _write_users(self.home, buckets)
        self.server.send_signal(signal.SIGHUP)
        return [
            self.options | {"aws_access_key_id": user, "aws_secret_access_key": f"secret-of-{user}"}
            for user in buckets
        ]

    @property
    def options(self):
        """Lance's `storage_options`: the only place where the address and the keys appear."""
        return {
            "aws_endpoint": f"http://{HOST}:{self.port}",
            "aws_region": "us-east-1",
            "aws_access_key_id": ACCESS_KEY,
            "aws_secret_access_key": SECRET_KEY,
            "allow_http": "true",
        }


@pytest.fixture(scope="session")
def s3():
    weed = shutil.which("weed")
    if weed is None:
        absent = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        absent("`weed` is not on PATH; install seaweedfs from conda-forge")
    names = [f"{name}.port{kind}" for name in _SERVICES for kind in ("", ".grpc")]
    with (
        _reserved_ports(names) as ports,
        # Not under pytest's tmp_path, which is too long for the server's Unix sockets.
        tempfile.TemporaryDirectory() as scratch,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = _start(weed, Path(scratch), ports)
        try:
            yield _await_bucket(server, Path(scratch), ports)
        finally:
            server.kill()
            server.wait()
            for name in _SERVICES:
                # The server has no setting to keep these sockets out of /tmp.
                port = ports[f"{name}.port.grpc"]
                Path(f"/tmp/seaweedfs-{name}-grpc-{port}.sock").unlink(missing_ok=True)


@contextmanager
def _reserved_ports(names):
    """Bound but not listening: the server can take them, and Linux hands them to no one else."""
    with ExitStack() as held:
        sockets = {name: held.enter_context(socket.socket()) for name in names}
        for each in sockets.values():
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind((HOST, 0))
        yield {name: each.getsockname()[1] for name, each in sockets.items()}


def _write_users(home, buckets):
    users = [(ACCESS_KEY, SECRET_KEY, ["Admin"])]
    for user, bucket in buckets.items():
        actions = [f"{action}:{bucket}" for action in ("Read", "Write", "List") if bucket]
        users.append((user, f"secret-of-{user}", actions))
    identities = [
        {"name": user, "credentials": [{"accessKey": user, "secretKey": key}], "actions": actions}
        for user, key, actions in users
    ]
    (home / "s3.json").write_text(json.dumps({"identities": identities}))


def _start(weed, home, ports):
    _write_users(home, {})
    settings = {
        **ports,
        "dir": home,
        "ip": HOST,
        "ip.bind": HOST,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": home / "filer.sock",
        "s3": "true",
        "s3.config": home / "s3.json",
        "s3.localSocket": home / "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in settings.items())]
    environment = {"HOME": str(home), "TMPDIR": str(home)}
    with open(home / "log", "w") as log:
        return subprocess.Popen(command, cwd=home, env=environment, stdout=log, stderr=log)


def _await_bucket(server, home, ports):
    """A new server takes one write at once, and holds up the next for some 13 seconds."""
    deadline = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        if (
            _answers(ports["s3.port"], "GET", "/status")
            and _answers(ports["filer.port"], "POST", f"/buckets/{BUCKET}/", also=409)
            and _answers(ports["filer.port"], "POST", f"/buckets/{OTHER_BUCKET}/", also=409)
            and _answers(ports["filer.port"], "PUT", f"/buckets/{BUCKET}/first", b"ready")
            and _answers(ports["filer.port"], "PUT", f"/buckets/{BUCKET}/second", b"ready")
        ):
            return S3(ports["s3.port"], server, home)
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{(home / 'log').read_text()[-3000:]}")


def _answers(port, method, path, body=None, also=None):
    try:
        with closing(HTTPConnection(HOST, port, timeout=20)) as connection:
            connection.request(method, path, body)
            status = connection.getresponse().status
    except (OSError, HTTPException):
        return False
    return status < 300 or status == also
