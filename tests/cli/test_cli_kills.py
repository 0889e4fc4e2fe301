"""Two `index` commands and a writer at once, with kills: no version has a wrong index."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import lance
import numpy as np
import pytest

import audits
from lance_cuvs.cli import main

KILLS = int(os.environ.get("LANCE_CUVS_KILLS", 2))
OPTIONS = ["--backend=cpu", "--no-progress", "--json"]
NIGHTS = """
import itertools, sys
from lance_cuvs.cli import main
for night in itertools.count(1):
    main(sys.argv[1:] + ["--rebuild"] * (night % 5 == 0))
"""
WRITES = [audits.append] * 3 + [audits.update_vectors, audits.compact, audits.compact_deferred]


def lines_up_to_an_update(child, uri):
    """On a busy machine, a rebuild may come first and take every row that was written."""
    action = "rebuild"
    for _ in range(1000):
        if action == "rebuild":
            with suppress(OSError):
                audits.append(lance.dataset(uri))
        yield (line := child.stdout.readline())
        if (action := json.loads(line).get("action")) in ("update", None):
            return


@pytest.mark.kills
@pytest.mark.timeout(300 + 10 * KILLS)
@pytest.mark.parametrize("index_type", ["IVF_FLAT", "IVF_HNSW_FLAT"])
def test_every_version_is_right_and_the_next_run_finishes(tmp_path, index_type):
    options = [f"--index-type={index_type}", *OPTIONS]
    uri, rng = audits.create(tmp_path).uri, np.random.default_rng(0)
    printed = []
    for _ in range(0, KILLS, 2):
        with ExitStack() as stack:
            command = [sys.executable, "-c", NIGHTS, "index", uri, *options]
            children = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
            for child in children:
                stack.enter_context(child)
                stack.callback(child.kill)
            printed += [child.stdout.readline() for child in children]
            for child in children:
                if child is children[-1]:  # the other is gone, and cannot take the rows
                    printed += lines_up_to_an_update(child, uri)
                for write in rng.choice(WRITES, 6):
                    time.sleep(rng.uniform(0, 0.15))
                    with suppress(OSError):  # a writer can lose a race too
                        write(lance.dataset(uri))
                child.kill()
                printed += child.stdout.read().split(b"\n")[:-1]

    assert main(["index", uri, *options]) == 0
    dataset = lance.dataset(uri)
    assert audits.unindexed(dataset) == 0 and len(audits.segment_uuids(dataset)) <= 3
    for version in range(1, dataset.version + 1):
        audits.assert_right(dataset.checkout_version(version))
    documents = [json.loads(line) for line in printed]
    assert [each["error"] for each in documents if "error" in each] == []
    assert "update" in {each["action"] for each in documents}
