"""`forebay serve` and `forebay mount`."""

import hmac
import os
import secrets
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import platformdirs
import typer

from forebay._errors import UsageError
from forebay._settings import absolute_path
from forebay.cli.options import StorageOptions, pairs

PORT = 7341
SHORTEST_TOKEN = 16
KEY_FILE = "serve-key-v1"


def serve(
    path: Annotated[str, typer.Argument(help="A folder, an archive or one file.")],
    host: Annotated[
        str, typer.Option(help="The address to listen on: 0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 picks a free one.", min=0, max=65535)] = PORT,
    token: Annotated[
        str | None,
        typer.Option(envvar="FOREBAY_TOKEN", help="By default, one that is kept for this path."),
    ] = None,
) -> None:
    """Serve files read-only, at a URL that every reader takes.

    The URL, which holds the token, is all that goes to standard output.

    \b
    forebay serve photos.zip
    forebay serve /data/pets --host 0.0.0.0
    """
    import asyncio
    import socket

    from forebay.share.root import Root
    from forebay.share.server import Server, listen
    from forebay.storage.shares import TOKEN, ShareAddress, join_port

    root = Root(absolute_path(path))
    if token is None:
        token = hmac.digest(_key(), os.fsencode(root.real), "sha256")[:16].hex()
    elif len(token) < SHORTEST_TOKEN or not TOKEN.fullmatch(token):
        raise UsageError(
            f"a token is {SHORTEST_TOKEN} or more letters, digits, - and _. Leave it out to have "
            "one made."
        )
    listener = listen(host, port)
    name = socket.gethostname() if host in ("", "0.0.0.0", "::") else host
    server = join_port(name, listener.getsockname()[1])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        typer.echo(f"Serving {root.real} read-only on {server} until Ctrl-C. Its URL:", err=True)
        typer.echo(os.fsencode(ShareAddress(server, token).url(root.name)))
        asyncio.run(Server(root, token).run(listener))


def mount(
    source: Annotated[str, typer.Argument(help="A bucket's folder, a share or an archive.")],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="An empty folder, or a new one.")],
    storage_option: StorageOptions = None,
) -> None:
    """Show a bucket, a share or an archive as a read-only folder.

    \b
    forebay mount s3://pets/train pets
    forebay mount photos.zip photos
    """
    from forebay.share import mount as mounting

    def announce(files: int) -> None:
        typer.echo(f"{files:,} files are in {folder} until Ctrl-C.", err=True)

    mounting.mount(source, folder, pairs(storage_option, "--storage-option"), announce)


def _key() -> bytes:
    """This user's secret key, kept so that a restarted server accepts the URL it gave before."""
    path = Path(platformdirs.user_config_dir("forebay"), KEY_FILE)
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent) as new, suppress(FileExistsError):
                new.write(secrets.token_bytes(32))
                new.flush()
                os.link(new.name, path)  # Of two servers that start together, one wins.
        if len(key := path.read_bytes()) == 32:
            return key
        problem = "it is damaged"
    except OSError as error:
        problem = str(error.strerror)
    raise UsageError(f"cannot keep a key in {path}: {problem}. Delete it, or set FOREBAY_TOKEN.")
