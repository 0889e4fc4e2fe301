"""Make the vectors of the workload `real`. Needs a GPU, torch and transformers.

They are sentence embeddings of the installed Python packages' prose and code, in file order, so
that rows are clustered by their source as in a real table.
"""

import argparse
import multiprocessing
import re
import sysconfig
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.workloads import QUERIES, WORKLOADS

_WORD = re.compile("[a-z]{2,}")
_TOKENS, _BATCH = 48, 8192


def _pairs(first: int, path: Path) -> list[tuple[int, str]]:
    """A file's texts, each after the hash of its words."""
    lines = map(str.strip, path.read_text(errors="ignore").splitlines())
    long, found = [line for line in lines if len(line) > 25], []
    for at in range(first, len(long) - 1, 2):
        text = " ".join(long[at : at + 2])[:300]
        if len(words := _WORD.findall(text.lower())) >= 8:
            found.append((hash(frozenset(words)), text))
    return found


def texts(count: int) -> list[str]:
    """Pairs of lines, no two with the same words. If those run out, the pairs in between."""
    paths, found = sorted(Path(sysconfig.get_paths()["purelib"]).rglob("*.py")), {}
    with multiprocessing.get_context("fork").Pool() as pool:  # forks hash text alike
        for first in (0, 1):
            for pairs in pool.imap(partial(_pairs, first), paths, 32):
                for key, text in pairs:
                    found.setdefault(key, text)
                if len(found) >= count:
                    return list(found.values())[:count]
    return list(found.values())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.embed", description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--folder", type=Path, required=True, help="where to put real.npy")
    args = parser.parse_args()
    wanted, parts = WORKLOADS["real"].rows + QUERIES, []
    left = iter(texts(wanted))
    tokenizer = AutoTokenizer.from_pretrained(args.model).backend_tokenizer
    tokenizer.enable_truncation(_TOKENS)
    tokenizer.enable_padding(length=_TOKENS)
    model = AutoModel.from_pretrained(args.model).half().cuda().eval()

    while batch := list(islice(left, _BATCH)):
        ids = np.array([each.ids for each in tokenizer.encode_batch_fast(batch)])
        tokens = torch.from_numpy(ids).cuda()
        mask = tokens != 0
        states = model(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
        parts.append(torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=1))
    vectors = torch.cat(parts).cpu().numpy()
    if len(vectors) < wanted:
        parser.error(f"the installed packages hold {len(vectors):,} texts, not {wanted:,}")
    args.folder.mkdir(parents=True, exist_ok=True)
    np.save(args.folder / "real.npy", vectors)


if __name__ == "__main__":
    main()
