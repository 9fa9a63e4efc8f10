"""Named sets of cases to time."""
