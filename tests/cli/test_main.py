import json
import os
import subprocess
import sys
import termios

import pytest

from forebay.cli.main import app
from tests.cli.data import photos
from tests.servers import write

COMMAND = [sys.executable, "-m", "forebay.cli.main"]


@pytest.mark.parametrize("command", [each.callback.__name__ for each in app.registered_commands])
def test_every_command_is_listed_and_has_an_example_in_its_help(forebay, command):
    assert f"  {command} " in forebay().out
    ran = forebay(command, "--help")
    assert ran.status == 0
    assert f"\n  forebay {command}" in ran.out


def test_help_imports_no_heavy_library():
    code = "import sys; from forebay.cli.main import main; main(['--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "typer" in loaded
    assert not {"numpy", "pyarrow", "torch", "ray", "PIL", "obstore"} & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("inspect missing", 1, "missing"),
        ("doctor missing", 1, "missing"),
        ("warm missing", 1, "missing"),
        ("cache --clear missing", 1, "no dataset at"),
        ("inspect data -o colour=red", 1, "no option 'colour'"),
        ("inspect data -o mode=pink", 1, "pink"),
        ("inspect data --label size", 1, "no column: 'size'"),
        ("inspect data --format parquet", 1, "data"),
        ("inspect data -o mode", 2, "NAME=VALUE"),
        ("inspect data --format excel", 2, "excel"),
        ("inspect", 2, "SOURCE"),
        ("demo --epochs 0", 2, "--epochs"),
        ("inspekt", 2, "inspekt"),
    ],
)
def test_a_mistake_is_one_line_and_a_status(
    forebay, tmp_path, monkeypatch, arguments, status, words
):
    photos(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    ran = forebay(*arguments.split())
    assert (ran.status, ran.out, ran.err.count("\n")) == (status, "", 1)
    assert ran.err.startswith("Error: ")
    assert words in ran.err


def test_a_bad_setting_is_named(forebay, monkeypatch):
    monkeypatch.setenv("FOREBAY_CACHE_LIMIT", "plenty")
    ran = forebay("cache")
    assert (ran.status, ran.err.count("\n")) == (1, 1)
    assert "FOREBAY_CACHE_LIMIT" in ran.err


def test_a_progress_bar_is_drawn_on_a_terminal_only(store):
    write(store.root, {f"b/{number}.bin": b"x" for number in range(4)})
    store.set(latency_ms=1100, jitter=0)
    command = [*COMMAND, "warm", "s3://b/{0..3}.bin", "--format", "files", "--json"]
    ours, theirs = os.openpty()
    other = os.environ | {"FOREBAY_CACHE_DIR": str(store.root / "cache")}
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=other) as on_terminal,
        open(ours, "rb", buffering=0) as terminal,
    ):
        termios.tcsetwinsize(theirs, (24, 80))
        piped = subprocess.run(command, capture_output=True, check=True)
        assert json.load(on_terminal.stdout)["files"] == json.loads(piped.stdout)["files"] == 4
        os.write(theirs, b".")
        assert b"100%|" in terminal.read(65536)
    os.close(theirs)
    assert b"%|" not in piped.stderr


def test_the_demo_learns_from_one_download_and_leaves_nothing(tmp_path, home, cache_dir):
    """With torch as its only extra, and whatever the user's own cloud settings are."""
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['boto3', 'botocore', 'torchvision']));"
        "from forebay.cli.main import main; sys.exit(main())"
    )
    env = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    env |= {"TMPDIR": str(tmp_path), "AWS_PROFILE": "work", "http_proxy": "http://127.0.0.1:9"}
    before = sorted(home.rglob("*"))
    arguments = ["demo", "--images", "256", "--epochs", "3", "--json"]
    out = subprocess.check_output([sys.executable, "-c", code, *arguments], env=env)
    first, _, last = epochs = json.loads(out)["epochs"]
    assert last["loss"] < first["loss"] / 2
    assert first["requests"] >= 256
    assert [epoch["requests"] for epoch in epochs[1:]] == [0, 0]
    assert all(0 < epoch["wait_seconds"] < epoch["seconds"] for epoch in epochs)
    assert not [*tmp_path.glob("forebay*"), *cache_dir.iterdir()]
    assert sorted(home.rglob("*")) == before
