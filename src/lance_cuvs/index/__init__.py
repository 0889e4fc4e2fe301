"""A table's index over time: building, updating, judging and committing it."""
