"""Checks of the whole data sets. Each is skipped unless $CLJAX_DATA_DIR holds its files."""

import os

import numpy as np
import pytest
from published import load

from cljax.data import download


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    def skip(name, folder):
        pytest.skip(f"$CLJAX_DATA_DIR does not hold {name}")

    monkeypatch.setattr(download, "download", skip)


needs_data = pytest.mark.skipif(not os.environ.get("CLJAX_DATA_DIR"), reason="no $CLJAX_DATA_DIR")


def channel_means(examples):
    return examples.images().mean(axis=(0, 1, 2), dtype=np.float64)


@needs_data
def test_mnist():
    data = load("mnist")
    assert (len(data.train), len(data.test), data.train.image_shape) == (60000, 10000, (28, 28, 1))
    assert data.train.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert channel_means(data.train) / 255 == pytest.approx([0.1307], abs=1e-4)

    sample = load("mnist_sample")
    for part, whole, count in (sample.train, data.train, 1000), (sample.test, data.test, 200):
        for digit in range(10):
            first = whole.of_classes([digit]).read(np.arange(count))
            np.testing.assert_array_equal(part.of_classes([digit]).images(), first)


@needs_data
def test_fashion_mnist():
    data = load("fashion_mnist")
    assert np.bincount(data.train.labels).tolist() == [6000] * 10
    assert np.bincount(data.test.labels).tolist() == [1000] * 10
    assert data.class_names[data.train.labels[0]] == "Ankle boot"
    assert channel_means(data.train) / 255 == pytest.approx([0.2860], abs=1e-4)


@needs_data
def test_cifar10():
    data = load("cifar10")
    assert np.bincount(data.train.labels).tolist() == [5000] * 10
    assert np.bincount(data.test.labels).tolist() == [1000] * 10
    assert (data.class_names[0], data.class_names[9]) == ("airplane", "truck")
    assert channel_means(data.train) == pytest.approx([125.307, 122.950, 113.865], abs=1e-3)


def test_the_bundled_sample_has_1000_and_200_images_of_each_digit():
    data = load("mnist_sample")
    assert data.class_names == list("0123456789")
    assert np.bincount(data.train.labels).tolist() == [1000] * 10
    assert np.bincount(data.test.labels).tolist() == [200] * 10


@needs_data
def test_tiny_imagenet():
    data = load("tiny_imagenet")
    assert np.bincount(data.train.labels).tolist() == [500] * 200
    assert np.bincount(data.test.labels).tolist() == [50] * 200
    assert data.train.image_shape == (64, 64, 3)
    assert data.class_names[data.test.labels[0]] == "n03444034"
