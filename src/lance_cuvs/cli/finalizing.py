"""The Python that a user runs to finalize an artifact. Every name goes in through `repr`."""

import re

from lance_cuvs.api.artifact_output import IvfPqArtifactOutput
from lance_cuvs.lance_io import storage


def finalizing_code(
    artifact: IvfPqArtifactOutput, options: dict[str, str], artifact_options: dict[str, str]
) -> list[str]:
    uri = storage.canonical(artifact.artifact_uri)
    settings, for_dataset = [], ""
    if options:
        settings += _assignment("storage_options", options, prefix="")
        for_dataset = ", storage_options=storage_options"
    for_artifact = for_dataset
    if artifact_options != options:
        settings += _assignment("artifact_storage_options", artifact_options, prefix="ARTIFACT_")
        for_artifact += ", artifact_storage_options=artifact_storage_options"

    imports = ["import lance", "from lance_cuvs import IvfPqArtifactOutput"]
    if any("os.environ[" in line for line in settings):
        imports.insert(0, "import os")
    return [
        "# To finalize the index, run this Python:",
        *imports,
        "",
        *settings,
        f"artifact = IvfPqArtifactOutput.load({uri!r}{for_artifact})",
        "segment = artifact.write_segment()",
        f"dataset = lance.dataset(artifact.dataset_uri{for_dataset})",
        "dataset.commit_existing_index_segments(**segment.commit_options(dataset))",
    ]


def _assignment(name: str, options: dict[str, str], prefix: str) -> list[str]:
    """Secrets are read from environment variables, whose names begin with `prefix`."""
    entries = [f"    {key!r}: {_expression(key, options, prefix)}," for key in options]
    return [f"{name} = {{", *entries, "}"]


def _expression(key: str, options: dict[str, str], prefix: str) -> str:
    value = options[key]
    if key in storage.public_options(options) and storage.redacted(value, options) == value:
        return repr(value)
    variable = prefix + re.sub(r"\W", "_", key).upper()
    return f"os.environ[{variable!r}]"
