"""The library's messages as the command words them: with options, and without secrets."""

import re
from collections.abc import Sequence
from itertools import pairwise

_KEYWORDS = (
    "artifact_uri|backend|batch_size|codes|column|dataset_uri|devices|ef|ef_construction|executor|"
    "filter|filter_nan|fragment_ids|host_memory_limit|index_type|k|m|max_bytes_per_row|max_iters|"
    "max_rows|memory_limit|metric_type|min_recall|name|nprobes|num_bits|num_partitions|num_queries|"
    "num_sub_vectors|overwrite|ray_address|rebuild|rebuild_if_needed|refine_factor|sample_rate|seed|"
    "target_partition_size|target_recall|approx_mode|ivf_centroids|quantized_refine_factor|search_effort"
)
# The first branch steps over quoted names, which are the user's own text.
_KEYWORD = re.compile(rf"(?<!\w)'[^']*'|(?<!\S)({_KEYWORDS})(=True|=\"\w+\"|=|(?=[ ,;]|\.?$))")
_PAIR = re.compile(r"(?<![^=,\s])([\w.-]+)\s*=(?=\s*(.*\S))", re.DOTALL)
_JSON_PAIR = re.compile(r"""([\w.-]+)["']\s*:\s*["']([^"']+)""")
_OPEN_PAIR = re.compile(r"([\w.-]+)\s*=\s*$")
_STRAY_WORDS = re.compile(
    r"(unexpected extra argument|No such command|No such option(?!:? '?--[a-z-]+(['. ]|$))).*", re.S
)


def typed_pairs(words: Sequence[str]) -> dict[str, str]:
    """Return each KEY=VALUE of a command line, even of one that does not parse, for `redacted`."""
    pairs = {
        f"{at} {name}": value
        for at, word in enumerate(words)
        for name, value in (*_PAIR.findall(word), *_JSON_PAIR.findall(word))
    }
    # `KEY= VALUE`, with a space, makes the value a word of its own.
    for at, (word, following) in enumerate(pairwise(words)):
        if name := _OPEN_PAIR.search(word):
            pairs[f"{at} {name[1]}"] = following
    return pairs


def without_stray_words(usage_message: str) -> str:
    return _STRAY_WORDS.sub(r"\1, not shown as it may be a secret", usage_message)


def option_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def with_flags(message: str) -> str:
    """Respell the keyword arguments in one of the library's messages as options."""

    def respelt(found: re.Match[str]) -> str:
        if not found[1] or not (found[2] or "_" in found[1] or found[1] in ("nprobes", "ef")):
            return found[0]
        value = "" if found[2] == "=True" else found[2].replace("=", " ").replace('"', "")
        return option_name(found[1]) + value

    return re.sub(r"([Rr]epeat the) call", r"\1 command", _KEYWORD.sub(respelt, message))
