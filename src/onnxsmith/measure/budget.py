"""The accuracy budget."""

import re
from typing import Self

from msgspec import Struct

from onnxsmith.errors import InputError

_WRITTEN = re.compile(r"(\d+(?:[.,]\d*)?|[.,]\d+)\s*(%|pts?|)", re.ASCII | re.IGNORECASE)


class Budget(Struct, frozen=True):
    amount: float  # 0.01 for both 1% and 1pt
    relative: bool

    @classmethod
    def parse(cls, written: object) -> Self:
        match = _WRITTEN.fullmatch(str(written).strip())
        if match is None or not match[2]:
            number = match[1] if match else "1"
            raise InputError(
                f"The budget {written!r} needs a number and a unit: '{number}%' is relative to "
                f"the source model's score, '{number}pt' is absolute."
            )
        amount = float(match[1].replace(",", ".")) / 100
        if match[2] == "%" and amount >= 1:
            raise InputError(f"The budget {written!r} would let in any model. Give under 100%.")
        return cls(amount, relative=match[2] == "%")

    @property
    def unit(self) -> str:
        return "%" if self.relative else "pt"

    def format(self, drop: float) -> str:
        """A drop in this budget's unit."""
        return f"{round(drop * 100, 2) + 0.0:.2f}{self.unit}"  # adding 0.0 turns -0.0 into 0.0

    def __str__(self) -> str:
        return f"{self.amount * 100:g}{self.unit}"
