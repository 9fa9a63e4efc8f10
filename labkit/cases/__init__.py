"""Recipes for calls: shapes, dtypes, layouts and values, and how people spell them."""
