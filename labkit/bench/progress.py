"""Progress by case, with the time left."""

from tqdm.auto import tqdm


def progress_bar(total: int) -> tqdm:
    """A widget in a notebook, a bar on a terminal, and nothing elsewhere. It goes away at the end."""
    return tqdm(total=total, unit="case", leave=False, disable=None, delay=0.5)
