"""The tasks, which say what one row is. A task is read from the model or the options, and never guessed from values.

The estimators know one problem: rows, each with blocks, logits and one label. Extraction turns responses, tokens and
pixels into such rows, and serving turns them back. Only "multilabel" has an estimator of its own.
"""

from typing import Literal, get_args

Task = Literal["classes", "responses", "tokens", "pixels", "multilabel"]
TASKS: tuple[Task, ...] = get_args(Task)
POSITION_TASKS: tuple[Task, ...] = ("tokens", "pixels")  # In these tasks, one input gives many rows.

# The two classes of responses, each with the other names that a label may give it. They are also 0 and 1.
RESPONSE_CLASSES = {"wrong": ["false", "no", "incorrect"], "right": ["true", "yes", "correct"]}

# What one row is, in words that can follow "Each row is".
ROW_OF: dict[Task, str] = {
    "classes": "an input with one class",
    "responses": "a prompt with a response",
    "tokens": "a word of a text",
    "pixels": "a pixel of an image",
    "multilabel": "an input with any number of labels",
}
