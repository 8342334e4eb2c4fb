"""The log-probabilities of a prompt's own tokens, which take the logits of all its rows, and not only of the last.

Such a prompt reads nothing from the prefix cache, which has no logits. Each step's logits are reduced at once to a few
numbers a row, and the scheduler keeps those rows as few as a full step of decoding has.
"""

import torch
from torch import Tensor

from quartet_server.engine.generation.sequence import Sequence
from quartet_server.engine.runner import not_finite
from quartet_server.kernels.sampling import without_nan
from quartet_server.kernels.transfer import upload
from quartet_server.wire.errors import ServingError


def score_rows(sequence: Sequence, logits: Tensor) -> bytes | ServingError:
    """Takes the logits of a sequence's next rows, and returns the rows of `wire.prompt_logprobs` that follow."""
    first = sequence.computed + 1
    next_tokens = upload(torch.tensor(sequence.tokens[first : first + len(logits)]), logits.device)
    scores = without_nan(logits).log_softmax(-1, dtype=torch.float32)
    top_scores, top_ids = scores.topk(sequence.generation.prompt_logprobs or 0)
    kept_scores = torch.cat([scores.gather(1, next_tokens[:, None]), top_scores], dim=1).cpu()
    if kept_scores.isnan().any():
        return not_finite("logits")
    rows = torch.cat([kept_scores.view(torch.int32), top_ids.to("cpu", torch.int32)], dim=1)
    return rows.numpy().astype("<i4").tobytes()
