import pytest

from forebay.formats.text import blocks, sample


@pytest.fixture
def write(tmp_path):
    """`write(text, name)` saves text, as UTF-8 with its line ends as they are, or bytes."""

    def save(content, name="data.csv"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def large(monkeypatch):
    """Kilobytes are treated as gigabytes are: cut into many blocks, and only sampled for types."""
    monkeypatch.setattr(blocks, "SMALLEST_BLOCK", 2048)
    monkeypatch.setattr(blocks, "LEAST_MARGIN", 8)
    monkeypatch.setattr(sample, "SMALL_BYTES", 0)
    monkeypatch.setattr(sample, "LEAST", 256)
    monkeypatch.setattr(sample, "MOST", 256)
