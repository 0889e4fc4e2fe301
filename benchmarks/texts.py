"""The texts of the workload `real`."""

import re
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

_WORD = re.compile("[a-z]{2,}")


def _pairs(first: int, path: Path) -> list[tuple[str, str]]:
    """A file's texts, each after its set of words."""
    lines = map(str.strip, path.read_text(errors="ignore").splitlines())
    long, found = [line for line in lines if len(line) > 25], []
    for at in range(first, len(long) - 1, 2):
        text = " ".join(long[at : at + 2])[:300]
        if len(words := _WORD.findall(text.lower())) >= 8:
            found.append((" ".join(sorted(set(words))), text))
    return found


def texts(count: int) -> list[str]:
    """Pairs of lines, no two with the same words. If those run out, the pairs in between."""
    paths, found = sorted(Path(sysconfig.get_paths()["purelib"]).rglob("*.py")), {}
    with ProcessPoolExecutor() as pool:
        for first in (0, 1):
            for pairs in pool.map(partial(_pairs, first), paths, chunksize=32):
                for key, text in pairs:
                    found.setdefault(key, text)
                if len(found) >= count:
                    pool.shutdown(cancel_futures=True)
                    return list(found.values())[:count]
    return list(found.values())
