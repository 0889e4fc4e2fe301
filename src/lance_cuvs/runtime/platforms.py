"""The operating systems that the library runs on."""

import sys

from lance_cuvs.runtime.errors import BackendUnavailableError


def require_platform() -> None:
    """Raise before another system fails on some import, or halfway through a build."""
    if sys.platform not in ("linux", "darwin"):
        name = "Windows" if sys.platform == "win32" else sys.platform
        raise BackendUnavailableError(
            "unsupported_platform",
            f"lance-cuvs does not run on {name}. It needs Linux, as in a container or under WSL 2; "
            "on macOS it runs without a GPU.",
        )
