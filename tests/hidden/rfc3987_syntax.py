"""Hides an optional library of jsonschema's. Its import takes seconds, in each process that uses Jupyter."""

raise ImportError("The tests hide rfc3987_syntax.")
