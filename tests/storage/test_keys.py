"""Keys that a bucket allows and a disk does not, and objects with a Content-Encoding."""

import gzip
import io
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import forebay as fb
from forebay.storage.clouds.buckets.signing import BucketRequest, sign_for_s3
from tests.servers import AZURE_KEY, KEY, REGION, SECRET, failure, load, read

KEYS = {"d/a": b"1", "d/b//c d+é": b"2", "d/tab\t%41": b"3", "d/Icon\r": b""}
NAMES = {key.removeprefix("d/"): data for key, data in KEYS.items()}


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_any_key_is_listed_and_read(moto, scheme):
    bucket = moto.bucket(KEYS | {"d/marker/": b"", "d/b": b""})
    options = moto.options if scheme == "s3" else {"endpoint_url": moto.url, "bearer_token": "x"}
    assert read(f"{scheme}://{bucket}/d", **options) == NAMES
    assert read(f"{scheme}://{bucket}/d/b//c d+é", **options) == {"c d+é": b"2"}


def test_a_prefix_may_be_odd_and_a_key_may_begin_with_a_slash(moto):
    bucket = moto.bucket({"d//e/a": b"1", "d/e/a": b"2"})
    assert read(f"s3://{bucket}/d//e", **moto.options) == {"a": b"1"}
    assert read(f"s3://{bucket}//d/e/a", **moto.options) == {"a": b"2"}
    assert read(f"s3://{moto.bucket({'/a': b'3'})}", **moto.options) == {"a": b"3"}


def test_an_odd_key_on_a_later_page_repeats_no_file(store):
    names = [f"{number:04}" for number in range(2500)] + ["2400\t"]
    (store.root / "bucket").mkdir()
    for name in names:
        (store.root / "bucket" / name).write_bytes(b"x")
    found = [sample["path"] for sample in fb.read_files("s3://bucket").select("path")]
    assert found == sorted(names)


def test_an_odd_key_is_read_with_a_signature_that_s3_accepts(minio):
    files = {"a": b"1", "tab\t é+%41": b"2", "x\x01y": b"3"}
    assert read(f"s3://{minio.bucket(files)}", **minio.options) == files


def test_a_signature_with_a_session_token_is_the_one_that_botocore_makes():
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    keys = {"access_key_id": KEY, "secret_access_key": SECRET, "token": "session"}
    ours = sign_for_s3(
        BucketRequest("GET", "https://host/b", "a//./b", {}, {}), keys, REGION
    ).headers
    headers = {name: value for name, value in ours.items() if name != "authorization"}
    theirs = AWSRequest("GET", "https://host/b/a//./b", headers)
    theirs.context["timestamp"] = ours["x-amz-date"]
    auth = S3SigV4Auth(Credentials(*keys.values()), "s3", REGION)
    text = auth.string_to_sign(theirs, auth.canonical_request(theirs))
    assert ours["authorization"].endswith(auth.signature(text, theirs))


@pytest.mark.parametrize("public", [False, True])
def test_an_odd_name_is_read_from_azure(azurite, public):
    files = {"d/a": b"1", "d/b//c d+é": b"2", "d/tab\tx": b"3"}
    options = {"anon": True} if public else {"account_key": AZURE_KEY}
    found = read(f"az://{azurite.container(files, public)}/d", endpoint=azurite.endpoint, **options)
    assert found == {key.removeprefix("d/"): data for key, data in files.items()}


def test_a_replaced_odd_key_is_an_error(moto):
    bucket = moto.bucket({"a//b": b"old"})
    dataset = fb.read_files(f"s3://{bucket}", storage_options=moto.options)
    assert len(dataset) == 1
    moto.client.put_object(Bucket=bucket, Key="a//b", Body=b"new")
    with pytest.raises(fb.SourceError, match=r"a//b.*has changed"):
        load(dataset)


def put_encoded(server, bucket, files):
    for key, data in files.items():
        body = gzip.compress(data)
        server.client.put_object(Bucket=bucket, Key=key, Body=body, ContentEncoding="gzip")


def test_an_encoded_object_that_is_named_is_unpacked_for_every_reader(minio):
    pq.write_table(pa.table({"x": [1, 2]}), table := io.BytesIO())
    text = b"some text\n" * 500_000
    bucket = minio.bucket({})
    put_encoded(minio, bucket, {"a.parquet": table.getvalue(), "a.txt": text, "a.gz": b"packed"})
    options = {"storage_options": minio.options}
    assert [row["x"] for row in fb.read_parquet(f"s3://{bucket}/a.parquet", **options)] == [1, 2]
    with fb.open(f"s3://{bucket}/a.txt", **options) as file:
        assert file.seek(-10, io.SEEK_END) == len(text) - 10
        assert file.read() == b"some text\n"
    assert read(f"s3://{bucket}/a.txt", **minio.options) == {"a.txt": text}
    assert gzip.decompress(fb.open(f"s3://{bucket}/a.gz", **options).read()) == b"packed"


def test_encoded_text_in_a_folder_is_unpacked(minio):
    bucket = minio.bucket({"b.csv": b"x\n3\n"})
    put_encoded(minio, bucket, {"a.csv": b"x\n1\n2\n"})
    rows = fb.read_csv(f"s3://{bucket}", storage_options=minio.options)
    assert [row["x"] for row in rows] == [1, 2, 3]


def test_encoded_samples_in_a_folder_are_unpacked_and_no_others(minio):
    Image.new("RGB", (8, 8), (7, 7, 7)).save(png := io.BytesIO(), "PNG")
    packed = gzip.compress(b"stored packed")
    bucket = minio.bucket({"plain": b"plain", "packed": packed})
    put_encoded(minio, bucket, {"a.png": png.getvalue()})
    for _ in range(2):
        found = read(f"s3://{bucket}", **minio.options)
        assert found == {"plain": b"plain", "packed": packed, "a.png": png.getvalue()}
    (sample,) = fb.read_images(f"s3://{bucket}", storage_options=minio.options)
    assert sample["image"].max() == 7


def test_odd_parts_of_a_key_hide_no_sample_and_are_no_class(moto):
    bucket = moto.bucket({"d/./cat/1": b"1", "d//dog/2": b"2", "d/dog//3": b"3"})
    dataset = fb.read_files(f"s3://{bucket}/d", labels="folder", storage_options=moto.options)
    assert {each["bytes"]: each["label"] for each in dataset} == {b"1": 0, b"2": 1, b"3": 1}


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_an_encoding_keeps_to_the_limit_on_expansion(serve, encoding):
    packer = zlib.compressobj(9, wbits=31 if encoding == "gzip" else 15)
    start = packer.compress(bytes(1 << 24)) + packer.flush(zlib.Z_FULL_FLUSH)
    more = packer.compress(bytes(1 << 24)) + packer.flush(zlib.Z_FULL_FLUSH)
    headers = {"Content-Encoding": encoding}
    url = serve(lambda request: request.reply(start + more * 60, headers=headers))
    assert "zeros.bin: its Content-Encoding expands to more" in failure(f"{url}/zeros.bin")


def test_an_encoding_that_ends_early_is_an_error(serve):
    body = gzip.compress(bytes(range(256)) * 100)[:-20]
    url = serve(lambda request: request.reply(body, headers={"Content-Encoding": "gzip"}))
    assert "cut short" in failure(f"{url}/a.bin")
