"""Azure against Azurite, which checks signatures, and token sign-in against mocks."""

import base64
import json
import os
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from azure.storage.blob import generate_container_sas

import forebay as fb
from tests.servers import AZURE_ACCOUNT, AZURE_KEY, FILES, ODD_FILES, failure, load, read, write


@pytest.fixture(scope="module")
def container(azurite):
    return azurite.container({f"data/{name}": body for name, body in FILES.items()})


@pytest.fixture
def url(container):
    return f"az://{container}/data"


@pytest.fixture
def needs_token(azurite, serve, monkeypatch):
    """The URL of FILES, for the bearer of the token "good". Azurite takes tokens only over TLS."""

    def azure(request):
        if request.headers["Authorization"] != "Bearer good":
            return request.refuse(404, "ResourceNotFound")
        del request.headers["Authorization"]
        request.forward(azurite.url)

    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"{serve(azure)}/{AZURE_ACCOUNT}")
    return f"az://{azurite.container(FILES, public=True)}"


def test_a_connection_string_is_enough(azurite, url, monkeypatch):
    assert read(url, connection_string=azurite.connection_string) == FILES
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string)
    assert read(url) == FILES
    assert read(f"{url}/a.txt") == {"a.txt": b"first"}


@pytest.mark.parametrize("names", [("ACCOUNT", "KEY"), ("ACCOUNT_NAME", "ACCOUNT_KEY")])
def test_the_emulator_variables_are_enough(azurite, url, monkeypatch, names):
    monkeypatch.setenv("AZURE_STORAGE_USE_EMULATOR", "true")
    monkeypatch.setenv("AZURITE_BLOB_STORAGE_URL", azurite.url)
    monkeypatch.setenv(f"AZURE_STORAGE_{names[0]}", AZURE_ACCOUNT)
    monkeypatch.setenv(f"AZURE_STORAGE_{names[1]}", AZURE_KEY)
    assert read(url) == FILES


def test_the_account_in_a_url_and_the_options_beat_the_environment(azurite, container, monkeypatch):
    other = "AccountName=other;AccountKey=b3RoZXI=;BlobEndpoint=http://127.0.0.1:9/other"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", other)
    url = f"abfss://{container}@{AZURE_ACCOUNT}.dfs.core.windows.net/data"
    assert read(url, account_key=AZURE_KEY, endpoint=azurite.endpoint) == FILES


def test_a_shared_access_signature_works_and_is_never_shown(azurite, container, url):
    def sign(permission):
        expiry = datetime.now(UTC) + timedelta(hours=1)
        return generate_container_sas(
            AZURE_ACCOUNT, container, AZURE_KEY, permission=permission, expiry=expiry
        )

    assert read(url, endpoint=azurite.endpoint, sas_token=f"?{sign('rl')}") == FILES
    message = failure(url, endpoint=azurite.endpoint, sas_token=sign("w"))
    assert "denied" in message and "sig=" not in message


def test_a_public_container_needs_no_credentials(azurite):
    url = f"az://{azurite.container(FILES | ODD_FILES, public=True)}"
    assert read(url, endpoint=azurite.endpoint) == FILES | ODD_FILES


def test_a_private_container_says_how_to_sign_in(azurite, url):
    assert "az login" in failure(url, endpoint=azurite.endpoint)


def test_a_wrong_key_is_named_but_not_shown(azurite, url):
    wrong = base64.b64encode(b"hunter2hunter2").decode()
    message = failure(url, endpoint=azurite.endpoint, account_key=wrong)
    assert url in message and "storage_options" in message and wrong not in message


def test_a_missing_container_or_account_is_named(azurite):
    assert "does not exist" in failure("az://nothing", connection_string=azurite.connection_string)
    assert "AZURE_STORAGE_ACCOUNT" in failure("az://nothing")


def test_a_replaced_blob_is_an_error(azurite):
    container = azurite.container({"a": b"old"})
    options = {"connection_string": azurite.connection_string}
    dataset = fb.read_files(f"az://{container}", storage_options=options)
    assert len(dataset) == 1
    azurite.client.get_blob_client(container, "a").upload_blob(b"new", overwrite=True)
    with pytest.raises(fb.SourceError, match="has changed"):
        load(dataset)


def test_a_folder_that_is_stored_as_an_empty_blob_is_no_file(azurite):
    container = azurite.container({"data": b"", "data/sub": b"", "data/sub/a": b"a"})
    options = {"connection_string": azurite.connection_string}
    assert read(f"az://{container}/data", **options) == {"sub/a": b"a"}


def test_an_azure_identity_credential_is_used(needs_token):
    token = SimpleNamespace(token="good", expires_on=time.time() + 3600)
    assert read(needs_token, credential=SimpleNamespace(get_token=lambda scope: token)) == FILES


def test_the_account_of_the_az_tool_is_used(needs_token, home, monkeypatch):
    token = {
        "accessToken": "good",
        "expiresOn": "2200-01-01 00:00:00.000000",
        "tokenType": "Bearer",
    }
    write(home, {".azure/config": "", "bin/az": f"#!/bin/sh\necho '{json.dumps(token)}'\n"})
    (home / "bin/az").chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/bin{os.pathsep}{os.environ['PATH']}")
    assert read(needs_token) == FILES
    assert read(f"{needs_token}/a.txt") == {"a.txt": b"first"}


def test_a_managed_identity_is_used(needs_token, serve):
    token = {"access_token": "good", "expires_on": str(int(time.time()) + 3600)}
    identity = serve(lambda request: request.reply(token))
    assert read(needs_token, msi_endpoint=identity) == FILES


def test_a_service_principal_in_the_environment_is_used(needs_token, serve, monkeypatch):
    def entra(request):
        known = b"client_secret=hunter2" in request.body
        request.reply({"access_token": "good" if known else "bad", "expires_in": 3600})

    monkeypatch.setenv("AZURE_AUTHORITY_HOST", serve(entra))
    monkeypatch.setenv("AZURE_TENANT_ID", "tenant")
    monkeypatch.setenv("AZURE_CLIENT_ID", "client")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "hunter2")
    assert read(needs_token) == FILES
