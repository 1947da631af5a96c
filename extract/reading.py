"""Fill in the record of what an extraction reads. `skprobe.reading` has the record and its text."""

from extract.labels import LabelMap
from extract.sources.base import Source
from skprobe.images.preprocessor import ImagePreprocessor
from skprobe.labels.order import OrderSource
from skprobe.network.loading import LoadedModel
from skprobe.preprocessing.prompts import PromptPreprocessor
from skprobe.reading import Answer, Reading, count_groups


def reading_of(source: Source, model: LoadedModel, label_map: LabelMap) -> Reading:
    """Return what is read from a source, for this model and these classes."""
    preprocessor = model.preprocessor
    set_by = []
    if isinstance(preprocessor, ImagePreprocessor) and source.preprocessing is not None:
        set_by = list(preprocessor.set_by)
    # Groups that come with a Dataset's items cannot be counted before the run.
    n_groups = None if source.has_item_groups else count_groups(source.groups)
    answers = _answers(preprocessor) if isinstance(preprocessor, PromptPreprocessor) else []
    order_source = label_map.order.source
    if model.task == "responses":
        order_source = OrderSource.TASK
    elif answers:
        order_source = OrderSource.ANSWERS
    return Reading(
        used=dict(source.used),
        left_out=source.left_out,
        n_groups=n_groups,
        class_order=order_source.name,
        preprocessing_set_by=set_by,
        answers=answers,
        n_unknown=label_map.count_unknown(source),
        label_form=label_map.form,
    )


def _answers(preprocessor: PromptPreprocessor) -> list[Answer]:
    record = preprocessor.record
    answers = []
    for (class_name, word), token in zip(record["answers"].items(), record["answer_tokens"], strict=True):
        answers.append(Answer(class_name, word, str(preprocessor.tokenizer.decode([token]))))
    return answers
