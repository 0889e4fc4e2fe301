"""Planning a job within its memory, and running it in lanes."""
