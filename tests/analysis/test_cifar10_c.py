"""CIFAR-10-C as small files in the published format. Downloads come from a server on 127.0.0.1."""

import functools
import hashlib
import http.server
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import known_methods
import numpy as np
import pytest

from cljax import UserError
from cljax.analysis import analyze, cifar10_c
from cljax.data.images import ImageFormat

# The archive's files, in alphabetical order.
FILES = """brightness contrast defocus_blur elastic_transform fog frost gaussian_blur gaussian_noise
glass_blur impulse_noise jpeg_compression motion_blur pixelate saturate shot_noise snow spatter
speckle_noise zoom_blur"""
NAMES = "airplane automobile bird cat deer dog frog horse ship truck"
LABELS = np.array([3, 8, 0, 6, 1, 9, 5, 7, 4, 2], np.uint8)
NATIVE = ImageFormat(32, 32, 3)


def images_with_mistakes(count):
    """Ten images that show their label to `known_methods.corner`, but for the first `count`."""
    shown = (LABELS + (np.arange(10) < count)) % 10
    return np.broadcast_to(shown[:, None, None, None], (10, 32, 32, 3)).astype(np.uint8)


def write_corrupted(folder):
    """Fog has 2, 4, 6, 8 and 10 mistakes by severity. Every other kind has 1, 2, 3, 4 and 5."""
    folder.mkdir(parents=True)
    np.save(folder / "labels.npy", np.tile(LABELS, 5))
    for kind in FILES.split():
        mistakes = (2 if kind == "fog" else 1) * np.arange(1, 6)
        np.save(folder / f"{kind}.npy", np.concatenate(list(map(images_with_mistakes, mistakes))))
    return folder


def write_cifar10(folder):
    folder.mkdir(parents=True)
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": NAMES.split()}))
    batch = {"data": images_with_mistakes(1).reshape(10, -1), "labels": LABELS.tolist()}
    for name in ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]:
        (folder / name).write_bytes(pickle.dumps(batch))


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Publishes the archive, and records the requests for it."""
    site, requests = tmp_path / "site", []
    write_corrupted(site / "CIFAR-10-C")
    shutil.make_archive(site / "CIFAR-10-C", "tar", site, "CIFAR-10-C")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    httpd = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site))
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(cifar10_c, "URL", f"http://127.0.0.1:{httpd.server_port}/CIFAR-10-C.tar")
    md5 = hashlib.md5((site / "CIFAR-10-C.tar").read_bytes()).hexdigest()
    monkeypatch.setattr(cifar10_c, "MD5", md5)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("CLJAX_DATA_DIR", str(tmp_path / "data"))
    yield requests
    httpd.shutdown()
    httpd.server_close()


def test_a_run_downloads_only_when_asked_and_gets_the_mce_worked_out_by_hand(tmp_path, server):
    write_cifar10(tmp_path / "data" / "cifar10")
    run = known_methods.train("corner", "cifar10", tmp_path / "run")
    (unasked,) = analyze(run)
    assert "--only corruptions" in unasked.skipped["corruptions"]
    assert not server
    for _ in range(2):
        result = analyze(run, "corruptions")[0].results["corruptions"]
    assert server == ["/CIFAR-10-C.tar"]
    mce = (18 * 30 + 60) / 19
    assert result["summary"] == pytest.approx(
        {"mCE": mce, "Relative mCE": mce - 10, "Clean error": 10}
    )
    assert result["details"]["errors_by_severity"]["fog"] == pytest.approx([20, 40, 60, 80, 100])


@pytest.mark.parametrize(
    "fields", [{"data__validation_fraction": 0.2}, {"scenario__class_order": (0, 1, 2, 3)}]
)
def test_a_validation_run_or_a_part_of_cifar10_gets_generated_corruptions(fields, tmp_path):
    write_cifar10(tmp_path / "data" / "cifar10")
    write_corrupted(tmp_path / "data" / "CIFAR-10-C")
    run = known_methods.train("corner", "cifar10", tmp_path / "run", **fields)
    result = analyze(run, "corruptions")[0].results["corruptions"]
    assert "not comparable with CIFAR-10-C" in result["title"]
    assert "mCE" not in result["summary"]


def test_the_reader_follows_a_runs_class_order_and_image_format(tmp_path):
    folder, names = tmp_path / "site" / "CIFAR-10-C", NAMES.split()[::-1]
    examples = cifar10_c.read(folder, "fog", 2, names, ImageFormat(16, 16, 1))
    np.testing.assert_array_equal(examples.labels, 9 - LABELS)
    np.testing.assert_array_equal(examples.images(), images_with_mistakes(4)[:, :16, :16, :1])


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("fog.npy", lambda path: path.write_bytes(path.read_bytes()[:5000])),
        ("fog.npy", lambda path: np.save(path, np.load(path)[:10])),
        ("fog.npy", lambda path: np.save(path, np.load(path) / 255)),
        ("labels.npy", lambda path: np.save(path, np.load(path) + 1)),
    ],
)
def test_a_damaged_file_is_named(file, damage, tmp_path):
    folder = tmp_path / "site" / "CIFAR-10-C"
    damage(folder / file)
    with pytest.raises(UserError, match=f"Cannot read .*{file}"):
        cifar10_c.read(folder, "fog", 1, NAMES.split(), NATIVE)


def test_four_at_once_share_one_download(server):
    barrier = threading.Barrier(4)

    def labels(_):
        barrier.wait()
        return cifar10_c.read(cifar10_c.download(), "fog", 1, NAMES.split(), NATIVE).labels

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(labels, range(4))), [LABELS] * 4)
    assert server == ["/CIFAR-10-C.tar"]


def test_an_archive_put_there_by_hand_is_unpacked_without_a_request(tmp_path, server):
    cifar10_c.home().mkdir(parents=True)
    shutil.copy(tmp_path / "site" / "CIFAR-10-C.tar", cifar10_c.home())
    assert cifar10_c.find() is None
    assert cifar10_c.download() == cifar10_c.find()
    assert not server


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "does not have the MD5 sum"),
        (lambda path: path.unlink(), "the download failed"),
    ],
)
def test_a_failed_download_leaves_nothing_behind(damage, message, tmp_path):
    damage(tmp_path / "site" / "CIFAR-10-C.tar")
    with pytest.raises(UserError, match=message):
        cifar10_c.download()
    assert {path.name for path in cifar10_c.home().iterdir()} <= {".lock"}
