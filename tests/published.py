"""Writes tiny data sets in their publishers' formats, and says what reading them must give."""

import dataclasses
import gzip
import pickle
import struct

import numpy as np
import scipy.io
from PIL import Image

import cljax
from cljax.data.dataset import load_dataset
from cljax.data.images import ImageFormat

TRAIN_LABELS, TEST_LABELS = [2, 0, 1, 1, 0, 2, 2, 0, 1, 0], [1, 2, 0]


@dataclasses.dataclass
class Expected:
    train: np.ndarray
    test: np.ndarray
    names: list[str]
    train_labels: list[int] = dataclasses.field(default_factory=TRAIN_LABELS.copy)

    def parts(self, train="train", test="test"):
        return (train, self.train, self.train_labels), (test, self.test, TEST_LABELS)

    def check(self, data):
        assert list(data.class_names) == self.names
        assert data.train.labels.tolist() == self.train_labels
        assert data.test.labels.tolist() == TEST_LABELS
        np.testing.assert_array_equal(data.train.images(), self.train)
        np.testing.assert_array_equal(data.test.images(), self.test)


def random_data(shape, names):
    images = np.random.default_rng(0).integers(0, 256, (13, *shape), np.uint8)
    return Expected(images[:10], images[10:], list(names))


def load(source, resident_mb=512, **fields):
    fields = {f"data.{name}": value for name, value in (fields | {"source": str(source)}).items()}
    data = cljax.load_config("er", fields).data
    side = data.image_size
    wanted = ImageFormat(side, side, data.channels, value_range=data.value_range)
    return load_dataset(data, wanted, resident_mb)


def write_mnist(folder, zipped=True, names="012"):
    data = random_data((28, 28, 1), names)
    for part, images, labels in data.parts(test="t10k"):
        files = {
            "images-idx3": struct.pack(">4I", 2051, len(images), 28, 28) + images.tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, len(labels)) + bytes(labels),
        }
        for kind, content in files.items():
            path = folder / f"{part}-{kind}-ubyte{'.gz' * zipped}"
            path.write_bytes(gzip.compress(content) if zipped else content)
    return data


def write_fashion_mnist(folder):
    return write_mnist(folder, zipped=False, names=["T-shirt/top", "Trouser", "Pullover"])


def _python2_string(content):
    return b"T" + struct.pack("<I", len(content)) + content


def _cifar_batch(images, **labels):
    """A pickle as Python 2 wrote it: pixels in a `str`, and NumPy's modules by their old names."""
    planes = b"".join(image[..., channel].tobytes() for image in images for channel in range(3))
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
        + b"(I1\n(I%d\nI3072\ntcnumpy\ndtype\n(S'u1'\nI0\nI1\ntR" % len(images)
        + b"(I3\nS'|'\nNNNI-1\nI-1\nI0\ntbI00\n"
        + _python2_string(planes)
        + b"tb"
    )
    return pickle.dumps(labels, 0)[:-1] + _python2_string(b"data") + array + b"s."


def write_cifar10(folder):
    data = random_data((32, 32, 3), ["plane", "car", "bird"])
    for index in range(5):
        rows = slice(2 * index, 2 * index + 2)
        batch = _cifar_batch(data.train[rows], labels=TRAIN_LABELS[rows])
        (folder / f"data_batch_{index + 1}").write_bytes(batch)
    (folder / "test_batch").write_bytes(_cifar_batch(data.test, labels=TEST_LABELS))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": data.names}, 2))
    return data


def write_cifar100(folder):
    data = random_data((32, 32, 3), ["apple", "fish", "baby"])
    for part, images, labels in data.parts():
        batch = _cifar_batch(images, fine_labels=labels, coarse_labels=[0] * len(labels))
        (folder / part).write_bytes(batch)
    meta = {"fine_label_names": data.names, "coarse_label_names": ["things"]}
    (folder / "meta").write_bytes(pickle.dumps(meta, 2))
    return data


def write_svhn(folder):
    data = random_data((32, 32, 3), "012")
    for part, images, labels in data.parts():
        arrays = {"X": np.stack(images, axis=-1), "y": np.uint8([[d or 10] for d in labels])}
        scipy.io.savemat(folder / f"{part}_32x32.mat", arrays, do_compression=True)
    return data


def write_stl10(folder):
    data = random_data((96, 96, 3), ["plane", "bird", "car"])
    for part, images, labels in data.parts():
        (folder / f"{part}_X.bin").write_bytes(b"".join(image.tobytes("F") for image in images))
        (folder / f"{part}_y.bin").write_bytes(bytes(label + 1 for label in labels))
    (folder / "class_names.txt").write_text("\n".join(data.names) + "\n")
    return data


def write_tiny_imagenet(folder):
    data = random_data((64, 64, 3), ["n01443537", "n01629819", "n02124075"])
    data.train_labels.sort()
    (folder / "wnids.txt").write_text("\n".join(reversed(data.names)) + "\n")
    rows = []
    for part, images, labels in data.parts(test="val"):
        for index, label in enumerate(labels):
            name = data.names[label]
            place = folder / part / (name if part == "train" else "") / "images"
            place.mkdir(parents=True, exist_ok=True)
            path = place / f"{name if part == 'train' else 'val'}_{index}.JPEG"
            # The real data set has some grey images among the coloured ones.
            Image.fromarray(images[index]).convert("RGB" if index else "L").save(path)
            with Image.open(path) as saved:
                images[index] = saved.convert("RGB")
            rows += [f"{path.name}\t{name}\t0\t0\t63\t63\n"] if part == "val" else []
    (folder / "val" / "val_annotations.txt").write_text("".join(rows))
    return data


def write(name, folder):
    folder.mkdir(parents=True, exist_ok=True)
    return globals()[f"write_{name}"](folder)
