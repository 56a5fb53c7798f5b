"""A stand-in for torch's `varlen_attn`, which has no CPU kernel."""

import torch


def documented_varlen(query, keys, values, cu_seq_q, cu_seq_k, max_q, max_k, **options):
    """What torch documents of it, written out. A band is aligned at the last key."""
    cu_q, cu_k = cu_seq_q, cu_seq_k
    (left, right), outputs, sums = options["window_size"], [], []
    assert cu_q.dtype == cu_k.dtype == options["seqused_k"].dtype == torch.int32
    assert options["enable_gqa"] and options["num_splits"] == 1
    group, scale = query.shape[1] // keys.shape[1], options["scale"] or query.shape[2] ** -0.5
    for i, num_keys in enumerate(options["seqused_k"].tolist()):
        own, seen = query[cu_q[i] : cu_q[i + 1]], slice(cu_k[i], cu_k[i] + num_keys)
        assert 0 < len(own) <= max_q and 0 < num_keys <= max_k
        ahead = torch.arange(num_keys) - torch.arange(num_keys - len(own), num_keys)[:, None]
        mask = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
        own_keys, own_values = (each[seen].repeat_interleave(group, 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", own, own_keys).mul(scale).where(mask, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), own_values))
        sums.append(scores.logsumexp(2))
    # Heads come first in the log-sum-exp, as in torch's own meta kernel.
    output, lse = torch.cat(outputs), torch.cat(sums, dim=1)
    return (output, lse) if options["return_aux"].lse else output
