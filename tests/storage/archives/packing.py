"""Archives as the usual tools write them."""

import io
import random
import tarfile
import zipfile
from unittest import mock

import pyarrow as pa

ZIPS = ["stored.zip", "deflated.zip", "zip64.zip", "streamed.zip"]
TARS = ["pax.tar", "gnu.tar", "a.tar.gz", "a.tgz", "a.tar.bz2", "a.tar.xz", "a.tar.zst"]
KINDS = ["stored.zip", "deflated.zip", "pax.tar", "a.tar.gz"]  # One for each way to reach a member.


class Pipe(io.BytesIO):
    """It cannot seek, so a zip's sizes come after its data."""

    def seek(self, *_):
        raise OSError


def pack(path, members):
    """The file's name picks the kind. A member is (name, bytes or text), or a `TarInfo`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    members = list(members.items() if isinstance(members, dict) else members)
    path.write_bytes((_zip if path.suffix == ".zip" else _tar)(path.name, members))
    return path


def _zip(kind, members):
    stream = Pipe() if kind == "streamed.zip" else io.BytesIO()
    method = zipfile.ZIP_STORED if kind == "stored.zip" else zipfile.ZIP_DEFLATED
    with (
        mock.patch("zipfile.ZIP64_LIMIT", 100 if kind == "zip64.zip" else zipfile.ZIP64_LIMIT),
        zipfile.ZipFile(stream, "w", method, compresslevel=1) as archive,
    ):
        for name, data in members:
            with archive.open(name, "w", force_zip64=kind == "zip64.zip") as member:
                member.write(data.encode() if isinstance(data, str) else data)
    return stream.getvalue()


def _tar(kind, members):
    ending = kind.rpartition(".")[2].replace("tgz", "gz")
    mode = f"w:{ending}" if ending in ("gz", "bz2", "xz") else "w"
    format = tarfile.GNU_FORMAT if kind == "gnu.tar" else tarfile.PAX_FORMAT
    level = {"gz": {"compresslevel": 1}, "xz": {"preset": 0}}.get(ending, {})
    with tarfile.open(None, mode, stream := io.BytesIO(), format=format, **level) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            info, data = tarfile.TarInfo(member[0]), member[1]
            data = data.encode() if isinstance(data, str) else data
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    whole = stream.getvalue()
    return pa.compress(whole, "zstd", asbytes=True) if ending == "zst" else whole


def link(name, target, kind=tarfile.LNKTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)
