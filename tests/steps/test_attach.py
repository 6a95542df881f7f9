import io
import pickle
import unicodedata

import numpy as np
import pandas as pd
import pytest
import tifffile

import forebay as fb
from forebay.fetch.client import Session
from forebay.samples.samples import Context
from forebay.steps.step import spans_needed
from tests.data import flat, jpeg, loader, photos
from tests.decoders.pictures import batches, encode, photo
from tests.servers import write
from tests.storage.archives.packing import KINDS, pack

CROP = fb.RandomResizedCrop(24, flip=True)


def birds(root, count=12):
    rows = "".join(f"{n},{'ab'[n % 2]}\n" for n in range(count))
    write(root, {"train.csv": f"id,species\n{rows}"})
    write(root, {f"images/{n:03}.jpg": jpeg(n) for n in range(count)})
    return root


def files(dataset, column="image", **options):
    return flat(batch[column] for batch in batches(dataset, 4, **options))


def rows(*values):
    return fb.from_sequence(pd.DataFrame({"file": values}))


@pytest.mark.parametrize("workers", [0, 2])
def test_attached_images_are_those_that_read_images_gives(store, workers):
    birds(store.root / "birds")
    table = fb.read_csv("s3://birds/train.csv").attach(image="s3://birds/images/{id:03d}.jpg")
    fixed = [fb.Resize(32), fb.CenterCrop(24)]
    ours = files(table.decode(image=fixed), num_workers=workers)
    assert np.array_equal(ours, files(fb.read_images("s3://birds/images", fixed)))
    assert table.columns == ["id", "species", "image"] and table[3]["image"] == jpeg(3)


def test_a_row_costs_no_request_but_its_files_own_and_later_epochs_none(store):
    birds(store.root / "birds", 200)
    table = fb.read_csv("s3://birds/train.csv").categorize(label="species")
    train, _ = table.attach(image="s3://birds/images/{id:03d}.jpg").split(
        0.9, 0.1, stratify="label"
    )
    with loader(train.decode(image=CROP), 8, shuffle=True, num_workers=2) as epochs:
        assert sum(len(batch["label"]) for batch in epochs) == 180
        first = store.set()
        list(epochs)
        assert store.count("gets") == first["gets"] < 180 + 8
    assert first["lists"] + first.get("heads", 0) < 8


def test_files_are_fetched_before_their_batch_is_asked_for(store):
    birds(store.root / "birds", 40)
    table = fb.read_csv("s3://birds/train.csv")
    plain = table.categorize(label="species")
    for dataset in plain, fb.concat([table[:20], table[20:]]), table.cache():
        attached = dataset.attach(image="s3://birds/images/{id:03d}.jpg").decode(image=CROP)
        plan = attached._plan()
        with Session() as session, plan.source.reader(session) as reader:
            spans = spans_needed(plan.steps, plan.stored(reader, 33), Context(session))
        assert [span.file.key for span in spans] == ["images/033.jpg"]


def test_selections_and_labels_fetch_no_attached_file(store):
    birds(store.root / "birds")
    table = fb.read_csv("s3://birds/train.csv").attach(image="s3://birds/images/{id:03d}.jpg")
    dataset = table.decode(image=CROP).categorize(label="species")
    assert len(dataset.filter(lambda row: row["label"] == 1)) == 6
    assert dataset.split(0.5, 0.5, stratify="label")[0].column("label").sum() == 3
    assert len(batches(dataset.select("label"), sampler=fb.Balanced())) == 1
    assert store.count("bytes") < len(jpeg(0))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inner", ["", "/train"])
def test_files_are_found_in_an_archive_with_or_without_its_one_folder(store, kind, inner):
    pack(store.root / "b" / kind, {f"train/{n}.jpg": jpeg(n) for n in range(3)})
    assert files(rows(2, 0).attach(image=f"s3://b/{kind}{inner}/{{file}}.jpg")) == [
        jpeg(2),
        jpeg(0),
    ]


def test_a_row_may_choose_the_archive(tmp_path):
    for name in "ab":
        pack(tmp_path / f"{name}.zip", {"x.txt": name})
    assert files(rows("b", "a").attach(image=tmp_path / "{file}.zip/x.txt")) == [b"b", b"a"]


def test_a_web_server_needs_no_listing(store):
    write(store.root / "b", {"a b#1.txt": "1"})
    dataset = rows("a b#1", "absent").attach(image=f"{store.url}/b/{{file}}.txt", on_missing="keep")
    assert files(dataset) == [b"1", None]


def test_a_dataset_of_files_offers_the_parts_of_its_paths(tmp_path):
    photos(tmp_path / "images", 3)
    write(tmp_path, {f"notes/{c}/{n:03}.txt": c for n, c in enumerate("abc")})
    images = fb.read_images(tmp_path / "images", fb.Resize((8, 8)))
    attached = images.attach(
        note=tmp_path / "notes/{folder}/{stem}.txt",
        same=tmp_path / "images/{path}",
        again=tmp_path / "images/{folder}/{name}",
    )
    assert files(attached, "note") == [b"a", b"b", b"c"]
    assert files(attached, "same") == files(attached, "again") == list(map(jpeg, range(3)))


def test_a_function_may_make_the_names(tmp_path):
    table = fb.read_csv(birds(tmp_path) / "train.csv").map(lambda row: {"id": 11 - row["id"]})
    attached = table.attach(image=tmp_path / "images/{id:03d}.jpg")
    assert files(attached, num_workers=1) == [jpeg(11 - n) for n in range(12)]


def test_an_absent_file_is_a_bad_sample_or_none(tmp_path):
    (birds(tmp_path) / "images/005.jpg").unlink()
    table, template = fb.read_csv(tmp_path / "train.csv"), tmp_path / "images/{id:03d}.jpg"
    with pytest.raises(fb.SampleError, match=r"row 5 of .*train\.csv names .*005\.jpg(.|\n)*skip"):
        files(table.attach(image=template))
    assert files(table.attach(image=template), "id", on_error="skip") == [*range(5), *range(6, 12)]
    assert files(table.attach(image=template, on_missing="keep"))[4:6] == [jpeg(4), None]


def test_a_damaged_file_is_named_with_its_row(tmp_path):
    write(birds(tmp_path), {"images/005.jpg": "no picture"})
    table = fb.read_csv(tmp_path / "train.csv").attach(image=tmp_path / "images/{id:03d}.jpg")
    with pytest.raises(fb.SampleError, match=r"005\.jpg, the 'image' of row 5 of .*train\.csv"):
        files(table.decode(image=CROP))


@pytest.mark.parametrize("on_missing", ["error", "keep"])
@pytest.mark.parametrize("name", ["../secret", "a/../../secret", "..\\secret", "{root}/secret"])
def test_a_row_cannot_name_a_file_outside_the_folder(tmp_path, name, on_missing):
    write(tmp_path, {"secret": "1", "images/a/b": "2"})
    dataset = rows(name.format(root=tmp_path)).attach(
        image=tmp_path / "images/{file}", on_missing=on_missing
    )
    with pytest.raises(fb.SampleError, match="outside"):
        files(dataset)


def test_a_rows_text_is_no_pattern_and_may_be_spelt_as_other_systems_do(tmp_path):
    accented = unicodedata.normalize("NFD", "é")
    write(tmp_path, {"a/*": "1", "a/{x}": "2", "a/b": "3", f"a/{accented}": "4"})
    names = "a/*", "a/{x}", "a\\b", "./a/b", f"{tmp_path}/a/b", "a/é", "a/?", None
    dataset = rows(*names).attach(image=tmp_path / "{file}", on_missing="keep")
    assert files(dataset) == [b"1", b"2", b"3", b"3", b"3", b"4", None, None]


def test_whole_urls_lie_under_the_templates_folder(store):
    write(store.root / "b", {"in/a": "1", "out/a": "2"})
    assert files(rows("s3://b/in/a").attach(image="s3://b/in/{file}")) == [b"1"]
    with pytest.raises(fb.SampleError, match="outside s3://b/in"):
        files(rows("s3://b/out/a").attach(image="s3://b/in/{file}"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("images/a.jpg", "names no column"),
        ("images/{nope}.jpg", "names no column: 'nope'. The columns are 'id'"),
        ("images/{id.real}.jpg", "names no column"),
        ("images/{id.jpg", "stray brace"),
        ("{id}", "must begin with the folder"),
        ("s3://{species}/a.jpg", "must begin with the folder"),
        ("images/{species:03d}.jpg", "cannot format 'a'"),
    ],
)
def test_a_bad_template_is_named(tmp_path, monkeypatch, template, message):
    monkeypatch.chdir(birds(tmp_path))
    with pytest.raises(fb.UsageError, match=message):
        files(fb.read_csv("train.csv").attach(image=template))


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_a_new_dataset_sees_a_changed_file_even_through_cache(store, renamed, joined):
    birds(store.root / "birds", 4)

    def second():
        table = fb.read_csv("s3://birds/train.csv")
        table = table.map(lambda row: {"id": row["id"]}) if renamed else table
        table = table.attach(image="s3://birds/images/{id:03d}.jpg")
        return files((fb.concat([table, table]) if joined else table).cache("v1"))[1]

    assert second() == jpeg(1)
    store.reset()
    assert second() == jpeg(1) and store.count("bytes") < len(jpeg(1))
    write(store.root / "birds", {"images/001.jpg": jpeg(9)})
    assert second() == jpeg(9)


def test_crops_of_attached_slides_fetch_the_tiles_that_read_images_does(store):
    for name, pixels in ("images", photo(2048, 2048)), ("masks", photo(2048, 2048)[..., 0]):
        tifffile.imwrite(stream := io.BytesIO(), pixels, tile=(128, 128))
        for bucket in "abc":
            write(store.root / bucket, {f"{name}/a.tif": stream.getvalue()})

    def fetched(dataset):
        store.reset()
        return batches(dataset)[0], store.count("bytes")

    crop = fb.CenterCrop(200)
    first, second = (
        rows("a").attach(image=f"{root}/images/{{file}}.tif", mask=f"{root}/masks/{{file}}.tif")
        for root in ("s3://b", "s3://c")
    )
    plain, least = fetched(fb.read_images("s3://a/images", crop))
    alone, attached = fetched(first.decode(image=crop).select("image"))
    both, with_mask = fetched(second.decode(image=crop, mask=fb.Mask()))
    assert np.array_equal(plain["image"], alone["image"]) and attached == least < 600_000
    assert np.array_equal(both["mask"][0], both["image"][0, 0]) and with_mask < 2 * least


def test_a_state_resumes_and_the_pickle_holds_no_listing(tmp_path):
    table = fb.read_csv(birds(tmp_path, 300) / "train.csv")
    dataset = table.attach(image=tmp_path / "images/{id:03d}.jpg").decode(image=CROP)
    whole = batches(dataset, 100, shuffle=True)
    with loader(dataset, 100, shuffle=True) as first:
        next(iter(first))
        state = first.state_dict()
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 8000
    with loader(pickle.loads(pickled), 100, shuffle=True) as second:
        second.load_state_dict(state)
        assert np.array_equal(next(iter(second))["image"], whole[1]["image"])


def test_the_readers_storage_options_reach_its_store(minio):
    bucket = minio.bucket({"a.csv": "id\n7\n", "images/7.png": encode(photo(8, 8))})
    table = fb.read_csv(f"s3://{bucket}/a.csv", storage_options=minio.options)
    assert files(table.attach(image=f"s3://{bucket}/images/{{id}}.png")) == [encode(photo(8, 8))]


def test_a_signed_template_is_refused_without_its_signature():
    rows = fb.from_sequence([{"id": 1}])
    with pytest.raises(fb.UsageError, match="query") as raised:
        rows.attach(image="http://127.0.0.1:9/images/{id}.jpg?sig=SECRET")
    assert "SECRET" not in str(raised.value)
