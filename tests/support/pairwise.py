"""Thinning a grid of cases, so that every two values still meet in some case."""

from itertools import combinations


def covering(cases):
    """The positions of a few of these dicts that have, between them, every pair that any has."""
    pairs = [set(combinations(map(repr, case.items()), 2)) for case in cases]
    unmet, chosen = set().union(*pairs), set()
    while unmet:
        best = max(range(len(cases)), key=lambda at: len(pairs[at] & unmet))
        chosen.add(best)
        unmet -= pairs[best]
    return chosen
