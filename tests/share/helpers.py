"""Run `forebay serve` and `forebay mount` as a user does."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing, contextmanager

FOREBAY = [sys.executable, "-m", "forebay.cli.main"]


def refusal(*arguments, **env):
    """What a command that must fail says."""
    command = [*FOREBAY, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=90)
    assert done.returncode and "Traceback" not in done.stderr, done.stderr
    return " ".join(done.stderr.split())


class Share:
    """Plain HTTP requests to the server of a share's URL."""

    def __init__(self, url):
        self.url = url
        login, _, self.server = url.split("/")[2].rpartition("@")
        self.token, self.port = login.rpartition(":")[2], int(self.server.rpartition(":")[2])

    def ask(self, path, method="GET", **headers):
        """The status and the body. The path is sent as it is written."""
        with closing(http.client.HTTPConnection(self.server, timeout=60)) as connection:
            headers = {"Authorization": f"Bearer {self.token}"} | headers
            connection.request(method, path, headers={k: v for k, v in headers.items() if v})
            reply = connection.getresponse()
            return reply.status, reply.read()

    @property
    def sent(self):
        return json.loads(self.ask("/v1/sent")[1])["bytes"]


@contextmanager
def serving(path, *options, port=0):
    command = [*FOREBAY, "serve", str(path), "--port", str(port), *options]
    with (
        tempfile.NamedTemporaryFile("r") as log,
        open(log.name, "w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            url = process.stdout.readline().strip()
            assert url, log.read()
            share = Share(url)
            share.process, share.log = process, log
            yield share
        finally:
            process.kill()


def write_zip(path, files, compression=zipfile.ZIP_STORED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path
