"""Every address here is that of a server which the test starts on 127.0.0.1."""

import errno
import functools
import hashlib
import http.server
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import published
import pytest
from published import load

from cljax import UserError
from cljax.data import download
from cljax.data.readers.publishers import LAYOUTS
from cljax.errors import CljaxError

ARCHIVES = {
    "cifar10": ("cifar-10-python", "gztar", "cifar-10-batches-py"),
    "tiny_imagenet": ("tiny-imagenet-200", "zip", "tiny-imagenet-200"),
}
REAL_FILES = {
    name: {url.rpartition("/")[2] for url in urls} for name, urls in download.DOWNLOADS.items()
}


class Publisher:
    def __init__(self, folder):
        self.folder, self.requests = folder, []
        folder.mkdir()

        class Handler(http.server.SimpleHTTPRequestHandler):
            def log_request(handler, *_):
                self.requests.append(handler.path)

        self._server = http.server.HTTPServer(
            ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
        )
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name):
        if name in ARCHIVES:
            archive, kind, subfolder = ARCHIVES[name]
            unpacked = self.folder.parent / "unpacked"
            expected = published.write(name, unpacked / subfolder)
            shutil.make_archive(self.folder / archive, kind, unpacked, subfolder)
        else:
            expected = published.write(name, self.folder)
        download.DOWNLOADS[name] = {
            self.url + file: hashlib.md5((self.folder / file).read_bytes()).hexdigest()
            for file in sorted(REAL_FILES[name])
        }
        return expected

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


@pytest.fixture(autouse=True)
def publisher(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "DOWNLOADS", {})
    monkeypatch.setenv("CLJAX_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    publisher = Publisher(tmp_path / "served")
    yield publisher
    publisher.stop()


def test_every_named_data_set_has_a_download():
    assert REAL_FILES.keys() == LAYOUTS.keys()


@pytest.mark.parametrize("name", ["mnist", "svhn", *ARCHIVES])
def test_an_absent_data_set_is_downloaded_once(name, publisher, capsys):
    expected = publisher.publish(name)
    expected.check(load(name))
    expected.check(load(name))
    assert sorted(publisher.requests) == sorted(f"/{file}" for file in REAL_FILES[name])
    assert "100%" in capsys.readouterr().err


def test_only_the_missing_file_is_downloaded(publisher, tmp_path):
    expected = publisher.publish("svhn")
    shutil.copytree(publisher.folder, tmp_path / "data" / "svhn")
    (tmp_path / "data" / "svhn" / "test_32x32.mat").unlink()
    expected.check(load("svhn"))
    assert publisher.requests == ["/test_32x32.mat"]


def test_a_wrong_checksum_is_refused_and_nothing_is_kept(publisher, tmp_path):
    publisher.publish("cifar10")
    (publisher.folder / "cifar-10-python.tar.gz").write_bytes(b"<html>Moved</html>")
    with pytest.raises(UserError, match="does not have the MD5 sum"):
        load("cifar10")
    assert {path.name for path in (tmp_path / "data" / "cifar10").iterdir()} <= {".lock"}


@pytest.mark.parametrize("fault", ["no server", "not found"])
def test_a_failed_download_says_which_files_to_put_where(fault, publisher, tmp_path):
    publisher.publish("mnist")
    publisher.stop() if fault == "no server" else shutil.rmtree(publisher.folder)
    with pytest.raises(UserError) as caught:
        load("mnist")
    for part in (*REAL_FILES["mnist"], publisher.url, str(tmp_path / "data" / "mnist")):
        assert part in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 3


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_put_there_by_hand_needs_no_server(name, publisher, tmp_path):
    expected = publisher.publish(name)
    publisher.stop()
    shutil.copytree(publisher.folder, tmp_path / "data" / name)
    expected.check(load(name))


@pytest.mark.parametrize("name", ARCHIVES)
def test_four_at_once_download_and_unpack_once(name, publisher, tmp_path, monkeypatch):
    """The lock is the system's, so threads meet in it as processes do."""
    expected, fetches, barrier = publisher.publish(name), [], threading.Barrier(4)
    retrieve = download.pooch.retrieve
    monkeypatch.setattr(
        download.pooch, "retrieve", lambda *a, **k: fetches.append(retrieve(*a, **k))
    )

    def start(_):
        barrier.wait()
        download.download(name, tmp_path / "data" / name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(start, range(4)))
    expected.check(load(name))
    assert len(fetches) == len(publisher.requests) == 1


def test_a_full_disk_is_not_blamed_on_the_download(publisher, monkeypatch):
    def fill_up(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    publisher.publish("cifar10")
    monkeypatch.setattr(download.pooch.Untar, "__call__", fill_up)
    with pytest.raises(CljaxError, match=r"No space left on device.\n.*Make room"):
        load("cifar10")


def test_a_deleted_file_is_restored_from_the_archive(publisher, tmp_path):
    expected = publisher.publish("cifar10")
    load("cifar10")
    next((tmp_path / "data").rglob("data_batch_2")).unlink()
    expected.check(load("cifar10"))
    assert len(publisher.requests) == 1


def test_a_truncated_archive_put_there_by_hand_is_named(publisher, tmp_path):
    publisher.publish("cifar10")
    publisher.stop()
    archive = shutil.copytree(publisher.folder, tmp_path / "data" / "cifar10")
    archive /= "cifar-10-python.tar.gz"
    archive.write_bytes(archive.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"cifar-10-python\.tar\.gz is truncated or damaged"):
        load("cifar10")
    assert archive.exists()
