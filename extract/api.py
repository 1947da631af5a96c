"""extract_activations: a network and data in, Activations and labels out."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from extract.job import Job
from extract.like import following_like
from extract.options import MAX_FEATURES, Options
from extract.prompting import with_prompt
from extract.run import run_in_memory
from extract.summary import warn_of_outcome
from extract.to_disk import run_to_disk
from skprobe.activations import Activations
from skprobe.common.devices import resolve_device
from skprobe.common.torch_settings import building_model, usual_torch
from skprobe.network.loading import LoadedModel, load_model
from skprobe.network.loading.from_transformers import Precision
from skprobe.storage.cache.reader import load_cache


def extract_activations(
    model: Any,
    data: Any,
    out: str | os.PathLike[str] | None = None,
    blocks: str | Sequence[str] | None = "auto",
    max_features: int | None = MAX_FEATURES,
    batch_size: int | None = None,
    device: Any = "auto",
    *,
    dtype: str = "float16",
    classes: Sequence[Any] | str | os.PathLike[str] | None = None,
    keep_classes: Sequence[Any] | str | os.PathLike[str] | None = None,
    augment: str | None = None,
    prompt: str | os.PathLike[str] | None = None,
    answers: Sequence[str] | Mapping[Any, str] | str | None = None,
    chat: bool = False,
    like: Any = None,
    tokenizer: Any = None,
    weights: str | os.PathLike[str] | None = None,
    weights_key: str | None = None,
    transform: Any = None,
    image_size: int | Sequence[int] | str | None = None,
    resize: int | None = None,
    mean: float | Sequence[float] | str | None = None,
    std: float | Sequence[float] | str | None = None,
    output: str | int | None = None,
    mc_dropout: int | None = None,
    seed: int = 0,
    amp: bool = False,
    skip_bad: bool = False,
    workers: int | None = None,
    no_labels: bool = False,
    text_column: str | None = None,
    pair_column: str | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    id_column: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    force: bool = False,
    progress: bool = True,
) -> tuple[Activations, np.ndarray | None]:
    """Run a classifier over data, and keep each block's pooled output beside the logits.

    The model runs in eval mode and is left as it was.

    Parameters
    ----------
    model : torch.nn.Module, transformers pipeline, (sentence encoder, head), or a name as on the command line
    data : (inputs, labels) arrays, Dataset, DataLoader, DataFrame, or a path as on the command line
        `inputs` may be a dict of the model's keyword arguments, or texts or images, and `labels` may be None.
    out : path, optional
        The cache to write. With None the activations stay in memory.
    blocks : "auto" or None, or module names and patterns such as ``"layer*.*"``
    max_features : int or None
        A wider block is average-pooled over space or tokens to fit; channels are never dropped.
        None flattens every block whole.
    batch_size : int, optional
        By default a DataLoader's own, or else 64.
    device : "auto" or a torch device
    dtype : "float16" or "float32"
        How features are stored. A block that float16 cannot hold becomes float32.
    classes : sequence, or the path of a file with one name a line, optional
        The label of each logit column, in the network's order.
    keep_classes : "present", a sequence of labels, or the path of a file with one a line, optional
        Keep only these logit columns, in the network's order. "present" means the classes in the data.
    augment : "mirror", optional
        Follow each image with its left-right mirror, as a row in the same group. For training caches.
    prompt : str, or the path of a file that holds it, optional
        Makes a classifier of a language model. Its {fields} are columns of the data; {text} for plain texts.
    answers : list of words, or a dict of class names to words, optional
        The logits are those of each word's first token, as it would follow the prompt.
    chat : bool
        Wrap the prompt in the model's chat template, as the user's message.
    like : fitted calibrator, Activations, or the path of a saved calibrator or a cache, optional
        Extract as that was extracted. Another model, or an option that contradicts it, is refused.
    tokenizer : a tokenizer or image processor of transformers, or a tokenizer's name or folder, optional
        For a model that brings none.
    weights : path, optional
        A checkpoint for a named model: a file or folder as its trainer saved it. What it records of images is used.
    weights_key : str, optional
        Which weights to take if the checkpoint has several, by their key or prefix, such as "state_dict_ema".
    transform : callable, or "FILE.py:NAME", optional
        From an RGB PIL image to the model's input, in place of all its own preprocessing.
    image_size : int or (height, width), optional
        Resize each whole image to this, bilinearly. There is no crop, unless `resize` or the checkpoint gives one.
    resize : int, optional
        Resize the shorter side to this, and then crop `image_size` from the centre.
    mean, std : float, or one for each channel, optional
        Normalise pixels from 0 to 1 with these.
    output : str or int, optional
        Which of the model's outputs is the logits: a key, a field or a place from 0, or several as in "heads.1".
    mc_dropout : int, optional
        Average this many passes with only dropout switched on.
    seed : int
        Of the dropout masks.
    amp : bool
        Run the network in mixed precision. A prompted model that is stored in bfloat16 is also loaded so.
    skip_bad : bool
        Leave out images that cannot be read, and warn of them.
    workers : int, optional
        Processes that decode and tokenise. By default, as many as there are cores to spare.
    no_labels : bool
        Read the data as unlabelled.
    text_column, pair_column, image_column, label_column, group_column, id_column : str, optional
        A table's columns, where they do not have the usual names.
    delimiter, encoding, sheet : str, optional
        A table's, where they are not found correctly or a workbook has several.
    force : bool
        Overwrite whatever is at `out`.
    progress : bool
        Show a progress bar and notes on standard error.

    Returns
    -------
    X : Activations
    y : array of shape (n_rows,), or None for unlabelled data
        Each label as the number of its logit column in X.

    References
    ----------
    For `mc_dropout`: Gal and Ghahramani (2016), "Dropout as a Bayesian approximation".
    https://arxiv.org/abs/1506.02142
    """
    options = Options.among(locals())
    return execute(open_job(model, weights, data, options), out)


def open_job(model: Any, weights: str | os.PathLike[str] | None, data: Any, options: Options) -> Job:
    options = following_like(options)
    with usual_torch(resolve_device(options.device)):
        return Job(open_model(model, weights, options), data, options)


@building_model()
def open_model(model: Any, weights: str | os.PathLike[str] | None, options: Options) -> LoadedModel:
    load = partial(
        load_model,
        weights_key=options.weights_key,
        tokenizer=options.tokenizer,
        images=options.images,
        earlier=None if options.like is None else options.like.schema.provenance,
    )
    if options.prompt is None:
        return load(model, weights)
    precision: Precision = "stored" if options.amp else "by size"
    return with_prompt(load(model, weights, language_model=precision), options)


def execute(job: Job, out: str | os.PathLike[str] | None) -> tuple[Activations, np.ndarray | None]:
    with usual_torch(job.device):
        if out is None:
            X, y = run_in_memory(job)
        else:
            run_to_disk(job, Path(out).expanduser())
            X, y = load_cache(out)
    warn_of_outcome(job, X, y)
    return X, y
