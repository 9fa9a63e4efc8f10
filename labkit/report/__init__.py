"""Plots, tables and the HTML page. They read rows and never launch anything."""
