"""Run things on the nodes of a Ray cluster: a share's server, or parts of a command's work."""

import asyncio
import os
import secrets
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from forebay._errors import ForebayError, SourceError
from forebay._extras import require
from forebay._process import ray_node
from forebay.storage.shares import ShareAddress, join_port

T = TypeVar("T")

PARTS_PER_CPU = 2  # So that one slow part does not leave the other CPUs idle for long.

# A Ray actor lasts as long as its handle.
_shares: dict[tuple[str, str, int | None], tuple[str, Any]] = {}
_sharing = threading.Lock()


def connect(purpose: str, address: str | None = None) -> Any:
    """The `ray` module, connected to a cluster."""
    ray = require("ray", "ray", purpose)
    if not ray.is_initialized():
        try:
            ray.init(address=address)
        except ConnectionError:
            raise ForebayError(
                f"{purpose} found no running Ray cluster. Run it on one of the cluster's nodes, "
                "or set RAY_ADDRESS."
            ) from None
    return ray


def part_count(ray: Any) -> int:
    return PARTS_PER_CPU * max(1, int(ray.cluster_resources().get("CPU", 0)))


def spread(work: Callable[[int, int], T]) -> list[T]:
    """The results of `work(part, parts)` for every part, each run wherever Ray has a CPU."""
    ray = connect("--ray", "auto")
    parts = part_count(ray)
    task = ray.remote(_call).options(scheduling_strategy="SPREAD")
    return _results(ray, [task.remote(work, part, parts) for part in range(parts)])


def on_every_node(work: Callable[[], T]) -> dict[str, T]:
    """The result of `work()` on each node that has CPUs, and so may train, by the node's name."""
    ray = connect("--ray", "auto")
    nodes = [node for node in _nodes(ray) if node["Resources"].get("CPU")] or _nodes(ray)
    results = _results(ray, [_pinned(ray, _call, node["NodeID"]).remote(work) for node in nodes])
    names = [f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})" for node in nodes]
    return dict(zip(names, results, strict=True))


def share(path: str, port: int | None) -> str:
    """The URL of a share of `path`. Its server is started once for each Ray job."""
    ray = connect("forebay.ray.share")
    context = ray.get_runtime_context()
    # A job's id alone starts again from 1 in each new cluster.
    key = f"{_nodes(ray)[0]['NodeID']} {context.get_job_id()}", path, port
    with _sharing:
        if key not in _shares:
            _shares[key] = _start(ray, path, port)
        return _shares[key][0]


def _start(ray: Any, path: str, port: int | None) -> tuple[str, Any]:
    if (node := ray_node()) and os.path.exists(path):
        host, port = _free_port(port)
    else:
        node = _node_with(ray, path)
        ((host, port),) = _results(ray, [_pinned(ray, _free_port, node).remote(port)])
    # Fixed here, so that a server that Ray starts again answers at the same URL.
    token = secrets.token_hex(16)
    actor = _pinned(ray, ShareServer, node, max_restarts=-1).remote(path, host, port, token)
    _results(ray, [actor.check.remote()])
    parent, name = os.path.split(path)
    address = ShareAddress(join_port(host, port), token, parent=parent.rstrip("/"))
    return address.url(name, node), actor


class ShareServer:
    """The Ray actor that serves a share. It takes no calls after `check`, so it needs no CPU."""

    def __init__(self, path: str, host: str, port: int, token: str) -> None:
        from forebay.share.root import Root
        from forebay.share.server import Server, listen

        self._error: SourceError | None = None
        try:
            serving = Server(Root(path), token).run(listen(host, port))
        except SourceError as error:
            self._error = error  # Raised here, it would reach the user as a dead actor.
        else:
            threading.Thread(target=asyncio.run, args=[serving], daemon=True).start()

    def check(self) -> None:
        if self._error is not None:
            raise self._error


def _free_port(port: int | None) -> tuple[str, int]:
    import socket

    import ray

    host = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, port or probe.getsockname()[1]


def _node_with(ray: Any, path: str) -> str:
    nodes = [node["NodeID"] for node in _nodes(ray)]
    asked = [_pinned(ray, _call, node).remote(os.path.exists, path) for node in nodes]
    for node, answer in zip(nodes, asked, strict=True):
        if ray.get(answer):
            return str(node)
    raise SourceError(f"cannot share {path}: no node of the Ray cluster has it. Check the path.")


def _nodes(ray: Any) -> list[dict[str, Any]]:
    """The living nodes, with the head first."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    return sorted(alive, key=lambda node: "node:__internal_head__" not in node["Resources"])


def _pinned(ray: Any, work: Any, node: str, **options: Any) -> Any:
    """`work` as a task or an actor on that node. It reserves no CPU: trials may hold them all."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    where = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(work).options(num_cpus=0, scheduling_strategy=where, **options)


def _call(work: Callable[..., T], *arguments: Any) -> T:
    return work(*arguments)


def _results(ray: Any, futures: list[Any]) -> list[Any]:
    """Wait for Ray's tasks, and raise a Forebay error from one of them as itself."""
    try:
        return list(ray.get(futures))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ForebayError):
            raise error.cause from None
        raise
