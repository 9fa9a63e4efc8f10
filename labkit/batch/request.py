"""What was asked for, kept so that `--resume` need not be told again.

request.json is shared with its folder. What is taken out of it is kept in the user's own state folder.
"""

import json
import os
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labkit.runs.folder import REQUEST
from labkit.runs.redaction import redacted, shared_path
from labkit.runs.staging import replace_files


@dataclass(frozen=True)
class Request:
    notebooks: list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    strict: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Request":
        """What this user does not have, as on another machine, stays redacted."""
        try:
            fields = json.loads((folder / REQUEST).read_bytes())
            private = _read_private(fields.pop("private", None))
            shared = cls(**fields)
            return cls(
                [private["notebooks"].get(name, name) for name in shared.notebooks],
                {name: private["parameters"].get(name, value) for name, value in shared.parameters.items()},
                shared.strict,
            )
        except (ValueError, TypeError, AttributeError):
            raise ValueError(
                f"{folder / REQUEST} is damaged. Restore it, or replace its text with {{}}."
            ) from None

    def write(self, folder: Path) -> None:
        notebooks = {shared_path(name): name for name in self.notebooks}
        parameters = {name: redacted(value, name) for name, value in self.parameters.items()}
        private = {
            "notebooks": {shared: name for shared, name in notebooks.items() if shared != name},
            "parameters": {
                name: value for name, value in self.parameters.items() if parameters[name] != value
            },
        }
        fields = {"notebooks": list(notebooks), "parameters": parameters, "strict": self.strict}
        if any(private.values()):
            fields["private"] = _write_private(private)
        replace_files(folder, {REQUEST: json.dumps(fields, indent=1, default=str) + "\n"})


def _private_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "labkit", "requests")


def _read_private(name: str | None) -> dict[str, dict[str, Any]]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((_private_folder() / f"{uuid.UUID(name).hex}.json").read_bytes()))
    return {"notebooks": {}, "parameters": {}}


def _write_private(private: dict[str, Any]) -> str:
    """Under a new name each time, as a copy of the run's folder may still need the last."""
    name = uuid.uuid4().hex
    with suppress(OSError):  # a home that is read-only stops no run: --resume then asks for these
        _private_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path = _private_folder() / f"{name}.json"
        path.touch(mode=0o600)
        path.write_text(json.dumps(private, default=str))
    return name
