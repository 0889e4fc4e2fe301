"""Make the vectors of the workload `real`. Needs a GPU, torch and transformers.

They are sentence embeddings of the installed Python packages' prose and code, in file order, so
that rows are clustered by their source as in a real table.
"""

import argparse
from itertools import islice
from pathlib import Path

from benchmarks.texts import texts

_TOKENS, _BATCH = 48, 8192
_WANTED = 1_002_000
"""The workload's rows and its queries."""


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.embed", description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--folder", type=Path, required=True, help="where to put real.npy")
    args = parser.parse_args()
    left, parts = iter(texts(_WANTED)), []
    # Only now: a process that has loaded these is not safe to fork.
    import numpy as np
    import torch
    from transformers import AutoModel, AutoTokenizer

    torch.set_grad_enabled(False)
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
    if len(vectors) < _WANTED:
        parser.error(f"the installed packages hold {len(vectors):,} texts, not {_WANTED:,}")
    args.folder.mkdir(parents=True, exist_ok=True)
    np.save(args.folder / "real.npy", vectors)


if __name__ == "__main__":
    main()
