"""Reading Lance datasets, reaching their storage, and all that is private to pylance."""
