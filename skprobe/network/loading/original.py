"""The user's own object, where it can be called on raw inputs. An extraction compares its logits with that object's."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from skprobe.common.extras import is_instance
from skprobe.common.modules import modules_of
from skprobe.network.copies import working_copy
from skprobe.preprocessing import Preprocessor


@dataclass(frozen=True)
class Original:
    """A pipeline, a sentence encoder with its head, or a cross-encoder, as its user calls it."""

    name: str  # What messages call it, as in "the pipeline".
    # It returns the logits or the probabilities of one raw input, in the order of the columns. NaN means unknown.
    scores: Callable[[Any], Tensor]
    preprocessor: Preprocessor  # Ours, as it was made from the object, before any option changed it.
    needs_pairs: bool = False  # Whether every row must be two texts.
    is_multi_label: bool = False  # Whether it applies a sigmoid to each of several logits.


def private_copy(model: Any) -> Any:
    """Return a copy of a module or a pipeline that shares its weights, and can be called without changing it.

    A call sets a module's mode, counts a pipeline's calls, and leaves its length limit in a tokenizer.
    """
    if isinstance(model, nn.Module):
        duplicate = working_copy(model, "shared")
        holders = list(modules_of(duplicate))
    else:
        duplicate = copy.copy(model)
        duplicate.model = working_copy(model.model, "shared")
        holders = [duplicate]
    for holder in holders:
        for name, value in list(vars(holder).items()):
            if is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
                vars(holder)[name] = copy.deepcopy(value)
    return duplicate
