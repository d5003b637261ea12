import collections
import pickle

import published
import pytest
from published import load

from cljax import UserError
from cljax.data import cache, download
from cljax.data.readers.publishers import LAYOUTS
from cljax.io.storage import cache_dir

# Where torchvision, or unpacking the archive, puts the files.
SUBFOLDERS = {
    "mnist": "MNIST/raw",
    "fashion_mnist": "FashionMNIST/raw",
    "cifar10": "cifar-10-batches-py",
    "cifar100": "cifar-100-python",
    "svhn": "",
    "stl10": "stl10_binary",
    "tiny_imagenet": "tiny-imagenet-200",
}


class WouldDownload(Exception):
    pass


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    def refuse(name, folder):
        raise WouldDownload(name)

    monkeypatch.setattr(download, "download", refuse)
    monkeypatch.setenv("CLJAX_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("CLJAX_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "data"


@pytest.mark.parametrize("place", ["{name}", "{name}/{subfolder}", "{subfolder}"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_data_set_is_found_by_name_in_each_layout(name, place, root):
    expected = published.write(name, root / place.format(name=name, subfolder=SUBFOLDERS[name]))
    expected.check(load(name))


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_torchvision_root_is_read_by_its_path(name, tmp_path):
    published.write(name, tmp_path / "root" / SUBFOLDERS[name]).check(load(tmp_path / "root"))


def test_one_idx_data_set_is_not_taken_for_the_other(root):
    published.write("mnist", root / "raw")
    published.write("mnist", root / "MNIST" / "raw")
    with pytest.raises(WouldDownload):
        load("fashion_mnist")


@pytest.mark.parametrize("kept", [0, 0.002, 0.5, 0.95])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "train-images-idx3-ubyte.gz"),
        ("mnist", "t10k-labels-idx1-ubyte.gz"),
        ("fashion_mnist", "t10k-images-idx3-ubyte"),
        ("fashion_mnist", "train-labels-idx1-ubyte"),
        ("cifar10", "data_batch_3"),
        ("cifar10", "batches.meta"),
        ("cifar100", "train"),
        ("svhn", "test_32x32.mat"),
        ("stl10", "train_X.bin"),
        ("stl10", "test_y.bin"),
        ("tiny_imagenet", "val/images/val_1.JPEG"),
    ],
)
def test_a_truncated_file_is_named(name, file, kept, root):
    published.write(name, root / name)
    path = root / name / file
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(UserError, match="Cannot read") as caught:
        load(name)
    assert path.name in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 3


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_missing_file_is_named(name, root):
    published.write(name, root / name)
    absent = LAYOUTS[name].files[1]
    next((root / name).glob(f"{absent}*")).unlink()
    with pytest.raises(UserError, match=f"lacks {absent}"):
        load(root / name)
    with pytest.raises(WouldDownload):
        load(name)


def test_a_truncated_list_of_validation_images_is_noticed(root):
    published.write("tiny_imagenet", root / "tiny_imagenet")
    table = root / "tiny_imagenet" / "val" / "val_annotations.txt"
    table.write_text(table.read_text().splitlines()[0])
    with pytest.raises(UserError, match="lists 1 of the 3"):
        load("tiny_imagenet")


def test_a_cifar_pickle_may_hold_only_arrays(root):
    published.write("cifar10", root / "cifar10")
    (root / "cifar10" / "test_batch").write_bytes(pickle.dumps(collections.OrderedDict()))
    with pytest.raises(UserError, match=r"asks for collections\.OrderedDict"):
        load("cifar10")


class TestCache:
    @pytest.fixture
    def decoded(self, monkeypatch):
        """Lists each image as it is decoded."""
        items, decode = [], cache.decode
        monkeypatch.setattr(cache, "decode", lambda *a: items.append(a[0]) or decode(*a))
        return items

    def test_images_are_decoded_once_for_each_format(self, root, decoded):
        expected = published.write("cifar10", root / "cifar10")
        first = load("cifar10")
        assert len(decoded) == 13
        again = load("cifar10", resident_mb=0)  # read from the disk, row by row
        assert len(decoded) == 13
        expected.check(again)
        assert again.record == first.record
        assert load("cifar10", image_size=8, channels=1).train.images().shape == (10, 8, 8, 1)

    def test_a_changed_file_is_read_again(self, root):
        published.write("stl10", root / "stl10")
        before = load("stl10")
        (root / "stl10" / "test_y.bin").write_bytes(bytes([1, 2, 3]))
        after = load("stl10")
        assert after.test.labels.tolist() == [0, 1, 2]
        assert after.record["fingerprint"] != before.record["fingerprint"]

    @pytest.mark.parametrize("file", ["pixels", "index.json", "digests.npy"])
    def test_a_damaged_entry_is_rebuilt(self, file, root):
        expected = published.write("mnist", root / "mnist")
        load("mnist")
        paths = list(cache_dir().rglob(file))
        assert len(paths) == 2
        for path in paths:
            path.write_bytes(path.read_bytes()[:20])
        expected.check(load("mnist"))
