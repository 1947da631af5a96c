"""The options of an extraction. Each is declared here, with its type, its default, its flag and its help text.

The command's flags and the parameters of `Extractor` are made from `Options`. `extract_activations` repeats the options
in its signature and docstring, because editors and type checkers read only what is written out. So to add an option,
add a field here and a parameter there. tests/extraction/test_options.py checks that the two agree.

`--help` imports this module, so it must not import torch.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, cast, get_args

from skprobe.images.options import ImageOptions
from skprobe.labels.unknown import checked_unknown
from skprobe.messages import check_choice, option
from skprobe.tasks import POSITION_TASKS, TASKS, Task

if TYPE_CHECKING:
    import torch

    from extract.like import EarlierExtraction

MAX_FEATURES = 2048
BATCH_SIZE = 64
# So many pixels give any share within an image to about 2 points. Images differ by more, so more pixels add little.
POSITIONS = 500

FilePath = str | os.PathLike[str]
LabelList = Sequence[Any] | FilePath
PerChannel = float | Sequence[float] | str


@dataclass(frozen=True)
class Spec:
    """What the command, `Extractor` and the checks need to know about one option."""

    flag_type: type | None  # What the command parses the flag's value as. None means that there is no flag.
    help: str = ""
    minimum: int | None = None  # If this is set, the option must be None or a whole number of at least this.
    choices: tuple[str, ...] = ()
    for_tables: bool = False  # The option is refused unless the data is a table.
    tasks: tuple[Task, ...] = TASKS  # The option is refused with any other task.
    # An Extractor gives one row for each input, takes its labels from y, and neither reads nor writes a file of rows.
    in_extractor: bool = True
    keeps_fit: bool = False  # The option does not change the columns, so setting it leaves an Extractor fitted.


@dataclass(frozen=True)
class Options:
    """The checked options of one extraction, in the order of `--help`. `extract_activations` describes them fully."""

    task: Annotated[
        str, Spec(str, f"What a row is: {', '.join(TASKS)}; or auto, as the model says.", choices=("auto", *TASKS))
    ] = "auto"

    # The model and its preprocessing.
    weights: Annotated[FilePath | None, Spec(Path, "A fine-tuned checkpoint: its file, or a Trainer's folder.")] = None
    weights_key: Annotated[str | None, Spec(str, "Which of the checkpoint's weights, such as state_dict_ema.")] = None
    image_size: Annotated[
        int | Sequence[int] | str | None, Spec(str, "Resize each whole image to this size: 96, or HEIGHTxWIDTH.")
    ] = None
    resize: Annotated[int | None, Spec(int, "Resize the shorter side to this, and then crop --image-size.")] = None
    mean: Annotated[
        PerChannel | None, Spec(str, "Subtract this from pixels that run from 0 to 1: one number, or R,G,B.")
    ] = None
    std: Annotated[PerChannel | None, Spec(str, "Then divide the pixels by this: one number, or R,G,B.")] = None
    transform: Annotated[
        Callable[..., object] | str | None,
        Spec(str, "Prepare images with your own transform, FILE.py:NAME, in place of the four flags above."),
    ] = None
    like: Annotated[object, Spec(Path, "Extract as the rows of this calibrator or cache were extracted.")] = None
    tokenizer: Annotated[object, Spec(str, "A tokenizer's name or folder, for a model that has none.")] = None
    max_length: Annotated[
        int | None, Spec(int, "Cut each text to this many tokens. The default is the model's own limit.", minimum=1)
    ] = None

    # What is kept of the network, and how it runs.
    output: Annotated[str | None, Spec(str, "The key or index of the logits, if the model has several outputs.")] = None
    blocks: Annotated[
        str | Sequence[str], Spec(list[str], "The modules to keep: names or patterns, separated by commas.")
    ] = "auto"
    max_features: Annotated[
        int | None,
        Spec(
            str,
            "Pool each block to at most this many features; 'none' flattens it whole.",
            minimum=1,
            tasks=("classes", "multilabel"),
        ),
    ] = MAX_FEATURES
    batch_size: Annotated[
        int | None, Spec(int, f"The rows in one forward pass; {BATCH_SIZE} by default.", minimum=1, keeps_fit=True)
    ] = None
    device: Annotated[
        "str | torch.device", Spec(str, "Run the network on this device: auto, cpu, cuda or cuda:N.", keeps_fit=True)
    ] = "auto"
    dtype: Annotated[
        str, Spec(str, "Store features as float16 or float32.", choices=("float16", "float32"), keeps_fit=True)
    ] = "float16"
    mc_dropout: Annotated[int | None, Spec(int, "Average this many passes with only dropout on.", minimum=1)] = None
    seed: Annotated[int, Spec(int, "The seed of the dropout masks, and of the sample of pixels.", minimum=0)] = 0
    amp: Annotated[bool, Spec(bool, "Run the network in mixed precision.", keeps_fit=True)] = False

    # The rows and their classes.
    skip_bad: Annotated[bool, Spec(bool, "Leave out unreadable images, and list them.", in_extractor=False)] = False
    workers: Annotated[
        int | None,
        Spec(int, "How many processes decode and tokenise. The default suits the cores.", minimum=0, keeps_fit=True),
    ] = None
    classes: Annotated[
        LabelList | None, Spec(str, "The class of each logit column: a,b,c or a file with one name a line.")
    ] = None
    keep_classes: Annotated[
        LabelList | None, Spec(str, "Keep only these classes: 'present' in the data, a,b,c or a file with one a line.")
    ] = None
    unknown: Annotated[
        str | int | None, Spec(str, "The label of rows that are of none of the classes, such as out-of-scope requests.")
    ] = None
    groups: Annotated[
        object, Spec(Path, "A file with each input's group, one a line, in the data's order.", in_extractor=False)
    ] = None
    augment: Annotated[
        str | None,
        Spec(str, "'mirror' adds each image's mirror as a row, for training.", choices=("mirror",), in_extractor=False),
    ] = None

    # A language model as a classifier.
    prompt: Annotated[
        FilePath | None, Spec(str, "A language model's template, or its file: {column} is a field, \\n a new line.")
    ] = None
    answers: Annotated[
        Sequence[str] | Mapping[Any, str] | str | None,
        Spec(str, "The words that may follow the prompt: a,b or CLASS=WORD,CLASS=WORD."),
    ] = None
    chat: Annotated[bool, Spec(bool, "Wrap the prompt in the model's chat template.")] = False

    # A language model's responses.
    response_column: Annotated[
        str | None, Spec(str, "The column of responses to score.", for_tables=True, tasks=("responses",))
    ] = None
    generate: Annotated[
        int | None,
        Spec(
            int,
            "Let the model write the responses, greedily, in at most this many tokens.",
            minimum=1,
            tasks=("responses",),
        ),
    ] = None
    reference_column: Annotated[
        str | None,
        Spec(
            str,
            "The column of right answers, which label the responses.",
            for_tables=True,
            tasks=("responses",),
            in_extractor=False,
        ),
    ] = None

    # Tokens and pixels.
    masks: Annotated[
        FilePath | None,
        Spec(Path, "The folder of masks, which are named as their images.", tasks=("pixels",), in_extractor=False),
    ] = None
    positions: Annotated[
        int | None,
        Spec(
            int,
            f"How many pixels to sample from each image; {POSITIONS} by default.",
            minimum=1,
            tasks=("pixels",),
            in_extractor=False,
        ),
    ] = None
    ignore_label: Annotated[
        str | int | None,
        Spec(
            str, "The label of pixels or words that have none, such as 255.", tasks=POSITION_TASKS, in_extractor=False
        ),
    ] = None

    # Labels and tables.
    no_labels: Annotated[bool, Spec(bool, "Read the data as unlabelled.", in_extractor=False)] = False
    text_column: Annotated[str | None, Spec(str, "The table's column of texts.", for_tables=True)] = None
    pair_column: Annotated[str | None, Spec(str, "The column of second texts, for pairs.", for_tables=True)] = None
    image_column: Annotated[str | None, Spec(str, "The column of image paths.", for_tables=True)] = None
    label_column: Annotated[str | None, Spec(str, "The column of labels.", for_tables=True, in_extractor=False)] = None
    group_column: Annotated[
        str | None, Spec(str, "The column of groups. The rows of a group stay in one fold.", for_tables=True)
    ] = None
    id_column: Annotated[str | None, Spec(str, "The column of row ids.", for_tables=True)] = None
    delimiter: Annotated[
        str | None, Spec(str, "The table's delimiter, such as ';' or 'tab'.", for_tables=True, in_extractor=False)
    ] = None
    encoding: Annotated[
        str | None, Spec(str, "The table's encoding, such as cp1251.", for_tables=True, in_extractor=False)
    ] = None
    sheet: Annotated[
        str | None, Spec(str, "The sheet to read, if a workbook has several.", for_tables=True, in_extractor=False)
    ] = None

    # The run.
    force: Annotated[bool, Spec(bool, "Overwrite what is at the output path.", in_extractor=False)] = False
    progress: Annotated[bool, Spec(None, keeps_fit=True)] = True

    # This is not an option. It is what `following_like` has read from `like`.
    earlier: "EarlierExtraction | None" = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Return the options among the arguments of a function or a command."""
        return cls(**{name: arguments[name] for name in SPECS if name in arguments})

    @property
    def images(self) -> ImageOptions:
        """The options that say how to prepare images, parsed and checked."""
        return ImageOptions.parsed(self.transform, self.image_size, self.resize, self.mean, self.std)

    @property
    def given_task(self) -> Task | None:
        """The task that the options name or imply, or None if they leave it to the model."""
        if self.task != "auto":
            return cast(Task, self.task)
        if self.response_column is not None or self.generate is not None:
            return "responses"
        return None

    @property
    def suggests_pixels(self) -> bool:
        """Whether an option of pixels is given, and the task is left to a model that may name none."""
        return self.task == "auto" and self.like is None and (self.positions is not None or self.masks is not None)

    def check_task(self, task: Task) -> None:
        """Refuse any option that is given, and that this task does not use. One at its default counts as not given."""
        for name, spec in SPECS.items():
            if task not in spec.tasks and getattr(self, name) != DEFAULTS[name]:
                tasks = " or ".join(option("task", each) for each in spec.tasks)
                raise ValueError(
                    f"{option(name)} is for {tasks}, but the task is {task!r}. Drop that option, or choose its task."
                )

    def following_like(self) -> Self:
        """Read `like`, and return these options with the ones that it records filled in.

        An option at its default value counts as not given. A given number that contradicts the record is refused here.
        Other values have many equivalent forms, so `EarlierExtraction.check` compares their results instead.
        """
        if self.like is None:
            return self
        from extract.like import read_like

        earlier = read_like(self.like)
        changes = {name: value for name, value in earlier.default_options().items() if getattr(self, name) is None}
        for name, recorded in earlier.recorded_options().items():
            given = getattr(self, name)
            if isinstance(given, str | int | None) and given == DEFAULTS[name]:
                changes[name] = recorded
            elif isinstance(given, int | float | None) and given != recorded:
                raise ValueError(
                    f"{option(name)} is {given!r}, but {option('like')} was extracted with {recorded!r}. "
                    f"Drop {option(name)}."
                )
        task = self.given_task or earlier.schema.task
        of_task = {name: value for name, value in changes.items() if task in SPECS[name].tasks}
        return replace(self, earlier=earlier, **of_task)

    def __post_init__(self) -> None:
        if self.blocks is None:
            self._set("blocks", "auto")
        if self.output is not None:  # An index is a number in Python, and a text on the command line.
            self._set("output", str(self.output))
        self._set("unknown", checked_unknown(self.unknown))
        for name, spec in SPECS.items():
            value = getattr(self, name)
            is_left_out = value is None and DEFAULTS[name] is None
            if spec.choices and not is_left_out:
                check_choice(name, value, spec.choices)
            if spec.minimum is not None and value is not None:
                self._set(name, _checked_whole_number(name, value, spec.minimum))
        self._check_combinations()

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)  # A frozen dataclass refuses plain assignment.

    def _check_combinations(self) -> None:
        self._check_responses()
        is_prompted = self.prompt is not None or self.answers is not None or self.chat
        if is_prompted and self.given_task != "responses" and (self.prompt is None or self.answers is None):
            raise ValueError(f"A prompted model needs both {option('prompt')} and {option('answers')}. Give both.")
        if self.no_labels and self.label_column is not None:
            raise ValueError(f"{option('no_labels', True)} and {option('label_column')} contradict. Drop one of them.")
        if self.groups is not None and self.group_column is not None:
            raise ValueError(f"{option('groups')} and {option('group_column')} contradict. Drop one of them.")
        if self.image_column is not None and (self.text_column is not None or self.pair_column is not None):
            raise ValueError(
                f"A table gives images or texts, but not both. Drop {option('image_column')}, or the text columns."
            )

    def _check_responses(self) -> None:
        if self.response_column is not None and self.generate is not None:
            raise ValueError(f"{option('response_column')} and {option('generate')} contradict. Drop one of them.")
        if self.like is not None and self.earlier is None:  # The task and the prompt are still to be read.
            return
        task = self.given_task or (self.earlier and self.earlier.schema.task)
        if task == "responses" and self.prompt is None:
            raise ValueError(f"Responses are scored after their prompt. Give its template as {option('prompt')}.")
        if task or self.prompt is not None:  # Otherwise the model says, and `open_source` checks the options.
            self.check_task(task or "classes")


SPECS: dict[str, Spec] = {field.name: get_args(field.type)[1] for field in fields(Options) if field.name != "earlier"}
DEFAULTS: dict[str, object] = {name: getattr(Options, name) for name in SPECS}
TABLE_OPTIONS = [name for name, spec in SPECS.items() if spec.for_tables]


def refuse_table_options(options: Options) -> None:
    """Refuse any option that is only for tables. Call this when the data is not a table."""
    for name in TABLE_OPTIONS:
        if getattr(options, name) is not None:
            raise ValueError(f"{option(name)} is for tables, and the data is not a table. Drop that option.")


def _checked_whole_number(name: str, value: object, minimum: int) -> int:
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{option(name)} must be a whole number of at least {minimum}; got {value!r}.")
    return int(value)
