"""What the calibrated pipelines that derive from those of transformers share: their model, and their decisions.

This module needs transformers, which is optional, as soon as it is imported.
"""

from operator import itemgetter
from typing import Any, NoReturn

import torch
import transformers

from skprobe.network.inputs import Inputs
from skprobe.network.placement import device_of
from skprobe.serving.label_sets import add_label_decisions
from skprobe.serving.model import CalibratedModel, named_outputs


class PipelineModel(transformers.PreTrainedModel):
    """A CalibratedModel in the form that a pipeline needs: it has a config that names the classes, and gives a dict."""

    def __init__(self, served: CalibratedModel) -> None:
        id2label = {column: str(name) for column, name in enumerate(served.class_names)}
        label2id = {name: column for column, name in id2label.items()}
        config = transformers.PretrainedConfig(id2label=id2label, label2id=label2id)
        if served.is_multilabel:  # A pipeline then applies a sigmoid to each logit.
            config.problem_type = "multi_label_classification"
        super().__init__(config)
        self.served = served

    @property
    def device(self) -> torch.device:
        """The device where the model takes its inputs. That of its first weight is "meta" if it is offloaded."""
        return device_of(self.served)

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = Inputs(args, kwargs).suited_to(self.served, self.device)
        return named_outputs(self.served(*inputs.args, **inputs.kwargs))


class CalibratedPipelineMixin:
    """What all these pipelines do differently from their parent classes."""

    model: Any

    def postprocess(self, model_outputs: dict[str, torch.Tensor], *args: Any, **options: Any) -> Any:
        """Return the labels and scores of one row. The predicted class's entry also gets a policy's decisions."""
        result = super().postprocess(model_outputs, *args, **options)  # type: ignore[misc]
        entries = result if isinstance(result, list) else [result]
        if self.model.served.is_multilabel:
            add_label_decisions(entries, model_outputs, list(self.model.config.id2label.values()))
            return result
        predicted: dict[str, object] = max(entries, key=itemgetter("score"), default={})
        predicted.update(self._decisions(model_outputs))
        return result

    def _decisions(self, model_outputs: dict[str, torch.Tensor]) -> dict[str, object]:
        """Return a policy's decisions for one row, by name."""
        decisions: dict[str, object] = {}
        logits = model_outputs["logits"][0]
        for name, values in model_outputs.items():
            if values.ndim == 1:
                decisions[name] = values.item()
            elif name != "logits":  # This is a set of classes, which are listed from the likeliest.
                ranked = logits.argsort(descending=True, stable=True)
                in_set = ranked[values[0, ranked]]
                decisions[name] = [self.model.config.id2label[column] for column in in_set.tolist()]
        return decisions

    def check_model_type(self, supported_models: object) -> None:
        """Accept the model. transformers knows only its own classes, and would log an error."""

    def save_pretrained(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A calibrated pipeline cannot be saved this way, because transformers could not load it again. Store the "
            "calibrator with skprobe.save, and call skprobe.calibrated_pipeline where the model is served."
        )
