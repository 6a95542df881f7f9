"""S3 against MinIO, which checks signatures, and against moto, which stores any key."""

import base64
import hashlib
import json
import subprocess
import sys
import threading
import time

import boto3
import pytest

import forebay as fb
from tests.servers import FILES, KEY, ODD_FILES, REGION, SECRET, Request, failure, load, read, write

ROLE = "arn:aws:iam::123456789012:role/reader"


@pytest.fixture(scope="module")
def url(minio):
    return f"s3://{minio.bucket({f'data/{name}': body for name, body in FILES.items()})}/data"


@pytest.fixture
def no_keys(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def temporary(minio):
    """Real temporary credentials, for mocks to hand out."""
    sts = boto3.Session(KEY, SECRET, region_name=REGION).client("sts", endpoint_url=minio.url)
    found = sts.assume_role(RoleArn=ROLE, RoleSessionName="test")["Credentials"]
    return {**found, "Expiration": found["Expiration"].strftime("%Y-%m-%dT%H:%M:%SZ")}


def run_script(script):
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return run.stdout.strip() or run.stderr


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_keys_and_an_http_endpoint_in_the_environment_are_enough(minio, url, monkeypatch, variable):
    monkeypatch.setenv(variable, minio.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert read(url) == FILES


@pytest.mark.parametrize("spelling", ["obstore", "fsspec", "boto"])
def test_options_in_any_spelling_beat_the_environment(minio, url, monkeypatch, spelling):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "belongs-to-other-keys")
    options = {
        "obstore": {"access_key_id": KEY, "secret_access_key": SECRET, "endpoint": minio.url},
        "fsspec": {"key": KEY, "secret": SECRET, "client_kwargs": {"endpoint_url": minio.url}},
        "boto": {
            "aws_access_key_id": KEY,
            "aws_secret_access_key": SECRET,
            "endpoint_url": minio.url,
            "region_name": REGION,
        },
    }
    assert read(url, **options[spelling]) == FILES


def test_a_single_file_is_found_in_the_buckets_own_region(minio, url):
    assert read(f"{url}/a.txt", **minio.options, region="ap-south-1") == {"a.txt": b"first"}


def test_a_redirect_to_another_region_is_followed(store, serve):
    write(store.root / "bucket", FILES)

    def aws(request):
        if f"/{REGION}/s3/" in request.headers.get("Authorization", ""):
            return request.forward(store.url)
        request.reply(status=301, headers={"x-amz-bucket-region": REGION})

    assert read("s3://bucket", endpoint_url=serve(aws)) == FILES


def test_a_profile_brings_its_keys_and_endpoint(minio, url, home, monkeypatch):
    config = f"[profile lab]\nregion = {REGION}\nendpoint_url = {minio.url}\n"
    keys = f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    write(home / ".aws", {"config": config, "credentials": keys})
    assert read(url, profile="lab") == FILES  # Though the environment holds other keys.
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert read(url) == FILES


def test_a_profile_can_assume_a_role(minio, url, home, no_keys):
    config = (
        f"[default]\nrole_arn = {ROLE}\nsource_profile = base\nregion = {REGION}\n"
        f"endpoint_url = {minio.url}\n"
        f"[profile base]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    write(home / ".aws", {"config": config})
    assert read(url) == FILES


def test_a_role_that_needs_an_mfa_code_fails_instead_of_prompting(minio, url, home, no_keys):
    config = (
        f"[default]\nrole_arn = {ROLE}\nsource_profile = base\nmfa_serial = device\n"
        f"endpoint_url = {minio.url}\n"
        f"[profile base]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    write(home / ".aws", {"config": config})
    assert "MFA code" in failure(url)


def test_a_profile_can_run_a_credential_process(minio, url, home, no_keys, temporary):
    config = f"[default]\ncredential_process = cat {home}/.aws/answer\n"
    write(home / ".aws", {"config": config, "answer": json.dumps({"Version": 1, **temporary})})
    assert read(url, endpoint_url=minio.url) == FILES


def test_an_sso_sign_in_is_used_and_a_missing_one_is_named(
    minio, url, home, no_keys, temporary, serve, monkeypatch
):
    def portal(request):
        if request.headers["x-amz-sso_bearer_token"] != "signed-in":
            return request.reply({}, 401)
        keys = {name[0].lower() + name[1:]: value for name, value in temporary.items()}
        request.reply({"roleCredentials": {**keys, "expiration": int(time.time() + 3600) * 1000}})

    monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", serve(portal))
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", minio.url)
    config = (
        "[default]\nsso_session = work\nsso_account_id = 123456789012\nsso_role_name = reader\n"
        f"[sso-session work]\nsso_region = {REGION}\nsso_start_url = http://127.0.0.1:9/start\n"
    )
    write(home / ".aws", {"config": config})
    # botocore fixes the folder of its tokens when it is imported, hence a new process.
    script = f"import forebay as fb; print(fb.read_files({url!r})[0]['path'])"
    assert "aws sso login" in run_script(script)
    token = json.dumps({"accessToken": "signed-in", "expiresAt": "2999-01-01T00:00:00Z"})
    write(home / ".aws/sso/cache", {f"{hashlib.sha1(b'work').hexdigest()}.json": token})
    assert run_script(script) == "a.txt"


def test_a_machines_role_is_asked_for_only_when_the_bucket_is_private(
    minio, url, no_keys, temporary, serve, monkeypatch
):
    asked = []

    def metadata(request):
        asked.append(request.path)
        keys = {**temporary, "Token": temporary["SessionToken"]}
        request.reply(keys if request.path.endswith("/reader") else "reader")

    monkeypatch.setenv("AWS_METADATA_ENDPOINT", serve(metadata))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    assert read(f"s3://{minio.bucket(FILES, public=True)}") == FILES
    assert not asked
    assert read(url) == FILES


@pytest.mark.parametrize("token", ["in a variable", "in a file", "none"])
def test_a_containers_endpoint_signs_in_however_its_token_is_given(
    minio, url, no_keys, temporary, serve, monkeypatch, tmp_path, token
):
    def container(request):
        if request.headers["Authorization"] != (None if token == "none" else "let-me-in"):
            return request.reply({}, 401)
        request.reply({**temporary, "Token": temporary["SessionToken"]})

    write(tmp_path, {"token": "let-me-in"})
    if token == "in a variable":
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", "let-me-in")
    if token == "in a file":
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{serve(container)}/keys")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", serve(lambda request: request.reply(status=404)))
    assert read(url, endpoint_url=minio.url) == FILES


@pytest.mark.parametrize("allowed", [True, False])
def test_a_machines_role_is_found_behind_a_hop_limit_unless_version_1_is_disabled(
    minio, url, no_keys, temporary, serve, monkeypatch, allowed
):
    over = threading.Event()

    def metadata(request):
        if request.command == "PUT":  # The token's reply never arrives.
            return over.wait()
        keys = {**temporary, "Token": temporary["SessionToken"]}
        request.reply(keys if request.path.endswith("/reader") else "reader")

    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", serve(metadata))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    monkeypatch.setenv("AWS_EC2_METADATA_V1_DISABLED", str(not allowed))
    try:
        if allowed:
            assert read(url, endpoint_url=minio.url) == FILES
        else:
            assert "access was denied" in failure(f"{url}/", endpoint_url=minio.url)
    finally:
        over.set()


def test_a_customer_key_is_enough_to_read_what_it_encrypts(moto, serve):
    key = base64.b64encode(bytes(range(32))).decode()
    digest = base64.b64encode(hashlib.md5(bytes(range(32))).digest()).decode()

    def encrypted(request):
        customer = "x-amz-server-side-encryption-customer"
        sent = [request.headers[f"{customer}-{name}"] for name in ("algorithm", "key", "key-md5")]
        if "list-type" not in request.path and sent != ["AES256", key, digest]:
            return request.refuse(400, "InvalidRequest")
        request.forward(moto.url)

    files = {**FILES, "tab\tin the name": b"odd"}
    url = f"s3://{moto.bucket(files)}"
    options = {**moto.options, "endpoint_url": serve(encrypted), "sse_customer_key_base64": key}
    assert read(url, **options) == files
    assert read(f"{url}/a.txt", **options) == {"a.txt": b"first"}


@pytest.mark.parametrize(
    ("zone", "region"),
    [("usw2-az1", "us-west-2"), ("apne1-az4", "ap-northeast-1"), ("euc1-az2", "eu-central-1")],
)
def test_a_directory_bucket_is_sought_in_the_region_of_its_zone(serve, monkeypatch, zone, region):
    hosts = set()

    def proxy(request):
        hosts.add(request.path)
        request.reply(status=502)

    monkeypatch.setattr(Request, "do_CONNECT", Request.answer, raising=False)
    bucket = f"data--{zone}--x-s3"
    failure(f"s3://{bucket}/train/", proxy_url=serve(proxy))
    assert hosts == {f"{bucket}.s3express-{zone}.{region}.amazonaws.com:443"}


def test_anon_reads_a_public_bucket_in_spite_of_wrong_keys(minio):
    public = f"s3://{minio.bucket(FILES, public=True)}"
    assert '"anon": True' in failure(public, endpoint_url=minio.url)
    assert read(public, endpoint_url=minio.url, anon=True) == FILES


def test_plain_keys_need_no_boto_and_a_profile_names_the_extra(
    minio, url, home, tmp_path, monkeypatch
):
    write(tmp_path, {"botocore.py": "raise ModuleNotFoundError('botocore')"})
    write(home / ".aws", {"config": "[default]\noutput = json\n[profile lab]\n"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.url)
    script = "import forebay as fb; print(len(fb.read_files({!r}, storage_options={!r})))"
    assert run_script(script.format(url, {"key": KEY, "secret": SECRET})) == "3"
    assert "pip install boto3" in run_script(script.format(url, {"profile": "lab"}))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"secret": "hunter2hunter2"}, "credentials were rejected"),
        ({"key": "nobody"}, "credentials were rejected"),
        ({"anon": True}, "access was denied"),
        ({"secret": None}, "half of an access key"),
        ({"key": None, "secret": None, "profile": "nope"}, "nope"),
        ({"endpoint_url": "http://127.0.0.1:9"}, "connection was refused"),
        ({"endpoint_url": "http://127.0.0.1:9 x"}, "not a valid URL"),
        ({"secert": "hunter2hunter2"}, "Did you mean 'secret'"),
    ],
)
def test_a_mistake_in_the_options_is_named_without_the_secret(minio, url, options, cause):
    message = failure(url, **{**minio.options, **options})
    assert cause in message and url.removesuffix("/data") in message
    assert SECRET not in message and "hunter2" not in message


def test_a_missing_bucket_is_named(minio):
    message = failure("s3://no-such-bucket/data", **minio.options)
    assert "s3://no-such-bucket" in message and "bucket does not exist" in message


def test_a_bucket_that_may_be_listed_but_not_read_says_so(minio):
    bucket = minio.bucket({"a.txt": b"private"})
    minio.publish(bucket, "s3:ListBucket")
    message = failure(f"s3://{bucket}", endpoint_url=minio.url, anon=True)
    assert f"s3://{bucket}/a.txt" in message and "denied" in message


@pytest.mark.parametrize("server", ["minio", "moto"])
def test_odd_keys_are_read(request, server):
    server = request.getfixturevalue(server)
    bucket = server.bucket(ODD_FILES)
    assert read(f"s3://{bucket}", **server.options) == ODD_FILES
    assert read(f"s3://{bucket}/c#", **server.options) == {"d": b"c#/d"}
    assert read(f"s3://{bucket}/a%20b", **server.options) == {"a%20b": b"a%20b"}


@pytest.mark.parametrize("server", ["minio", "moto"])
@pytest.mark.parametrize("empty_files", [1, 20])
def test_folder_markers_are_dropped_and_empty_files_kept(request, server, empty_files):
    server = request.getfixturevalue(server)
    files = {"full/a": b"a", **{f"empty{number}": b"" for number in range(empty_files)}}
    markers = dict.fromkeys(("", "full/", "hollow.v1/"), b"")
    bucket = server.bucket({f"top/{name}": body for name, body in (markers | files).items()})
    assert read(f"s3://{bucket}/top", **server.options) == files


def test_a_file_that_is_replaced_or_deleted_after_the_listing_is_an_error(minio):
    bucket = minio.bucket({"changed/a": b"old", "deleted/a": b"old"})
    datasets = {
        fate: fb.read_files(f"s3://{bucket}/{fate}", storage_options=minio.options)
        for fate in ("changed", "deleted")
    }
    assert [len(dataset) for dataset in datasets.values()] == [1, 1]
    minio.client.put_object(Bucket=bucket, Key="changed/a", Body=b"new")
    minio.client.delete_object(Bucket=bucket, Key="deleted/a")
    for fate, dataset in datasets.items():
        with pytest.raises(fb.SourceError, match=f"{bucket}/{fate}/a.* been {fate}|has {fate}"):
            load(dataset)
    assert read(f"s3://{bucket}/changed", **minio.options) == {"a": b"new"}


SHAPES = {
    "small folders": [f"c{a:02}/{b}.txt" for a in range(60) for b in range(70)],
    "big folders": [f"{a}/{b}/{c}.txt" for a in ("x", "x.y") for b in "pq" for c in range(1100)],
    "flat": [f"img_{a:06}.txt" for a in range(7000)],
    "hashes": [hashlib.md5(b"%d" % a).hexdigest() for a in range(6000)],
    "mixed": [f"{a}{end}" for a in range(1500) for end in (".txt", "/x.txt", "-é")],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_big_listing_holds_every_file_once_for_few_extra_requests(store, shape):
    names = SHAPES[shape]
    write(store.root / "bucket/data", dict.fromkeys(names, b"x"))
    write(store.root / "bucket", {"data.txt": b"x", "data0/outside": b"x"})
    dataset = fb.read_files("s3://bucket/data").select("path")
    assert len(dataset) == len(names)
    assert store.count("lists") <= len(names) // 1000 + 12
    assert {sample["path"] for sample in dataset} == set(names)


def test_a_small_listing_is_one_request(store):
    write(store.root / "bucket/data", {f"{a}/{b}": b"x" for a in range(30) for b in range(30)})
    assert len(fb.read_files("s3://bucket/data")) == 900
    assert store.count("lists") == 1
