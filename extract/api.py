"""`extract_activations`: run a network over data, and return Activations and labels.

An extraction has three steps. `load_for_extraction` loads the model, `extract.job` plans the work, and `extract.run`
turns each batch into rows, which stay in memory or go to a cache through `extract.to_disk`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from extract.job import Job
from extract.label_sets import planned_for_sigmoids
from extract.options import MAX_FEATURES, FilePath, Options
from extract.prompting import with_prompt
from extract.responses import write_responses
from extract.run import run_in_memory
from extract.summary import tell, tell_reading, warn_of_outcome
from extract.to_disk import run_to_disk
from skprobe.activations import Activations
from skprobe.common.devices import resolve_device
from skprobe.common.ranks import current_ranks
from skprobe.common.torch_settings import building_model, usual_torch
from skprobe.network.loading import LoadedModel, load_model
from skprobe.network.loading.from_transformers import Precision
from skprobe.provenance import Provenance
from skprobe.storage.cache.layout import schema_from_json
from skprobe.storage.cache.reader import left_out, load_cache, open_file


def extract_activations(
    model: object,
    data: object,
    out: str | os.PathLike[str] | None = None,
    blocks: str | Sequence[str] | None = "auto",
    max_features: int | None = MAX_FEATURES,
    batch_size: int | None = None,
    device: str | torch.device = "auto",
    *,
    task: str = "auto",
    dtype: str = "float16",
    classes: Sequence[Any] | str | os.PathLike[str] | None = None,
    keep_classes: Sequence[Any] | str | os.PathLike[str] | None = None,
    unknown: str | int | None = None,
    groups: ArrayLike | os.PathLike[str] | None = None,
    augment: str | None = None,
    prompt: str | os.PathLike[str] | None = None,
    answers: Sequence[str] | Mapping[Any, str] | str | None = None,
    chat: bool = False,
    response_column: str | None = None,
    generate: int | None = None,
    reference_column: str | None = None,
    masks: str | os.PathLike[str] | None = None,
    positions: int | None = None,
    ignore_label: str | int | None = None,
    like: object = None,
    tokenizer: object = None,
    max_length: int | None = None,
    weights: str | os.PathLike[str] | None = None,
    weights_key: str | None = None,
    transform: Callable[..., object] | str | None = None,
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

    A block is a module of the network whose output is kept. The model runs in eval mode and is left as it was.

    Parameters
    ----------
    model : nn.Module, transformers pipeline, CrossEncoder, (sentence encoder, head), or a name as on the command line
        It may also be scikit-learn's fitted MLPClassifier, alone or ending a Pipeline.
    data : (inputs, labels) arrays, Dataset, DataLoader, DataFrame, or a path as on the command line
        `inputs` may be a dict of the model's keyword arguments, or texts, pairs or images, and `labels` may be None.
        For a tagger it may be (lists_of_words, lists_of_tags), a table with such lists, or a CoNLL file.
    out : path, optional
        The cache to write. With None the activations stay in memory.
    blocks : "auto" or None, or module names and patterns such as ``"layer*.*"``
        The modules to keep. "auto" and None choose them by tracing the network.
    max_features : int or None
        A wider block is average-pooled over space or tokens to fit; channels are never dropped.
        None flattens every block whole. The tasks "responses", "tokens" and "pixels" pool nothing, and refuse this.
    batch_size : int, optional
        The rows in one forward pass. The default is a DataLoader's own batch size, or else 64.
    device : "auto" or a torch device
        Where the network runs.
    task : "auto", "classes", "responses", "tokens", "pixels" or "multilabel"
        What one row is: an input with one class, a prompt with a response, a word, a pixel, or an input with any
        number of labels. "auto" takes what the model or the other options say, and otherwise "classes".
    dtype : "float16" or "float32"
        The type in which features are stored. A block that float16 cannot hold becomes float32. So does a block of
        tokens or pixels whose features vary little beside their size.
    classes : sequence, or the path of a file with one name a line, optional
        The label of each logit column, in the network's order.
    keep_classes : "present", a sequence of labels, or the path of a file with one a line, optional
        Keep only these logit columns, in the network's order. "present" means the classes in the data.
    unknown : str or int, optional
        The label of rows that are of none of the classes, such as out-of-scope requests. Calibrators leave them out,
        and a `DecisionPolicy` counts them as errors when it accepts them. The default is that of `like`.
    groups : array of shape (n_inputs,), or the path of a file with one group a line, optional
        The group of each input, such as its patient, in the data's order. The rows of a group stay in one fold.
        These replace any groups that the data has.
    augment : "mirror", optional
        Follow each image with its left-right mirror, as a row in the same group. This is for training caches.
    prompt : str, or the path of a file that holds it, optional
        A template that makes a classifier of a language model. Its {fields} are columns of the data, and plain
        texts fill {text}.
    answers : list of words, or a dict of class names to words, optional
        The words that may follow the prompt. A class's logit is that of its word's first token.
    chat : bool
        Wrap the prompt in the model's chat template, as the user's message.
    response_column : str, optional
        The table's column of responses to the prompt. Each is scored, and its label is 1 if it is right and 0 if not.
    generate : int, optional
        Let the model write the responses, greedily, in at most this many tokens. They are kept as `X.responses`, and
        in a table beside `out`.
    reference_column : str, optional
        The table's column of right answers. A response is right if it holds the words of its answer, in their order.
    masks : path, optional
        The folder of masks, if `data` is a folder of images. Each mask is named as its image.
    positions : int, optional
        The number of pixels that are sampled from each image. The default is that of `like`, or else 500.
    ignore_label : str or int, optional
        The label of pixels or words that have none. They give no row. The default is that of `like`.
    like : fitted calibrator, Activations, or the path of a saved calibrator or a cache, optional
        Extract as its rows were extracted. Another model, or an option that contradicts its record, is refused.
    tokenizer : a tokenizer or image processor of transformers, or a tokenizer's name or folder, optional
        Use this for a model that brings none.
    max_length : int, optional
        The most tokens in a text, a pair or a finished prompt. The default is the model's own limit. A tagger
        reads a longer text in windows of this size.
    weights : path, optional
        A checkpoint for a named model: a file or folder as its trainer saved it. If it records how images were
        prepared, they are prepared so again.
    weights_key : str, optional
        Which weights to take if the checkpoint has several, by their key or prefix, such as "state_dict_ema".
    transform : callable, or "FILE.py:NAME", optional
        A function from an RGB PIL image to the model's input. It replaces all of the model's own preprocessing.
    image_size : int or (height, width), optional
        Resize each whole image to this, bilinearly. There is no crop, unless `resize` or the checkpoint gives one.
    resize : int, optional
        Resize the shorter side to this, and then crop `image_size` from the centre.
    mean, std : float, or one for each channel, optional
        Subtract `mean` from pixels that run from 0 to 1, and then divide them by `std`.
    output : str or int, optional
        Which of the model's outputs is the logits: a key, a field or an index from 0, or several as in "heads.1".
    mc_dropout : int, optional
        Average this many passes with only dropout switched on (Monte Carlo dropout).
    seed : int
        The seed of the dropout masks, and of the sample of pixels.
    amp : bool
        Run the network in mixed precision. A prompted model that is stored in bfloat16 is also loaded in that type.
    skip_bad : bool
        Leave out images that cannot be read, and warn of them.
    workers : int, optional
        The number of processes that decode and tokenise. On Linux the default is a quarter of the cores, or all but one
        if the network is on a GPU, up to 16. Elsewhere it is 0.
    no_labels : bool
        Read the data as unlabelled.
    text_column, pair_column, image_column, label_column, group_column, id_column : str, optional
        The names of a table's columns, if they do not have the usual names. `group_column` may also be a key of a
        Dataset's items.
    delimiter, encoding, sheet : str, optional
        How to read a table, if that is not detected correctly or a workbook has several sheets.
    force : bool
        Overwrite whatever is at `out`.
    progress : bool
        Show what is read, a progress bar and notes on standard error.

    Returns
    -------
    X : Activations
    y : array of shape (n_rows,), or None for unlabelled data
        Each label as the number of its logit column in X, or -1 for a row of no class. For "multilabel" its shape is
        (n_rows, n_labels), with 1, 0, and -1 for a missing label.

    References
    ----------
    For `mc_dropout`: Gal and Ghahramani (2016), "Dropout as a Bayesian approximation".
    https://arxiv.org/abs/1506.02142
    """
    options = Options.among(locals())
    return execute(plan_job(model, data, options, out), out)


def plan_job(model: object, data: object, options: Options, out: FilePath | None = None) -> Job:
    """Load the model, open the data, and decide what the rows will hold. `out` is where they will be stored."""
    options = options.following_like()
    with usual_torch(resolve_device(options.device)):
        to_match = _rows_to_match(options, out)

        def plan(loaded: LoadedModel, chosen: Options) -> Job:
            return Job(loaded, data, chosen, to_match=to_match)

        return planned_for_sigmoids(plan, load_for_extraction(model, options), data, options)


def _rows_to_match(options: Options, out: FilePath | None) -> Provenance | None:
    """Return the provenance of `like`, or else of a finished cache at `out` that is not to be overwritten."""
    if options.earlier is not None:
        return options.earlier.schema.provenance
    if out is None or options.force:
        return None
    try:
        return schema_from_json(open_file(Path(out).expanduser()).header).provenance
    except (ValueError, OSError):  # There is no cache yet, or `run_to_disk` will say what is wrong with the file.
        return None


@building_model()
def load_for_extraction(model: object, options: Options) -> LoadedModel:
    """Load a model with the weights, the preprocessing and the prompt that the options give."""
    load = partial(
        load_model,
        model,
        options.weights,
        task=options.given_task,
        weights_key=options.weights_key,
        tokenizer=options.tokenizer,
        max_length=options.max_length,
        images=options.images,
        earlier=None if options.earlier is None else options.earlier.schema.provenance,
    )
    if options.prompt is None:
        loaded = load()
        if loaded.task == "classes" and options.suggests_pixels:
            loaded.task = "pixels"
        return loaded
    precision: Precision = "stored" if options.amp else "by size"
    return with_prompt(load(language_model=precision), options)


def execute(job: Job, out: FilePath | None) -> tuple[Activations, np.ndarray | None]:
    """Run a job into the cache `out`, or into memory if that is None, and return its activations and labels."""
    tell_reading(job)
    with usual_torch(job.device):
        if out is None:
            X, y, unreadable = run_in_memory(job)
        else:
            run_to_disk(job, Path(out).expanduser())
            X, y = load_cache(out)
            unreadable = left_out(X)
            if current_ranks().rank == 0 and (table := write_responses(job.source, X, y, Path(out).expanduser())):
                tell(job, f"The responses are in {table}, for people to judge.")
        job.check_widest_pass()
    warn_of_outcome(job, X, y, unreadable)
    return X, y
