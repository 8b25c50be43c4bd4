"""A real S3 server, on loopback or on a host of `namespaces`. Tests and benchmarks share it.

Its clients always get its address and keys: without keys they would ask a cloud for some.
"""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

from support import ROOT, namespaces

PROGRAM = shutil.which("minio", path=f"{ROOT / 'build/minio/bin'}:{os.environ['PATH']}")
MISSING = "needs MinIO; run `make minio`"
BUCKET, USER, PASSWORD = "bucket", "test-user", "test-password"


class Server(contextlib.AbstractContextManager["Server"]):
    def __init__(self, folder: Path, host: namespaces.Host | None = None) -> None:
        self._folder, self._host = folder, host
        self._address = f"{host.address if host else '127.0.0.1'}:{namespaces.unused_port()}"
        self.url = f"s3://{BUCKET}"
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_REGION": "us-east-1",
        }
        self._run_here(["mkdir", "-p", str(folder / "data" / BUCKET)], check=True)
        self.start()

    def _command(self, command: list[str]) -> list[str]:
        return self._host.command(command) if self._host else command

    def _run_here(self, command: list[str], check: bool = False) -> bool:
        done = subprocess.run(self._command(command), capture_output=True, timeout=10, check=check)
        return not done.returncode

    def start(self) -> None:
        variables = {
            "MINIO_ROOT_USER": USER,
            "MINIO_ROOT_PASSWORD": PASSWORD,
            "HOME": "/nonexistent",
        }
        variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
        command = [str(PROGRAM), "server", str(self._folder / "data"), "--address", self._address]
        command += ["--quiet", "--certs-dir", str(self._folder / "certificates")]
        quiet = subprocess.DEVNULL
        self._process = subprocess.Popen(
            self._command(command), env=variables, stdout=quiet, stderr=quiet
        )
        self.pid = self._process.pid
        host, port = self._address.split(":")
        request = f"GET /minio/health/cluster HTTP/1.0\\r\\nHost: {self._address}\\r\\n\\r\\n"
        ask = f"exec 3<>/dev/tcp/{host}/{port} && printf '{request}' >&3 && grep -q '200 OK' <&3"
        deadline = time.monotonic() + 60
        while not self._run_here(["bash", "-c", ask]):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise OSError("MinIO did not start")
            time.sleep(0.1)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def __exit__(self, *_: object) -> None:
        self.kill()
