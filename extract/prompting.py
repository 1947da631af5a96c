"""Read the options of a prompted language model, and tell the user what the model makes of the prompt."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import nn

from extract.options import Options
from extract.responses import check_log_probability, with_responses
from skprobe.files.labels import listed_labels
from skprobe.messages import advice, listing, option, warn
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.prompts import prompted
from skprobe.network.scorer import ResponseScorer
from skprobe.network.verbalizer import Verbalizer
from skprobe.preprocessing.prompts import PromptPreprocessor

_MIN_ANSWER_PROBABILITY = 0.05  # There is a warning if all the answers together are less likely than this.
_CHECKED_ROWS = 4


def with_prompt(model: LoadedModel, options: Options) -> LoadedModel:
    """Return the language model as a classifier with the options' prompt: of its answers, or else of responses."""
    assert options.prompt is not None
    if model.task == "responses":
        return with_responses(model, _template_text(options.prompt), options)
    assert options.answers is not None
    if options.classes is not None:
        raise ValueError(f"The answers name the classes. Drop {option('classes')}, and give {_named_answers()}.")
    return prompted(model, _template_text(options.prompt), _words_by_class(options.answers), bool(options.chat))


def _named_answers() -> str:
    return advice(shell="--answers CLASS=WORD,CLASS=WORD", python="answers={CLASS: WORD, ...}")


def _template_text(prompt: str | os.PathLike[str]) -> str:
    """Return the prompt itself if it has a field, and otherwise the text of the file that it names."""
    if isinstance(prompt, str) and "{" in prompt:
        return prompt
    if not os.path.isfile(os.path.expanduser(prompt)):
        raise ValueError(
            f"The prompt {str(prompt)!r} is not a file and has no field. Check the path, or put {{text}} in the prompt."
        )
    # Editors end a file with a new line, which is not meant to be the prompt's last token.
    return Path(prompt).expanduser().read_text(encoding="utf-8-sig").removesuffix("\n")


def _words_by_class(answers: Iterable[object] | str | os.PathLike[str]) -> dict[str, str]:
    """Map each class to its word. A word that is given alone also names its class."""
    if isinstance(answers, Mapping):
        pairs = [(str(name), str(word)) for name, word in answers.items()]
    elif isinstance(answers, str | os.PathLike):
        pairs = [_class_and_word(str(entry)) for entry in listed_labels(answers) or ()]
    elif isinstance(answers, set | frozenset):
        raise TypeError("answers is a set, which has no order. Give a list, or a dict of class names to words.")
    else:
        pairs = [(str(word).strip(), str(word)) for word in answers]
    words = dict(pairs)
    repeats_a_class = len(words) < len(pairs)
    has_blank = not all(name.strip() and word.strip() for name, word in pairs)
    if len(words) < 2 or repeats_a_class or has_blank:
        raise ValueError(
            f"{option('answers')} must give one word for each of two or more classes; got {answers!r}. Write it as "
            f"{option('answers', ['bad', 'good'])}, or as {_named_answers()}."
        )
    return words


def _class_and_word(entry: str) -> tuple[str, str]:
    """Read an entry that is CLASS=WORD, or WORD alone."""
    name, _, word = entry.rpartition("=")
    if not name:
        return entry, entry
    return name.strip(), word.strip()


def check_prompted(network: nn.Module, preprocessor: PromptPreprocessor, prompts: Inputs) -> None:
    """Check a prompted model on the first rows, which are on its device."""
    if isinstance(network, ResponseScorer):
        check_log_probability(network, prompts)
    elif isinstance(network, Verbalizer):
        _warn_of_unlikely_answers(network, preprocessor, prompts)


def _warn_of_unlikely_answers(network: Verbalizer, preprocessor: PromptPreprocessor, prompts: Inputs) -> None:
    """Warn if the model would seldom continue the first few prompts with any of the answers."""
    probabilities = network.next_token(prompts.take(slice(_CHECKED_ROWS))).mean(dim=0)
    of_answers = float(probabilities[network.tokens].sum())
    if of_answers < _MIN_ANSWER_PROBABILITY:
        likeliest = [preprocessor.tokenizer.decode([token]) for token in probabilities.topk(3).indices.tolist()]
        warn(
            f"The model puts little of its probability on the answers: {of_answers:.1%} on the first rows. It would "
            f"rather say {listing(likeliest)}. Name the answers in the prompt, or choose words that it expects."
            + advice(shell=" --dry-run shows the prompt as the model reads it.", python="")
        )


def describe_prompt(preprocessor: PromptPreprocessor, prompts: Inputs) -> list[str]:
    """Return lines that show the first prompt as the model reads it, with its response if it has one."""
    is_real = prompts.kwargs["attention_mask"][0] != 0
    tokens = prompts.kwargs["input_ids"][0][is_real].tolist()
    text = str(preprocessor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
    lines = [f"One finished prompt, of {len(tokens):,} tokens:"]
    if "response_mask" in prompts.kwargs:
        scored = prompts.kwargs["input_ids"][0][prompts.kwargs["response_mask"][0] != 0].tolist()
        pieces = [preprocessor.tokenizer.decode([token]) for token in scored]
        lines = [f"One prompt with its response, of {len(tokens):,} tokens. Those scored are {listing(pieces, 20)}:"]
    lines += [f"  | {_printable(line)}" for line in text.split("\n")]
    return [*lines, ""]


def _printable(text: str) -> str:
    """Spell out every character that cannot be seen, such as a no-break space, since it may change the tokens."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
