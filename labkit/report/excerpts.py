"""What an executed notebook gives to the report: its cells tagged "report"."""

import base64
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from labkit.text.markdown import escape

TAG = "report"
# As templates/summary.md writes them.
_QUOTED = re.compile(r"^<!-- cells of (\S+) -->$(.*?)^<!-- end of \1 -->$", re.MULTILINE | re.DOTALL)
_PICTURE = re.compile(r"^!\[.*\]\((plots/[a-z0-9_-]+\.png)\)$", re.MULTILINE)


def read_excerpts(notebook: Path) -> list[bytes | str]:
    """PNG images as bytes and Markdown as text, in the notebook's order."""
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
    except (OSError, ValueError, KeyError) as error:  # a killed run still deserves its report
        return [f"{escape(notebook.name)} could not be read: {escape(error)}"]
    return [part for cell in cells if TAG in cell["metadata"].get("tags", ()) for part in _parts(cell)]


def quoted_in(summary: Path) -> dict[str, list[bytes | str]]:
    """An earlier report's excerpts, by notebook. They are all that a run keeps, without its notebooks."""
    found = _QUOTED.findall(summary.read_text(encoding="utf-8", errors="replace"))
    return {unquote(name): list(_quoted_parts(text, summary.parent)) for name, text in found}


def _quoted_parts(text: str, folder: Path) -> Iterator[bytes | str]:
    for number, piece in enumerate(_PICTURE.split(text)):
        if number % 2 and (folder / piece).is_file():
            yield (folder / piece).read_bytes()
        elif not number % 2 and piece.strip():
            yield piece


def _parts(cell: dict[str, Any]) -> Iterator[bytes | str]:
    if cell["cell_type"] == "markdown":
        yield "".join(cell["source"])
    for output in cell.get("outputs", ()):
        data = output.get("data", {})
        if "image/png" in data:
            yield base64.b64decode("".join(data["image/png"]))
        elif "text/markdown" in data:
            yield "".join(data["text/markdown"])
