"""Adapts the pages of docs/, which are written to be read in the repository too, to the MkDocs site."""

import logging
import re
from pathlib import Path
from typing import Any

_LOG = logging.getLogger("mkdocs.hooks")
_LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\((\.\./[^)#]*)[^)]*\)")
_TABLE_MARKER = re.compile(r"^<!-- \w+ -->$", re.MULTILINE)


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Turns links that leave docs/ into plain text, since the site lacks their targets. A missing file still warns.

    Also drops the comments around generated tables, since Python-Markdown needs a blank line there.
    """

    def text_of(link: re.Match[str]) -> str:
        if not (Path(page.file.abs_src_path).parent / link[2]).exists():
            _LOG.warning("Doc file '%s' links to '%s', which does not exist.", page.file.src_uri, link[2])
        return link[1]

    return _TABLE_MARKER.sub("", _LINK_OUT_OF_DOCS.sub(text_of, markdown))
