"""Makes the README the site's first page, and carries along the sources that pages link to."""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
_LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#]+")


def on_config(config: Any) -> None:
    """Headings get the anchors that they have on GitHub."""

    def slugify(title: str, separator: str) -> str:
        return re.sub(r"[^\w -]", "", title.lower()).replace(" ", separator)

    config.mdx_configs.setdefault("toc", {})["slugify"] = slugify


def on_files(files: Any, config: Any) -> None:
    readme = (ROOT / "README.md").read_text("utf-8")
    files.append(File.generated(config, "index.md", content=readme))
    for page in files.documentation_pages():
        folder = Path(page.abs_src_path).parent if page.abs_src_path else ROOT
        for link in _LINK.findall(page.content_string):
            target = (folder / link).resolve()
            if target.is_file() and _place(target) not in files.src_uris:
                files.append(File.generated(config, _place(target), abs_src_path=str(target)))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    folder = Path(page.file.abs_src_path).parent if page.file.abs_src_path else ROOT

    def moved(link: re.Match[str]) -> str:
        return os.path.relpath(_place((folder / link[0]).resolve()), Path(page.file.src_uri).parent)

    return _LINK.sub(moved, markdown)


def _place(target: Path) -> str:
    """Where a file of the repository lies on the site."""
    if target == ROOT / "README.md":
        return "index.md"
    if target.is_relative_to(ROOT / "docs"):
        return target.relative_to(ROOT / "docs").as_posix()
    return f"source/{target.relative_to(ROOT).as_posix()}.txt"
