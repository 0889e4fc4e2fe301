"""Turning a column's rows into a model, an artifact or a segment's files."""
