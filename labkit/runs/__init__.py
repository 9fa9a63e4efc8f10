"""Results as data: rows, their folder, and comparisons. Nothing here launches."""
