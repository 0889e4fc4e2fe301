"""`pixi run try-pylance`, on a release that is known to differ."""

import subprocess

from fresh_environments import CHECKOUT


def test_an_older_release_fails_with_the_names_of_what_it_lacks():
    name = "test_current_version_has_the_time_of_the_commit_in_nanoseconds"
    test = f"tests/lance_io/test_internals.py::{name}"
    command = [CHECKOUT / ".pixi/envs/jit/bin/python", "tools/try_pylance.py", "13.0.0", test]
    ran = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    changes, _, failures = ran.stdout.partition("Checks that fail")
    assert ran.returncode == 1, ran.stderr
    assert "_Dataset.current_version is gone" in changes and "Index lost" in changes
    assert "no attribute 'current_version'" in failures and name in failures
