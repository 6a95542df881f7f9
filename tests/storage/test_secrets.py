"""No password, key or signature is shown or stored, however the URL was typed."""

import base64
import traceback
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from azure.storage.blob import generate_container_sas

import forebay as fb
from forebay.cli.main import main
from tests.servers import AZURE_ACCOUNT, AZURE_KEY, FILES, KEY, SECRET, failure, read, write

PASSWORDS = [
    f"hunter{mark}sesame" for mark in ("", "/", "@", "#", "?", "+", ":", "/x@", "?x=", " ")
]
WITH_PASSWORD = [
    *("http://me:{secret}@{host}/site/no", "htp://me:{secret}@{host}/site/no"),
    *("s3://ID:{secret}@site/no", "s3://ID:{secret}@none", "s3:///ID:{secret}@site/no"),
    *("gs://ID:{secret}@site/no", "abfs://site:{secret}@{host}/no"),
    *("me:{secret}@{host}/site/no", "http//me:{secret}@{host}/no"),
    *("forebay://home:{secret}@{host}/no", "simplecache::http://me:{secret}@{host}/no"),
]
WITH_TOKEN = [
    *("http://{host}/site/no?X-Amz-Signature={secret}", "http://{host}?token={secret}"),
    *("http://{host}/site/no#access_token={secret}", "http://{host}/site/no&sig={secret}"),
    *("s3://site/no?X-Amz-Date=1&X-Amz-Signature={secret}", "s3://site?token={secret}"),
    *("gs://site/no?X-Goog-Signature={secret}", "az://site/no?sv=1&sig={secret}"),
    *("{host}/site/no?t={secret}", "htps://{host}/no?t={secret}", "{secret}@{host}/no"),
    *("s3://{secret}@site/no", "http://{secret}@{host}/site/no", "forbay://{secret}@{host}/no"),
    *("s3://ID:{secret}/no", "http://me:{secret}/no"),
    "AccountName=lab;AccountKey={secret}",
    "http://{host}/site/no?sig={secret}" + "x" * 300,
]
SLIPS = {
    "none": str,
    "spaces": " {} \n".format,
    "quotes": '"{}"'.format,
    "upper case": lambda url: url.replace("http:", "HTTP:").replace("s3:", "S3:"),
    "Path": Path,
    "absolute Path": lambda url: Path(url).absolute(),
}


def shown(source):
    """The errors of every way to read a source, with their causes, and the dataset's repr."""
    texts = [repr(fb.read_files(source))]
    for use in (lambda: list(fb.read_files(source)), lambda: fb.local_path(source)):
        with pytest.raises(fb.SourceError) as caught:
            use()
        texts += traceback.format_exception(caught.value, limit=0)
    return "".join(texts)


@pytest.mark.parametrize("slip", SLIPS)
def test_no_error_or_repr_shows_a_secret(store, slip, capfd):
    write(store.root, {"site/a": "a"})
    host = store.url.removeprefix("http://")
    urls = [form.format(host=host, secret=each) for form in WITH_PASSWORD for each in PASSWORDS]
    urls += [form.format(host=host, secret="hunter+sesame") for form in WITH_TOKEN]
    texts = [shown(SLIPS[slip](url)) for url in urls] + list(capfd.readouterr())
    assert [text for text in texts if "hunter" in text or "sesame" in text] == []


@pytest.mark.parametrize("slip", ["none", "spaces", "quotes", "upper case", "Path"])
@pytest.mark.parametrize("password", ["a/b", "a@b", "a#b", "a?b", "a+b"])
def test_a_url_with_one_reading_is_read_in_spite_of_a_slip(serve, slip, password):
    basic = "Basic " + base64.b64encode(f"me:{password}".encode()).decode()
    url = serve(lambda ask: ask.reply("a", 200 if ask.headers["Authorization"] == basic else 401))
    source = url.replace("://", f"://me:{password}@") + "/a.txt?sig=1#token=2"
    assert read(SLIPS[slip](source)) == {"a.txt": b"a"}


@pytest.mark.parametrize("login", ["me:123/hunter", "me:a@hunter/sesame", "me:a@b.hunter/sesame"])
def test_a_password_that_may_be_a_host_and_a_path_is_not_shown(login):
    assert repr(fb.read_files(f"https://{login}@host/a")) == "<Dataset files('https://...@host/a')>"


def test_names_that_look_like_secrets_are_read_and_named(store, tmp_path, monkeypatch):
    files = {"icon@2x.png": b"1", "10:30@lab/a": b"2", "get?key=1": b"3", "s3:/b/c": b"4"}
    write(tmp_path, files)
    write(store.root / "site", files)
    monkeypatch.chdir(tmp_path)
    for name, data in files.items():
        assert list(read(name).values()) == list(read(f"s3://site/{name}").values()) == [data]
        assert name in repr(fb.read_files(name))
    for folder in (tmp_path, "s3://site", f"{store.url}/site"):
        assert f"{folder}/no@2x.png" in failure(f"{folder}/no@2x.png")


def test_keys_in_an_s3_url_sign_in_and_are_not_stored(minio, cache_dir):
    url = f"s3://{KEY}:{SECRET}@{minio.bucket(FILES)}"
    assert read(url, endpoint_url=minio.url) == FILES
    stored = [path.read_bytes() for path in cache_dir.rglob("*") if path.is_file()]
    assert stored and not any(SECRET.encode() in data for data in stored)


def test_a_signature_on_an_azure_url_signs_in(azurite):
    container = azurite.container(FILES)
    expiry = datetime.now(UTC) + timedelta(hours=1)
    signature = generate_container_sas(
        AZURE_ACCOUNT, container, AZURE_KEY, permission="rl", expiry=expiry
    )
    for path, files in (("", FILES), ("/a.txt", {"a.txt": b"first"})):
        assert read(f"az://{container}{path}?{signature}", endpoint=azurite.endpoint) == files


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("gs", {"token": "hunter2"}),
        ("gs", {"bearer_token": "hunter2\nx"}),
        ("s3", {"key": "a", "secret": "b", "token": "hunter2\nx"}),
        ("s3", {"proxy_url": "http://me:hunter2@[no"}),
        ("s3", {"endpoint_url": "http://me:hunter2@127.0.0.1:9"}),
        ("az", {"connection_string": "hunter2"}),
        ("http", {"headers": {"Authorization": "Bearer hunter2\nx"}}),
        ("http", {"headers": "hunter2"}),
    ],
)
def test_a_malformed_option_is_not_shown(store, scheme, options, capfd):
    root = f"{store.url}/site" if scheme == "http" else f"{scheme}://site"
    message = failure(f"{root}/no", **options)
    assert "hunter2" not in message + "".join(capfd.readouterr())


def test_a_source_of_bytes_is_not_shown():
    with pytest.raises(fb.SourceError, match="not a bytes object"):
        fb.read_files([b"http://me:hunter2@host/a"])


def test_no_command_shows_a_secret(store, capsys):
    write(store.root, {"site/a.csv": "a\n1\n"})
    url = f"{store.url}/site/a.csv?sig=hunter2".replace("://", "://me:hunter2@")
    commands = [["inspect", url], ["inspect", str(Path(url))], ["warm", url], ["cache"]]
    commands += [[url], ["cache", url, url], ["serve", url], ["cache", "--clear", f"x{url}"]]
    assert [main(command) for command in commands] == [0, 0, 0, 0, 2, 2, 1, 1]
    assert "hunter2" not in "".join(capsys.readouterr())
