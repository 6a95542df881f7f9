import pytest


class Where:
    """A folder to put files in, and the source that names them."""

    def __init__(self, folder, url):
        self.folder, self.url = folder, url

    def __truediv__(self, name):
        return self.folder / name

    def __call__(self, name=""):
        return f"{self.url}/{name}"


@pytest.fixture
def bucket(store):
    (store.root / "data").mkdir()
    return Where(store.root / "data", "s3://data")


@pytest.fixture(params=["local", "s3"])
def where(request, tmp_path):
    return (
        Where(tmp_path, tmp_path) if request.param == "local" else request.getfixturevalue("bucket")
    )
