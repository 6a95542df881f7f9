import errno
import io
import mmap
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from PIL import Image

from tests.servers import FILES, ODD_FILES, write
from tests.share.helpers import FOREBAY, refusal, serving, write_zip

needs_fuse = pytest.mark.skipif(
    not (shutil.which("fusermount3") and os.access("/dev/fuse", os.R_OK | os.W_OK)),
    reason="FUSE is not installed, or closed to this user",
)


@contextmanager
def mounted(source, folder):
    command = [*FOREBAY, "mount", str(source), str(folder)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            while "files are in" not in (line := process.stderr.readline()):
                assert line, said
                said.append(line)
            process.said = "".join(said)
            yield process
        finally:
            process.terminate()


def tree(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def is_mounted(folder):
    with open("/proc/self/mounts") as mounts:
        return f" {folder} " in mounts.read()


@needs_fuse
def test_a_mounted_bucket_is_a_read_only_folder_filled_from_the_cache(store, tmp_path):
    files = FILES | ODD_FILES | {"big.bin": random.Random(0).randbytes(9_500_000)}
    write(store.root / "bucket", files)
    for _ in range(2):
        with mounted("s3://bucket", folder := tmp_path / "new"):
            with open(folder / "big.bin", "rb") as file:
                with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
                    assert mapped[5_000_000:5_000_100] == files["big.bin"][5_000_000:5_000_100]
                assert file.read() == files["big.bin"]
            assert tree(folder) == files
            assert not (folder / "nothing").exists()
            for change in (lambda: (folder / "a.txt").write_text(""), (folder / "a.txt").unlink):
                with pytest.raises(OSError) as caught:
                    change()
                assert caught.value.errno == errno.EROFS
        assert not is_mounted(folder)
        assert store.count("bytes") == sum(map(len, files.values()))


@needs_fuse
def test_an_unchanged_image_folder_runs_on_a_shared_archive(tmp_path):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import PILToTensor

    files = {}
    for number in range(12):
        Image.new("RGB", (8, 8), (number,) * 3).save(png := io.BytesIO(), "PNG")
        files[f"{'ab'[number // 6]}/{number:02}.png"] = png.getvalue()
    with (
        serving(write_zip(tmp_path / "pets.zip", files)) as share,
        mounted(share.url, tmp_path / "pets"),
    ):
        loader = DataLoader(ImageFolder(tmp_path / "pets", PILToTensor()), 1, num_workers=2)
        found = [(int(image.max()), int(label)) for image, label in loader]
    assert found == [(number, number // 6) for number in range(12)]


@needs_fuse
def test_a_file_that_changed_is_an_error_that_the_mount_explains(store, tmp_path):
    write(store.root / "bucket", {"a": b"old"})
    with mounted("s3://bucket", tmp_path) as process:
        write(store.root / "bucket", {"a": b"new"})
        with pytest.raises(OSError) as caught:
            (tmp_path / "a").read_bytes()
        assert caught.value.errno == errno.EIO
        assert "s3://bucket/a: the file has changed" in process.stderr.readline()


@needs_fuse
def test_no_file_is_left_out_of_a_mount(tmp_path):
    with mounted(write_zip(tmp_path / "x.zip", {"a//b": b"b"}), tmp_path / "x"):
        assert tree(tmp_path / "x") == {"a/b": b"b"}
    clash = write_zip(tmp_path / "y.zip", {"a": b"file", "a/b": b"under a file"})
    assert "y.zip/a/b: no folder can hold" in refusal("mount", clash, tmp_path / "y")


@needs_fuse
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_however_it_ends_the_folder_can_be_mounted_again(tmp_path, how):
    archive = write_zip(tmp_path / "x.zip", {"a": b"file", "c": b"c"})
    with mounted(archive, folder := tmp_path / "x") as process:
        assert tree(folder) == {"a": b"file", "c": b"c"}
        process.send_signal(how)
        assert process.wait() == (0 if how == signal.SIGINT else -how)
    with mounted(archive, folder):
        assert tree(folder) == {"a": b"file", "c": b"c"}
    assert not is_mounted(folder) and os.listdir(folder) == []


@needs_fuse
def test_a_dead_mount_is_cleared(tmp_path):
    (folder := tmp_path / "x").mkdir()
    dies = "class Dies:\n use_ns = True\n def init(self, path): os._exit(0)"
    script = f"import os, sys, mfusepy\n{dies}\nmfusepy.FUSE(Dies(), sys.argv[1], foreground=True)"
    subprocess.run([sys.executable, "-c", script, folder], check=True, timeout=60)
    assert is_mounted(folder)
    with mounted(write_zip(tmp_path / "x.zip", {"a": b"file"}), folder):
        assert tree(folder) == {"a": b"file"}
    assert not is_mounted(folder)


@needs_fuse
def test_a_mount_never_hides_files(tmp_path):
    assert "not empty" in refusal("mount", write_zip(tmp_path / "x.zip", FILES), tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="the library is chosen otherwise")
def test_missing_fuse_names_what_to_install(tmp_path):
    message = refusal("mount", tmp_path, tmp_path / "x", FUSE_LIBRARY_NAME="none-such")
    assert "apt-get install fuse3" in message and "fb.local_path" in message
