import io
import logging

import pytest


@pytest.fixture
def said(monkeypatch):
    """Returns what cljax has warned of since the last look. The command line bypasses `caplog`."""
    stream = io.StringIO()
    monkeypatch.setattr(logging.getLogger("cljax"), "handlers", [logging.StreamHandler(stream)])

    def look():
        text = stream.getvalue()
        stream.seek(0), stream.truncate()
        return text

    return look
