"""Run as `killed_builds.py JOB TEMPLATE OUT`: OUT/n is TEMPLATE after a kill at step n of JOB.

A step is a rename or a deletion, which is how every change of an artifact takes effect. The last
directory is that of the first run that got through.
"""

import os
import shutil
import signal
import sys
import warnings
from itertools import count
from pathlib import Path

import made_up
from lance_cuvs.artifact import StoredArtifact


def run(job, root):
    if job == "download":
        return StoredArtifact.load(root.parent.parent / "original").download(root)
    return made_up.built(root, overwrite=job == "overwrite")


def die_at(step, root):
    steps = count()

    def audit(event, arguments):
        changes = event in ("os.rename", "os.remove") and os.path.exists(arguments[0])
        if changes and root in Path(arguments[0]).parents and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)


def main(job, template, out):
    # Forking saves the imports, lazy ones included, for each kill. Only children use Lance.
    warnings.simplefilter("ignore")
    made_up.training()
    for step in count():
        root = shutil.copytree(template, Path(out, f"{step:03}"))
        if os.fork() == 0:
            die_at(step, root)
            run(job, root)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
            return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
