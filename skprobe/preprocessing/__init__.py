"""The preprocessor: the one interface through which raw inputs become a model's arguments.

A loaded model has at most one, as `LoadedModel.preprocessor`. It is None if the model only takes tensors.

    inputs = Inputs(*model.preprocessor.prepare(rows))
    logits = model.module(*inputs.args, **inputs.kwargs)

| class | module | one row is |
|---|---|---|
| `ImagePreprocessor` | `skprobe.images.preprocessor` | a path, encoded bytes, a PIL image or an array of uint8 |
| `TextPreprocessor` | `skprobe.preprocessing.texts` | a text, or a tuple of two texts |
| `PromptPreprocessor` | `skprobe.preprocessing.prompts` | a text, or a mapping from the prompt's fields to texts |
| `ResponsePreprocessor` | `skprobe.preprocessing.responses` | a tuple of such a prompt and its response |
| `FeaturePreprocessor` | `skprobe.preprocessing.features` | a row of what a scikit-learn model takes |

The two for prompts are kinds of `TextPreprocessor`. Use `isinstance` to ask which kind of input a model takes.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

JSON = dict[str, Any]


class Arguments(NamedTuple):
    """The arguments of one call of a model. Every tensor has the rows on its first axis."""

    args: tuple["Tensor", ...]
    kwargs: dict[str, "Tensor"]


class Preprocessor(ABC):
    """Turns a batch of raw inputs into a model's arguments. It must pickle, because it runs in worker processes.

    Attributes
    ----------
    record : dict or None
        What the preprocessor does, as JSON. Provenance stores it as `preprocessing`, and two extractions must agree
        on it. It is None if the model's tokenizer or image processor could not be loaded. `prepare` then raises an
        error that says why, and data that is already tensors still works.
    warnings : sequence of str
        What had to be assumed. The caller issues these only if it gives the preprocessor raw inputs.
    """

    record: JSON | None
    warnings: Sequence[str] = ()

    @abstractmethod
    def prepare(self, rows: Sequence[Any]) -> Arguments:
        """Return the model's arguments for these raw inputs, in their order."""

    @property
    def description(self) -> str:
        """What is done to the inputs, in one line with no full stop."""
        return describe_record(self.record)


def describe_record(record: JSON | None) -> str:
    """Say in one line what a preprocessor with this record does. For images, `describe_steps` says more."""
    if record is None:
        return "none is known; the inputs go to the model as the data gives them"
    if record["kind"] == "scikit-learn":
        if not record["steps"]:
            return "none; the features go to the model as they are"
        return f"rows go through the Pipeline's earlier steps: {', '.join(record['steps'])}"
    if record["kind"] == "transform":
        return f"images go through {record['transform']}, which is opaque: its steps are not known"
    if record["kind"] in ("tokenizer", "prompt"):
        return _describe_text_steps(record)
    if record["kind"] == "tokenizer function":
        return f"texts go through the function {record['function']}, whose steps are not known"
    return f"the model's own ({record['kind']}), whose steps are not known"


def _describe_text_steps(record: JSON) -> str:
    """Say everything that a record of texts holds beyond the plain call of the tokenizer, in the order of the steps."""
    steps = []
    if record.get("prefix"):
        steps.append(f"given the prefix {record['prefix']!r}")
    if record.get("prompt"):
        steps.append("put in the prompt and the chat template," if record.get("chat") else "put in the prompt")
    steps.append("tokenised")
    text = f"texts are {' and '.join(steps)}"
    if "response_end" in record:
        text += f", each followed by its response and {record['response_end']!r}"
    if record.get("own_tokens"):
        text += " as the model object does it, which is not as its tokenizer alone does"
    if not record.get("max_length"):
        text += ", with no limit on their length"
    else:
        text += f", to at most {record['max_length']:,} tokens"
        if record.get("truncation_side") == "left":
            text += ", cut on the left"
    if record.get("padding_side") == "left":
        text += ", padded on the left"
    return text


def as_stored(record: JSON) -> JSON:
    """Return a record as it reads back from a cache: with sorted keys, and with lists in place of tuples."""
    return json.loads(json.dumps(record, sort_keys=True))
