"""Faults in mid-run are ridden out; faults at first contact are reported."""

import itertools
import json
import random
import threading
import time

import pytest

import forebay as fb
from tests.data import helpers, until
from tests.servers import failure, load, read, write

FILES = {f"{number:02}.bin": random.Random(number).randbytes(5000) for number in range(40)}


@pytest.fixture
def bucket(store):
    write(store.root / "bucket", FILES)
    return "s3://bucket"


@pytest.fixture
def meddle(store, serve, monkeypatch):
    """Put `function(request)` before the store's files. It says whether it has answered."""

    def start(function):
        def proxy(request):
            if not (request.path.endswith(".bin") and function(request)):
                request.forward(store.url)

        monkeypatch.setenv("AWS_ENDPOINT_URL", serve(proxy))

    return start


def test_throttling_and_cut_bodies_change_nothing_but_the_count_of_retries(store, bucket):
    store.set(throttle=0.3, cut=0.3)
    with fb.Loader(fb.read_files(bucket), batch_size=len(FILES), output="numpy") as loader:
        (batch,) = loader
        assert list(map(bytes, batch["bytes"])) == list(FILES.values())
        assert loader.stats()["retries"] > 0


@pytest.mark.parametrize("query", ["", "?v"])
def test_a_web_server_may_throttle_and_cut_bodies_too(store, bucket, query):
    store.set(throttle=0.2, cut=0.2)
    urls = [f"{store.url}/bucket/{name}{query}" for name in FILES]
    assert list(read(urls).values()) == list(FILES.values())


def test_a_stalled_body_is_fetched_again(bucket, meddle):
    turns, done = itertools.count(), threading.Event()

    def stall(request):
        if request.path.endswith("07.bin") and next(turns) < 2:
            request.reply(b"half", headers={"Content-Length": 5000})
            return done.wait(200)

    meddle(stall)
    assert read(bucket, read_timeout=0.5) == FILES
    done.set()


@pytest.mark.parametrize("killed", [False, True])
def test_an_outage_after_the_listing_is_waited_out(bucket, meddle, killed):
    ends = []

    def hang_up(request):
        ends.append(time.monotonic() + 4)  # Longer than a first contact would be retried.
        request.close_connection = time.monotonic() < ends[0]
        return request.close_connection

    meddle(hang_up)
    dataset = fb.read_files(bucket)
    assert len(dataset) == len(FILES)
    if killed:  # Its successor has never heard from the store.
        (fetcher,) = helpers("forebay.fetch.fetcher.server")
        fetcher.kill()
    assert {sample["path"]: sample["bytes"] for sample in dataset} == FILES and ends


@pytest.mark.parametrize(("status", "code"), [(403, "AccessDenied"), (429, "TooMany"), (500, "")])
def test_a_passing_refusal_is_retried(bucket, meddle, status, code):
    turns = itertools.count()
    meddle(lambda request: next(turns) % 10 == 5 and not request.refuse(status, code))
    assert read(bucket) == FILES


@pytest.mark.parametrize("status", [400, 403])
@pytest.mark.parametrize("source", ["process", "file"])
def test_credentials_that_expire_are_renewed(bucket, meddle, home, monkeypatch, status, source):
    def issue(token):
        keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": token}
        ini = f"[file]\naws_access_key_id=a\naws_secret_access_key=b\naws_session_token={token}"
        write(home / ".aws", {"answer": json.dumps(keys), "credentials": ini})

    def check(request):
        if request.headers["x-amz-security-token"] != "second":
            request.refuse(status, "ExpiredToken")
            return True

    write(
        home / ".aws", {"config": f"[profile process]\ncredential_process=cat {home}/.aws/answer"}
    )
    issue("first")
    meddle(check)
    dataset = fb.read_files(bucket, storage_options={"profile": source})
    assert len(dataset) == len(FILES)
    issue("second")
    assert load(dataset) == FILES


def test_expired_keys_that_nothing_renews_are_reported(bucket, meddle):
    meddle(lambda request: not request.refuse(400, "ExpiredToken"))
    message = failure(bucket)
    assert "have expired" in message and "AWS_ACCESS_KEY_ID" in message


def test_a_denial_at_first_contact_is_not_retried(serve):
    paths = []
    url = serve(lambda request: paths.append(request.path) or request.refuse(403, "AccessDenied"))
    assert "denied" in failure("s3://bucket", endpoint_url=url)
    assert sum("list-type" in path for path in paths) == 1


def test_an_endpoint_that_never_answers_is_reported(serve):
    done = threading.Event()
    url = serve(lambda request: done.wait(200))
    message = failure("s3://bucket", endpoint_url=url, read_timeout=0.5)
    done.set()
    assert "timed out" in message and url in message


def test_an_endpoint_that_is_no_object_store_is_reported(serve):
    url = serve(lambda request: request.reply("<html><p>Welcome</html>"))
    assert "Check the endpoint" in failure("s3://bucket", endpoint_url=url)


def test_a_listing_goes_on_after_failed_pages(store, serve):
    write(store.root / "bucket", {f"{number:04}": b"x" for number in range(3500)})
    turns = itertools.count()

    def flaky(request):
        request.refuse(503, "SlowDown") if next(turns) % 2 else request.forward(store.url)

    options = {"endpoint_url": serve(flaky)}
    assert len(fb.read_files("s3://bucket", storage_options=options)) == 3500


def test_a_listing_begins_again_when_the_fetcher_is_killed_in_its_middle(store, serve):
    write(store.root / "bucket", {f"{number:04}": b"x" for number in range(2500)})
    turns = itertools.count()

    def fatal(request):
        if next(turns) == 1:
            (fetcher,) = helpers("forebay.fetch.fetcher.server")
            fetcher.kill()
            request.close_connection = True
        else:
            request.forward(store.url)

    options = {"endpoint_url": serve(fatal)}
    assert len(fb.read_files("s3://bucket", storage_options=options)) == 2500
    assert next(turns) > 4


def test_a_closed_loaders_failing_requests_are_not_retried(store, bucket, serve):
    write(store.root / "failing", {f"{number:04}.bin": b"x" for number in range(50)})
    refused = []

    def failing(request):
        if request.path.endswith(".bin") and not request.path.endswith("0000.bin"):
            refused.append(request.refuse(503, "SlowDown"))
        else:
            request.forward(store.url)

    dataset = fb.read_files("s3://failing", storage_options={"endpoint_url": serve(failing)})
    with fb.Loader(dataset, 1, output="numpy", num_workers=0) as loader:
        next(iter(loader))
        until(lambda: len(refused) > 20)
    assert read(bucket) == FILES

    def quiet():
        before = len(refused)
        time.sleep(4)  # Longer than any pause between tries.
        return len(refused) == before

    until(quiet)
