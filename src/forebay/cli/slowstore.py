"""Serve a folder on loopback as a read-only object store that behaves like a distant one.

The demo, the tests and the benchmarks read from it, and start it with `serving`.

Each folder in ROOT is a bucket. It speaks the read side of the S3 API (path style), which is
also the GCS XML API and plain HTTP: GET with Range and If-Match, HEAD, and paged listings.
Signatures are not checked: test those against a real server.

    GET /_stats               counters since the last reset, as JSON
    GET /_reset               zero them
    GET /_set?latency_ms=100  change any field of `Network` while running

It sends with sendfile, so it leaves the CPU to the client under test.
"""

from __future__ import annotations

import bisect
import json
import os
import random
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from email.utils import formatdate
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape

SLICE = 1 << 20
PAGE = 1000
MORE = getattr(socket, "MSG_MORE", 0)  # Linux only: the head and the body share a packet


@dataclass
class Network:
    """How far away the store is. Faults are probabilities per object GET."""

    latency_ms: float = 30.0  # median time to first byte
    jitter: float = 0.3  # sigma of the log-normal spread around it
    conn_mbps: float = 90.0  # megabytes a second on one connection
    total_mbps: float = 1250.0  # megabytes a second over all connections
    throttle: float = 0.0  # answer 503 SlowDown
    cut: float = 0.0  # close the connection halfway through the body
    straggle: float = 0.0  # wait straggle_ms longer for the first byte
    straggle_ms: float = 3000.0


class Store(socketserver.ThreadingTCPServer):
    """The server, with the counters and the link that its connections share."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 4096

    def __init__(self, root: Path, network: Network) -> None:
        super().__init__(("127.0.0.1", 0), SlowConnection)
        self.root = root
        self.network = network
        self.lock = threading.Lock()
        self.counts: Counter[str] = Counter()
        self.link_free_at = 0.0
        self.walking = threading.Lock()
        self.listings: dict[Path, tuple[float, list[str]]] = {}

    def count(self, name: str, amount: int = 1) -> None:
        with self.lock:
            self.counts[name] += amount

    def reserve_link(self, size: int) -> float:
        """Queue `size` bytes on the shared link and return when they will have crossed it."""
        with self.lock:
            start = max(self.link_free_at, time.monotonic())
            self.link_free_at = start + size / (self.network.total_mbps * 1e6)
            return self.link_free_at

    def keys(self, bucket: Path, continuing: bool) -> list[str]:
        """The bucket's sorted keys. Later pages, and a burst of requests, reuse one walk."""
        with self.walking:
            fresh_until, keys = self.listings.get(bucket, (0.0, []))
            if not keys or not (continuing or time.monotonic() < fresh_until):
                began = time.monotonic()
                skip = len(str(bucket)) + 1
                walk = os.walk(bucket, followlinks=True)
                keys = sorted(f"{top}/{name}"[skip:] for top, _, names in walk for name in names)
                ended = time.monotonic()
                # A huge bucket takes long to walk, and its listing is a long burst too.
                lasts = 0.5 if ended - began < 0.5 else 100 * (ended - began)
                self.listings[bucket] = (ended + lasts, keys)
        return keys

    def handle_error(self, request: object, client_address: object) -> None:
        self.count("dropped_connections")


def etag(stat: os.stat_result) -> str:
    return f'"{stat.st_mtime_ns:016x}{stat.st_size:016x}"'


class SlowConnection(socketserver.StreamRequestHandler):
    """One client's connection. Each reply waits as long as the `Network` says."""

    server: Store
    disable_nagle_algorithm = True

    def handle(self) -> None:
        self.server.count("connections")
        while line := self.rfile.readline():
            self.method, target, _ = line.decode().split()
            self.headers = {}
            while header := self.rfile.readline().strip():
                name, _, value = header.decode().partition(":")
                self.headers[name.lower()] = value.strip()
            self.rfile.read(int(self.headers.get("content-length", 0)))
            path, _, query = target.partition("?")
            self.due = time.monotonic()  # when the next byte of the reply may leave
            self.route(unquote(path), dict(parse_qsl(query, keep_blank_values=True)))

    def route(self, path: str, query: dict[str, str]) -> None:
        store = self.server
        network = store.network
        if path in ("/_stats", "/_reset", "/_set"):
            if path == "/_reset":
                store.counts.clear()
            for name in query.keys() & asdict(network).keys():
                setattr(network, name, float(query[name]))
            return self.reply(200, json.dumps({**asdict(network), **store.counts}).encode())
        self.due += network.latency_ms / 1e3 * random.lognormvariate(0, network.jitter)
        name, _, key = path[1:].partition("/")
        bucket = store.root / name
        if self.method not in ("GET", "HEAD") or ".." in path.split("/") or key[:1] == "/":
            self.error(403, "AccessDenied")
        elif not name or not bucket.is_dir():
            self.error(404, "NoSuchBucket")
        elif key:
            self.send_object(bucket / key)
        elif self.method == "HEAD" or "location" in query:
            self.reply(200, b"<LocationConstraint/>", {"x-amz-bucket-region": "us-east-1"})
        else:
            self.send_listing(bucket, query)

    def send_object(self, file: Path) -> None:
        store = self.server
        network = store.network
        store.count(self.method.lower() + "s")
        if not file.is_file():
            return self.error(404, "NoSuchKey")
        stat = file.stat()
        tag = etag(stat)
        if self.headers.get("if-match", tag).strip('"') != tag.strip('"'):
            return self.error(412, "PreconditionFailed")
        if self.method == "GET" and random.random() < network.throttle:
            return self.error(503, "SlowDown")
        if self.method == "GET" and random.random() < network.straggle:
            self.due += network.straggle_ms / 1e3
        headers = {
            "ETag": tag,
            "Last-Modified": formatdate(stat.st_mtime, usegmt=True),
            "Accept-Ranges": "bytes",
            "Content-Type": "application/octet-stream",
        }
        status = 200
        start = 0
        stop = stat.st_size
        if wanted := self.headers.get("range"):
            first, _, last = wanted.removeprefix("bytes=").partition("-")
            start = int(first) if first else max(0, stop - int(last))
            stop = min(stop, int(last) + 1) if first and last else stop
            if start >= stop:
                return self.error(416, "InvalidRange")
            status = 206
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        head = self.head(status, stop - start, headers)
        if self.method == "HEAD" or start == stop:
            self.wait()
            self.connection.sendall(head)
        elif random.random() < network.cut:
            store.count("cuts")
            self.send_range(head, file, start, (start + stop) // 2)
            self.connection.shutdown(socket.SHUT_RDWR)
        else:
            self.send_range(head, file, start, stop)

    def send_range(self, head: bytes, file: Path, start: int, stop: int) -> None:
        store = self.server
        with open(file, "rb", buffering=0) as source:
            while start < stop:
                size = min(SLICE, stop - start)
                self.due += size / (store.network.conn_mbps * 1e6)
                self.due = max(self.due, store.reserve_link(size))
                self.wait()
                if head:
                    self.connection.sendall(head, MORE)
                    head = b""
                sent = os.sendfile(self.connection.fileno(), source.fileno(), start, size)
                if not sent:
                    raise EOFError(f"{file} shrank while it was being sent")
                store.count("bytes", sent)
                start += sent

    def send_listing(self, bucket: Path, query: dict[str, str]) -> None:
        self.server.count("lists")
        prefix = query.get("prefix", "")
        delimiter = query.get("delimiter", "")
        token = bytes.fromhex(query.get("continuation-token", "")).decode()
        after = token or query.get("start-after") or query.get("marker", "")
        limit = min(PAGE, int(query.get("max-keys", PAGE)))
        spell = quote if query.get("encoding-type") == "url" else escape
        keys = self.server.keys(bucket, continuing=bool(after))
        at = max(bisect.bisect_left(keys, prefix), bisect.bisect_right(keys, after))
        entries: list[str] = []
        while at < len(keys) and keys[at].startswith(prefix) and len(entries) < limit:
            key = keys[at]
            if delimiter and (end := key.find(delimiter, len(prefix))) >= 0:
                folder = key[: end + len(delimiter)]
                entries.append(f"<CommonPrefixes><Prefix>{spell(folder)}</Prefix></CommonPrefixes>")
                at = bisect.bisect_left(keys, folder + "\U0010ffff")
                continue
            stat = os.stat(f"{bucket}/{key}")
            changed = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(stat.st_mtime))
            entries.append(
                f"<Contents><Key>{spell(key)}</Key><LastModified>{changed}</LastModified>"
                f"<ETag>{etag(stat)}</ETag><Size>{stat.st_size}</Size></Contents>"
            )
            at += 1
        more = at < len(keys) and keys[at].startswith(prefix)
        fields = {
            "Name": bucket.name,
            "Prefix": spell(prefix),
            "KeyCount": len(entries),
            "MaxKeys": limit,
            "IsTruncated": str(more).lower(),
        }
        if spell is quote:
            fields["EncodingType"] = "url"
        if more:
            fields["NextContinuationToken"] = keys[at - 1].encode().hex()
            fields["NextMarker"] = spell(keys[at - 1])
        body = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        self.reply(200, f"<ListBucketResult>{body}{''.join(entries)}</ListBucketResult>".encode())

    def error(self, status: int, code: str) -> None:
        self.server.count(f"status_{status}")
        self.reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())

    def reply(self, status: int, body: bytes, headers: dict[str, str] | None = None) -> None:
        self.wait()
        head = self.head(status, len(body), headers or {})
        self.connection.sendall(head if self.method == "HEAD" else head + body)

    def wait(self) -> None:
        time.sleep(max(0.0, self.due - time.monotonic()))

    @staticmethod
    def head(status: int, length: int, headers: dict[str, str]) -> bytes:
        lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}", f"Content-Length: {length}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return ("\r\n".join(lines) + "\r\n\r\n").encode()


@contextmanager
def serving(root: Path, **network: float) -> Iterator[str]:
    """Run the store in a process of its own, and give its URL."""
    command = [sys.executable, "-m", __name__, os.path.realpath(root), json.dumps(network)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def main(root: str, network: str) -> None:
    with Store(Path(root), Network(**json.loads(network))) as store, suppress(KeyboardInterrupt):
        print(f"http://127.0.0.1:{store.server_address[1]}", flush=True)
        store.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
