"""NVRTC's log of a failure, less the errors that only follow from another."""

import re

# Text that the user never wrote: NVRTC's own for a kernel's name, and labkit's for its signature.
_GENERATED = ("__nv_name_map(", "<launch>(")
_NEXT_ENTRY = re.compile(r"\n\n(?=\S)")
_ERROR = re.compile(r".*\b(?:error|fatal)(?: #[\w-]+)? *:")
_COUNT = re.compile(r"\d+ errors? detected in the compilation")


def causes(log: str) -> str:
    """Generated text is at fault only if the source is not, as when a template argument is misspelt."""
    entries = [entry for entry in _NEXT_ENTRY.split(log) if not _COUNT.match(entry)]
    own = [entry for entry in entries if not entry.startswith(_GENERATED)]
    if any(map(_ERROR.match, own)):
        return "\n\n".join(own)
    return next(filter(_ERROR.match, entries), log)
