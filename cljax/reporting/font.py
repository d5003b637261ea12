"""The figures' font."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import matplotlib
from fontTools.ttLib import TTFont
from matplotlib.font_manager import FontEntry, fontManager

_FAMILY = "cljax figures"


@functools.cache
def plain_family() -> str:
    """Registers Matplotlib's DejaVu Sans without its ligatures and other layout tables.

    Every PDF would parse those anew to embed the font, which is a third of a report's time.
    """
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    whole = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    with TTFont(whole, recalcTimestamp=False) as font:
        for table in ("GSUB", "GPOS", "GDEF", "MATH"):
            del font[table]
        font.save(file := Path(folder, whole.name))
    fontManager.ttflist.append(
        FontEntry(fname=str(file), name=_FAMILY, weight=400, size="scalable")
    )
    return _FAMILY
