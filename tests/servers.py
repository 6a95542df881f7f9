"""Fixtures that start real servers on loopback."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

import forebay as fb
from forebay.cli.slowstore import serving

INSTALLED = Path(__file__).parent.parent / ".servers"
FOLDERS = ("minio/bin", "azurite/node_modules/.bin", "node/bin")
SEARCH_PATH = os.pathsep.join([*(str(INSTALLED / name) for name in FOLDERS), os.environ["PATH"]])

KEY, SECRET = "testkey", "testsecret"
REGION = "eu-west-3"  # Not the one that the tests' environment names.
AZURE_ACCOUNT, AZURE_KEY = "account", base64.b64encode(SECRET.encode()).decode()

FILES = {"a.txt": b"first", "empty.txt": b"", "sub/b.bin": bytes(range(256)) * 300}
ODD_FILES = {
    name: name.encode()
    for name in ("a b.txt", "a+b", "100%", "a%20b", "c#/d", "what?", "[a]/x", "é/猫.txt", "a&b=c")
}


def load(dataset):
    """One epoch of a `read_files` dataset, as a dict of each path's bytes."""
    with fb.Loader(dataset, batch_size=16, output="numpy") as loader:
        pairs = [
            pair for batch in loader for pair in zip(batch["path"], batch["bytes"], strict=True)
        ]
    assert len(pairs) == len(dict(pairs))
    return {path: bytes(data) for path, data in pairs}


def read(source, **storage_options):
    return load(fb.read_files(source, storage_options=storage_options))


def failure(source, **storage_options):
    """The message of the `SourceError` that reading `source` ends in."""
    with pytest.raises(fb.SourceError) as caught:
        read(source, **storage_options)
    message = str(caught.value)
    assert len(message) < 600 and "Debug source" not in message
    return message


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)


class SlowStore:
    """A running slow store. Each folder in `root` is a bucket."""

    def __init__(self, root, url):
        self.root, self.url = root, url

    def set(self, **network):
        """Change the latency or the faults, and return the settings and the counters."""
        with urlopen(f"{self.url}/_set?{urlencode(network)}") as reply:
            return json.load(reply)

    def count(self, name):
        return self.set().get(name, 0)

    def reset(self):
        urlopen(f"{self.url}/_reset").close()


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    """A slow store with 2 ms of latency, which `s3://` and `gs://` URLs reach."""
    root = tmp_path_factory.mktemp("store")
    with serving(root, latency_ms=2) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", url)
        yield SlowStore(root, url)


def program(name):
    if path := shutil.which(name, path=SEARCH_PATH):
        return path
    stop = pytest.fail if os.environ.get("REQUIRE_SERVERS") == "1" else pytest.skip
    stop(f"{name} is not installed: run .ci/install-servers")


def library(name):
    """The folder of a library that has to stay out of the main environment."""
    if not (folder := INSTALLED / name).exists():
        stop = pytest.fail if os.environ.get("REQUIRE_SERVERS") == "1" else pytest.skip
        stop(f"{name} is not installed: run .ci/install-servers")
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, folder, **env):
    """Run `command`, with a free port in place of PORT, and give its URL once it listens."""
    port, log = free_port(), folder / "log"
    command = [str(part).replace("PORT", str(port)) for part in command]
    env = {**os.environ, "PATH": SEARCH_PATH, "HOME": str(folder), **env}
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


class S3Server:
    """A running MinIO or moto."""

    def __init__(self, url):
        import boto3
        from botocore.config import Config

        self.url = url
        self.options = {"endpoint_url": url, "key": KEY, "secret": SECRET}
        session = boto3.Session(KEY, SECRET, region_name=REGION)
        config = Config(request_checksum_calculation="when_required")
        self.client = session.client("s3", endpoint_url=url, config=config)

    def bucket(self, files, public=False):
        """Make a bucket of `files`, a dict of bytes, and return its name."""
        name = f"b{uuid.uuid4().hex[:12]}"
        place = {"LocationConstraint": REGION}
        self.client.create_bucket(Bucket=name, CreateBucketConfiguration=place)
        for key, body in files.items():
            self.client.put_object(Bucket=name, Key=key, Body=body)
        if public:
            self.publish(name, "s3:GetObject", "s3:ListBucket")
        return name

    def publish(self, bucket, *actions):
        arn = f"arn:aws:s3:::{bucket}"
        rule = {"Effect": "Allow", "Principal": "*", "Action": actions}
        policy = {"Version": "2012-10-17", "Statement": [{**rule, "Resource": [arn, f"{arn}/*"]}]}
        self.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """MinIO, which checks signatures and regions."""
    command = [program("minio"), "server", "data", "--address", "127.0.0.1:PORT", "--quiet"]
    env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_SITE_REGION": REGION}
    env |= dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
    with running(command, tmp_path_factory.mktemp("minio"), **env) as url:
        server = S3Server(url)
        server.client.list_buckets()  # It listens before it is ready; boto retries until then.
        yield server


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    """moto, which checks no signature but stores any key."""
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "PORT"]
    with running(command, tmp_path_factory.mktemp("moto")) as url:
        yield S3Server(url)


class Azurite:
    def __init__(self, url):
        from azure.storage.blob import BlobServiceClient

        self.url, self.endpoint = url, f"{url}/{AZURE_ACCOUNT}"
        self.connection_string = (
            f"DefaultEndpointsProtocol=http;AccountName={AZURE_ACCOUNT};"
            f"AccountKey={AZURE_KEY};BlobEndpoint={self.endpoint};"
        )
        self.client = BlobServiceClient.from_connection_string(self.connection_string)

    def container(self, files, public=False):
        """Make a container of `files`, a dict of bytes, and return its name."""
        name = f"c{uuid.uuid4().hex[:12]}"
        made = self.client.create_container(name, public_access="container" if public else None)
        for key, body in files.items():
            made.upload_blob(key, body)
        return name


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """Azurite, Microsoft's emulator, which checks signatures."""
    command = [program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", "PORT"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    accounts = f"{AZURE_ACCOUNT}:{AZURE_KEY}"
    with running(command, tmp_path_factory.mktemp("azurite"), AZURITE_ACCOUNTS=accounts) as url:
        yield Azurite(url)


class Request(BaseHTTPRequestHandler):
    """What a mock's function is given: `command`, `path`, `headers`, `body` and ways to reply."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.function(self)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def reply(self, body=b"", status=200, headers=None):
        """Send `body`: bytes, text or JSON. A header that is set to None is left out."""
        body = json.dumps(body) if isinstance(body, dict) else body
        body = body.encode() if isinstance(body, str) else body
        headers = {"Content-Length": len(body), **(headers or {})}
        self.send_response_only(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        if headers["Content-Length"] is None:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def refuse(self, status, code):
        self.reply(f"<Error><Code>{code}</Code></Error>", status)

    def forward(self, url):
        """Reply as the server at `url` does."""
        import urllib3

        reply = urllib3.request(self.command, url + self.path, headers=dict(self.headers))
        reply.headers.discard("Transfer-Encoding")
        length = reply.headers.pop("Content-Length", len(reply.data))
        self.reply(reply.data, reply.status, {**reply.headers, "Content-Length": length})

    def log_message(self, *arguments):
        pass


class Mock(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


@pytest.fixture
def serve():
    """`serve(function)` gives the URL of a server that passes each `Request` to `function`."""

    def start(function, tls=None):
        server = stack.enter_context(Mock(("127.0.0.1", 0), Request))
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.function = function
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    with ExitStack() as stack:
        yield start
