"""The options of a prompted model, as the user writes them, and what the user is told of the prompt."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from extract.options import Options
from skprobe.files.labels import listed_labels
from skprobe.messages import listing, warn
from skprobe.network.answering import Answering
from skprobe.network.inputs import Inputs
from skprobe.network.loading import LoadedModel
from skprobe.network.loading.prompts import Prompter, prompted

_LEAST_SHARE = 0.05  # Of the next token's probability, for all answers together.
_CHECKED_ROWS = 4


def with_prompt(model: LoadedModel, options: Options) -> LoadedModel:
    assert options.prompt is not None
    if options.classes is not None:
        raise ValueError("The answers name the classes. Drop --classes (classes=), and give --answers CLASS=WORD,...")
    return prompted(model, _template_text(options.prompt), _words_by_class(options.answers), bool(options.chat))


def _template_text(prompt: str | os.PathLike[str]) -> str:
    if isinstance(prompt, str) and "{" in prompt:
        return prompt
    if not os.path.isfile(os.path.expanduser(prompt)):
        raise ValueError(f"The prompt {str(prompt)!r} is no file and has no field. Check the path, or add {{text}}.")
    # Editors end a file with a new line, which is not meant as the prompt's last token.
    return Path(prompt).expanduser().read_text(encoding="utf-8-sig").removesuffix("\n")


def _words_by_class(answers: Any) -> dict[str, str]:
    if isinstance(answers, Mapping):
        pairs = [(str(name), str(word)) for name, word in answers.items()]
    elif isinstance(answers, str | os.PathLike):
        pairs = [_class_and_word(entry) for entry in listed_labels(answers) or ()]
    elif isinstance(answers, set | frozenset):
        raise TypeError("answers is a set, which has no order. Give a list, or a dict of class names to words.")
    else:
        pairs = [(str(word).strip(), str(word)) for word in answers]
    words = dict(pairs)
    if len(words) < max(len(pairs), 2) or not all(name.strip() and word.strip() for name, word in pairs):
        raise ValueError(
            f"--answers (answers=) must give one word for each of two or more classes; got {answers!r}. Write it "
            "as bad,good or as CLASS=WORD,CLASS=WORD."
        )
    return words


def _class_and_word(entry: str) -> tuple[str, str]:
    name, _, word = entry.rpartition("=")
    return (name.strip(), word.strip()) if name else (entry, entry)


def warn_of_unlikely_answers(network: Answering, prompter: Prompter, prompts: Inputs) -> None:
    probabilities = network.next_token(prompts.take(slice(_CHECKED_ROWS))).mean(dim=0)
    share = float(probabilities[network.tokens].sum())
    if share < _LEAST_SHARE:
        likely = [prompter.tokenizer.decode([token]) for token in probabilities.topk(3).indices.tolist()]
        warn(
            f"The model puts little of its probability on the answers: {share:.1%} on the first rows. It would "
            f"rather say {listing(likely)}. Name the answers in the prompt, or choose words that it expects; see "
            "--dry-run."
        )


def describe_prompt(prompter: Prompter, record: dict[str, Any], prompts: Inputs) -> list[str]:
    """The first row as the model reads it, and each answer's token."""
    ids = prompts.kwargs["input_ids"][0][prompts.kwargs["attention_mask"][0] != 0].tolist()
    text = prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    lines = [f"One finished prompt, of {len(ids):,} tokens:"]
    lines += [f"  | {_printable(line)}" for line in text.split("\n")]
    lines.append("The answers' tokens:")
    for name, token in zip(record["answers"], record["answer_tokens"], strict=True):
        lines.append(f"  {_printable(name)}: {prompter.tokenizer.decode([token])!r} ({token})")
    return [*lines, ""]


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
