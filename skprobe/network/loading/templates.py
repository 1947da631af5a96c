"""A prompt's template: fixed text around {fields}."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from string import Formatter
from typing import Any, Self

_BRACES = "Write a field as {column}, and a brace that is only text as {{ or }}."
_MARK = "\ue000"  # A character for private use, which stands for a field while a chat template is applied.
_FIXED_DAY = datetime(2025, 1, 1)  # Some chat templates state today's date, which would change the prompt daily.


@dataclass(frozen=True)
class Template:
    pieces: tuple[str, ...]  # Before, between and after the fields.
    slots: tuple[str, ...]  # The field in each gap.

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise ValueError(f"The prompt has a brace without its partner. {_BRACES}") from error
        pieces = [""]
        slots = []
        for literal, name, form, conversion in parts:
            pieces[-1] += literal
            if name is None:
                continue
            if not name or form or conversion:
                raise ValueError(f"The prompt has braces that hold more or less than a column's name. {_BRACES}")
            slots.append(name)
            pieces.append("")
        if not slots:
            raise ValueError("The prompt has no field, so every row would read the same. Put {text} in it.")
        return cls(tuple(pieces), tuple(slots))

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(self.slots))

    def fill(self, values: Mapping[str, str]) -> str:
        filled = (values[slot] + piece for slot, piece in zip(self.slots, self.pieces[1:], strict=True))
        return self.pieces[0] + "".join(filled)

    def written(self) -> str:
        """As `parse` and `str.format` read it."""
        escaped = tuple(re.sub(r"[{}]", r"\g<0>\g<0>", piece) for piece in self.pieces)
        return Template(escaped, self.slots).fill({name: f"{{{name}}}" for name in self.slots})

    def without_final_spaces(self) -> "Template":
        return Template((*self.pieces[:-1], self.pieces[-1].rstrip(" ")), self.slots)

    def in_chat(self, tokenizer: Any) -> "Template":
        """As the user's message, up to where the assistant's reply begins."""
        if not tokenizer.chat_template:
            raise ValueError("The model's tokenizer has no chat template. Drop --chat (chat=True).")
        messages = [{"role": "user", "content": _MARK.join(self.pieces)}]
        text = tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,  # Else a reasoning model's next token opens its thoughts.
            strftime_now=_FIXED_DAY.strftime,
        )
        pieces = tuple(text.split(_MARK))
        if len(pieces) != len(self.pieces):
            raise ValueError("The chat template does not hold the message once. Write it out in the prompt instead.")
        return Template(pieces, self.slots)
