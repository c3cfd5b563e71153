"""A MkDocs hook. The site holds docs/ alone, so a link that leaves it becomes the file's path."""

import re

LINK = re.compile(r"(?<!!)\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")


def as_path(link):
    text, path = link.groups()
    return f"`{path}`" if path.endswith(text.strip("`")) else f"{text} (`{path}`)"


def on_page_markdown(markdown, **_):
    return LINK.sub(as_path, markdown)
