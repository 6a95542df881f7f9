"""The peers' environments. They conflict, so each gets a venv of its own under `.peers/`.

Each also sees the main environment's packages, after its own, so that every contender runs the
same torch, torchvision, NumPy and Pillow. pip compiles what it installs to bytecode; the main
environment is compiled here, since an installer that skips this slows every process's start.
To upgrade a peer, delete its folder.
"""

from __future__ import annotations

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from benchmarks.model import PROJECT

# pip's arguments for each peer. The last is the package whose version is reported.
RECIPES = {
    "webdataset": ["webdataset"],
    "litdata": ["s3fs", "zstd", "uvloop", "litdata"],  # it uses uvloop where it finds it
    "dali": ["--only-binary", ":all:", "nvidia-dali-cuda130"],  # runs with no GPU too
    "huggingface": ["datasets"],
    "tokenizers": ["tokenizers>=1", "tokenizers"],  # transformers keeps the main one at 0.x
    "turboloader": ["turboloader"],
    "spdl": ["spdl"],
    "mosaicml": ["mosaicml-streaming"],
    # It compiles, against Debian's libopencv-dev, libturbojpeg0-dev and pkg-config.
    "ffcv": ["numba", "opencv-python-headless", "ffcv"],
}


def site_packages(peer: str) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": PROJECT / ".peers" / peer}))


def python(peer: str | None) -> Path:
    """Give the interpreter that has this peer, installing it first if it is missing."""
    if peer is None:
        return Path(sys.executable)
    home = PROJECT / ".peers" / peer
    interpreter, receipt = home / "bin" / "python", home / "installed"
    shared = sysconfig.get_path("purelib")
    wanted = f"{shared} {' '.join(RECIPES[peer])}\n"
    if not receipt.exists() or receipt.read_text() != wanted:
        print(f"installing {peer} in {home}", file=sys.stderr)
        venv.create(home, clear=True, symlinks=True, with_pip=True)
        (site_packages(peer) / "shared.pth").write_text(shared + "\n")
        install = [interpreter, "-m", "pip", "install", "--quiet", "--compile", *RECIPES[peer]]
        if subprocess.run(install, stdout=sys.stderr).returncode:
            raise SystemExit(
                f"Cannot install {peer}. To run without it, name other rows in --only."
            )
        # Some packages ship files that are not meant to compile, so failures are ignored.
        subprocess.run([interpreter, "-m", "compileall", "-qq", shared], capture_output=True)
        receipt.write_text(wanted)
    return interpreter


def version(peer: str) -> str:
    package = RECIPES[peer][-1]
    # pip installs nothing that the main environment already has.
    path = [str(site_packages(peer)), sysconfig.get_path("purelib")]
    found = next(iter(metadata.distributions(name=package, path=path)))
    return f"{package} {found.version}"
