"""Lance's index files: their layout, writing them, and the checks before a commit."""
