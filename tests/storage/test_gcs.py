"""The GCS client against MinIO, which speaks the same XML API, and sign-in against mocks."""

import gzip
import json
import os
from urllib.parse import parse_qs

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.servers import FILES, ODD_FILES, failure, read, write


@pytest.fixture
def private(store, serve, monkeypatch):
    """Make gs://bucket hold FILES, for the bearer of the token "good" alone."""
    write(store.root / "bucket", FILES)

    def google(request):
        if request.headers["Authorization"] == "Bearer good":
            return request.forward(store.url)
        request.refuse(401, "AuthenticationRequired")

    monkeypatch.setenv("GOOGLE_BASE_URL", serve(google))


@pytest.fixture
def token_url(serve):
    def exchange(request):
        form = parse_qs(request.body.decode())
        if "assertion" in form or form.get("subject_token") == ["proof"]:
            return request.reply({"access_token": "good", "expires_in": 3600})
        request.reply({"error": "invalid_grant"}, 400)

    return serve(exchange)


@pytest.mark.parametrize("variable", ["STORAGE_EMULATOR_HOST", "GOOGLE_BASE_URL"])
def test_a_public_bucket_needs_only_an_endpoint(minio, monkeypatch, variable):
    monkeypatch.setenv(variable, minio.url)
    assert read(f"gs://{minio.bucket(FILES | ODD_FILES, public=True)}") == FILES | ODD_FILES


def test_the_emulator_host_needs_no_scheme(minio, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", minio.url.removeprefix("http://"))
    assert read(f"gcs://{minio.bucket(FILES, public=True)}/a.txt") == {"a.txt": b"first"}


def test_options_beat_the_environment(minio, monkeypatch, tmp_path):
    write(tmp_path, {"key.json": json.dumps({"type": "external_account"})})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", "http://127.0.0.1:9")
    url = f"gs://{minio.bucket(FILES, public=True)}"
    assert read(url, endpoint_url=minio.url, token="anon") == FILES


def test_a_private_bucket_says_how_to_sign_in(minio):
    url = f"gs://{minio.bucket(FILES)}"
    message = failure(url, endpoint_url=minio.url)
    assert url in message and "no credentials" in message and "gcloud auth" in message


def test_a_missing_bucket_is_named(store):
    assert "gs://nothing" in (message := failure("gs://nothing/data"))
    assert "bucket does not exist" in message


def test_a_bearer_token_is_sent_and_never_shown(private):
    assert read("gs://bucket", bearer_token="good") == FILES
    assert "hunter2" not in failure("gs://bucket", bearer_token="hunter2")


def test_a_service_account_key_signs_in(private, token_url, tmp_path, monkeypatch):
    pem = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    key = {"type": "service_account", "client_email": "reader@test", "token_uri": token_url}
    key |= {"private_key": pem.decode(), "private_key_id": "1"}
    assert read("gs://bucket", token=key) == FILES
    write(tmp_path, {"key.json": json.dumps(key)})
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    assert read("gs://bucket") == FILES


def test_gclouds_default_credentials_may_be_a_federated_identity(private, token_url, home):
    key = {
        "type": "external_account",
        "audience": "pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": token_url,
        "credential_source": {"file": str(home / "proof")},
    }
    default = ".config/gcloud/application_default_credentials.json"
    write(home, {default: json.dumps(key), "proof": "proof"})
    assert read("gs://bucket") == FILES
    write(home, {"proof": "revoked"})
    assert "signing in failed" in failure("gs://bucket")


def test_the_account_of_the_gcloud_tool_is_used(private, home, monkeypatch):
    write(home, {".config/gcloud/credentials.db": "", "bin/gcloud": "#!/bin/sh\necho good\n"})
    (home / "bin/gcloud").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin{os.pathsep}{os.environ['PATH']}")
    assert read("gs://bucket") == FILES


def test_a_machines_service_account_is_used(private, serve, monkeypatch):
    metadata = serve(lambda request: request.reply({"access_token": "good", "expires_in": 3600}))
    monkeypatch.setenv("GCE_METADATA_HOST", metadata.removeprefix("http://"))
    monkeypatch.setenv("NO_GCE_CHECK", "false")
    assert read("gs://bucket") == FILES


def test_a_missing_key_file_is_named(private, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/nowhere/key.json")
    assert "/nowhere/key.json" in failure("gs://bucket")


def test_files_are_asked_for_as_stored_so_that_sizes_and_ranges_hold(store, serve):
    write(store.root / "bucket", FILES)

    def google(request):
        if ("gzip" in request.headers.get("Accept-Encoding", "")) != ("list-type" in request.path):
            return request.forward(store.url)
        request.reply(b"unpacked on the fly", headers={"Content-Length": None})

    assert read("gs://bucket", endpoint_url=serve(google)) == FILES


def grant_token(request):
    """As Google does, pack the reply for a client that accepts that."""
    body = json.dumps({"access_token": "good", "expires_in": 3600}).encode()
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        return request.reply(gzip.compress(body), headers={"Content-Encoding": "gzip"})
    request.reply(body)


def test_a_metadata_service_that_packs_its_replies_signs_in(private, serve, monkeypatch):
    def metadata(request):
        if request.headers["Metadata-Flavor"] == "Google":
            return grant_token(request)
        request.reply(b"", 403)

    monkeypatch.setenv("GCE_METADATA_HOST", serve(metadata).removeprefix("http://"))
    monkeypatch.setenv("NO_GCE_CHECK", "false")
    assert read("gs://bucket") == FILES
    assert read("gs://bucket/a.txt") == {"a.txt": b"first"}


def test_a_users_login_signs_in(private, serve, home):
    forms = []

    def login_server(request):
        forms.append(parse_qs(request.body.decode()))
        if forms[-1]["refresh_token"] == ["valid"]:
            return grant_token(request)
        request.reply({"error": "invalid_grant"}, 400)

    login = {"type": "authorized_user", "client_id": "id", "client_secret": "secret"}
    login |= {"refresh_token": "valid", "token_uri": serve(login_server)}
    write(home, {".config/gcloud/application_default_credentials.json": json.dumps(login)})
    assert read("gs://bucket") == FILES
    assert forms[0]["grant_type"] == ["refresh_token"]
    message = failure("gs://bucket", token=login | {"refresh_token": "hunter2"})
    assert "signing in failed" in message and "hunter2" not in message
