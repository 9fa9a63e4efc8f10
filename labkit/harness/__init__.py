"""Where work runs, and who records it."""
