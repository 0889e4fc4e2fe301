"""The Python that a user runs to finalize an artifact. Every name goes in through `repr`."""

import re

from lance_cuvs import storage
from lance_cuvs.artifact_output import IvfPqArtifactOutput

# Any other option may be a secret, whatever its name.
_PUBLIC = re.compile(r"(\w+_)?(endpoint(_url)?|region|allow_http|account_name|timeout)", re.I)


def finalizing_code(artifact: IvfPqArtifactOutput, options: dict[str, str]) -> list[str]:
    uri = storage.canonical(artifact.artifact_uri)
    values = {key: _expression(key, options) for key in options}
    needs_environment = any(value.startswith("os.") for value in values.values())
    passed = ", storage_options=storage_options" if options else ""

    lines = ["# To finalize the index, run this Python:"]
    if needs_environment:
        lines.append("import os")
    lines += ["import lance", "from lance_cuvs import IvfPqArtifactOutput", ""]
    if options:
        entries = [f"    {key!r}: {value}," for key, value in values.items()]
        lines += ["storage_options = {", *entries, "}"]
    return [
        *lines,
        f"artifact = IvfPqArtifactOutput.load({uri!r}{passed})",
        "segment = artifact.write_segment()",
        f"dataset = lance.dataset(artifact.dataset_uri{passed})",
        "dataset.commit_existing_index_segments(**segment.commit_options(dataset))",
    ]


def _expression(key: str, options: dict[str, str]) -> str:
    value = options[key]
    is_public = _PUBLIC.fullmatch(key) and storage.redacted(value, options) == value
    if is_public or value.lower() in ("true", "false"):
        return repr(value)
    variable = re.sub(r"\W", "_", key).upper()
    return f"os.environ[{variable!r}]"
