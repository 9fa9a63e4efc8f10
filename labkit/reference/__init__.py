"""The results that a case should give."""
