"""The public calls that build. Each checks every argument before any data is read."""
