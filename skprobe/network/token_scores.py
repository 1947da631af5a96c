"""Turn a language model's logits into scores of each token, and those into a response's log-odds and statistics."""

from typing import NamedTuple

import torch
from torch import Tensor

from skprobe.network.pooling import TokenMask

_LOG_OF_ZERO = -1e4  # Its exponential is zero. Unlike -inf, it gives no NaN when it is multiplied by zero.


class TokenScores(NamedTuple):
    """The model's scores of each token, given those before it. Each field has the shape (n_rows, n_tokens)."""

    log_probability: Tensor
    log_complement: Tensor  # The log-probability of all other tokens together.
    entropy: Tensor
    gap: Tensor  # How far the log-probability is below that of the likeliest token.


def score_tokens(logits: Tensor, tokens: Tensor) -> Tensor:
    """Return a column for each field of `TokenScores`, for logits of the shape (1, n_tokens, vocabulary size)."""
    targets = tokens[0, :, None].to(logits.device)
    log_probabilities = logits[0].float().log_softmax(dim=1).clamp(min=_LOG_OF_ZERO)
    own = log_probabilities.gather(1, targets)[:, 0]
    entropy = -(log_probabilities.exp() * log_probabilities).sum(dim=1)
    others = log_probabilities.scatter(1, targets, torch.full_like(own[:, None], _LOG_OF_ZERO))
    best_other = others.amax(dim=1)
    # This is `logsumexp`, which cannot be exported for a number of rows that depends on the input's values.
    complement = best_other + (others - best_other[:, None]).exp().sum(dim=1).log()
    gap = (best_other - own).clamp(min=0)
    return torch.stack([own, complement, entropy, gap], dim=1)


def response_log_odds(scores: TokenScores, is_response: Tensor) -> Tensor:
    """Return log(p) - log(1 - p), where p is the product of the probabilities of a response's tokens.

    Near p = 1, a subtraction would round 1 - p to zero. So it is summed over the token at which another text departs
    from the response: the probability of the tokens before that one, times the probability of any other in its place.
    """
    so_far = scores.log_probability.cumsum(1)
    departures = so_far - scores.log_probability + scores.log_complement
    log_complement = departures.masked_fill(~is_response, _LOG_OF_ZERO).logsumexp(dim=1, keepdim=True)
    return so_far[:, -1:] - log_complement


def response_statistics(scores: TokenScores, response: TokenMask) -> Tensor:
    """Return the 11 statistics of each response's tokens, which count its end as the last one.

    Of the negative log-probability and of the entropy, they are the mean, the largest, the first and the last. Then
    come the response's negative log-probability, the sum of the gaps, and the logarithm of the number of tokens.
    """
    values = torch.stack([-scores.log_probability, scores.entropy], dim=2)
    n_so_far = response.is_real.long().cumsum(1)
    first = TokenMask(response.is_real & (n_so_far == 1))
    columns = [response.mean_of(values), values.amax(dim=1), first.last_of(values), response.last_of(values)]
    totals = torch.stack([-scores.log_probability, scores.gap], dim=2).sum(dim=1)
    log_length = n_so_far[:, -1:].clamp(min=1).float().log()
    return torch.cat([*columns, totals, log_length], dim=1)
