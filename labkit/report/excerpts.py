"""What an executed notebook gives to the report: its cells tagged "report"."""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit.text.markdown import escape

TAG = "report"


def read_excerpts(notebook: Path) -> list[bytes | str]:
    """PNG images as bytes and Markdown as text, in the notebook's order."""
    try:
        cells = json.loads(notebook.read_bytes())["cells"]
    except (OSError, ValueError, KeyError) as error:  # a killed run still deserves its report
        return [f"{escape(notebook.name)} could not be read: {escape(error)}"]
    return [part for cell in cells if TAG in cell["metadata"].get("tags", ()) for part in _parts(cell)]


def _parts(cell: dict[str, Any]) -> Iterator[bytes | str]:
    if cell["cell_type"] == "markdown":
        yield "".join(cell["source"])
    for output in cell.get("outputs", ()):
        data = output.get("data", {})
        if "image/png" in data:
            yield base64.b64decode("".join(data["image/png"]))
        elif "text/markdown" in data:
            yield "".join(data["text/markdown"])
