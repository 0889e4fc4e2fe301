"""`tune`: which index, searched how, reaches a recall soonest."""
