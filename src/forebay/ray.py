"""Ray clusters. Datasets and loaders go to Tune and Train as they are; this is for the rest."""

import os
from typing import TYPE_CHECKING, Any

from forebay._errors import UsageError
from forebay._settings import absolute_path
from forebay.integrations import cluster
from forebay.storage.places import URL

if TYPE_CHECKING:
    from forebay.dataset.dataset import Dataset

__all__ = ["share", "to_ray"]


def share(path: str | os.PathLike[str], *, port: int | None = None) -> str:
    """Serve a folder or archive from the node that has it, until this job ends.

    Every reader takes the URL that this returns, on every node. It holds a token: keep it private.
    Give a `port` where a firewall stands between the nodes.

        url = forebay.ray.share("/data/pets.zip")
        train = fb.read_images(f"{url}/train", transform=fb.RandomResizedCrop(224))
    """
    text = os.fspath(path).removeprefix("file://")
    if not text or URL.match(text):
        raise UsageError("share takes a local path. Every node can read a URL as it is.")
    return cluster.share(absolute_path(text), port)


def to_ray(dataset: "Dataset", *, tasks: int | None = None) -> Any:
    """A lazy `ray.data.Dataset` of the same samples, read by `tasks` tasks: by default two a CPU.

    trainer = TorchTrainer(loop, datasets={"train": forebay.ray.to_ray(ds)})
    """
    from forebay._errors import whole_number
    from forebay.dataset.readers.files import from_sequence
    from forebay.integrations import ray_data

    parts = None if tasks is None else whole_number(tasks, "tasks")
    return ray_data.to_ray(from_sequence(dataset), parts)
