"""What an experts module is given in place of its matrices."""

from dataclasses import dataclass

from torch import Tensor

from ._layout import Layout
from ._steps import Server


@dataclass(eq=False, repr=False)
class Layer:
    """One module's experts in the store. Printing a bank would read slots that have no memory."""

    server: Server
    layout: Layout
    bank: list[Tensor]
    router: Tensor | None
    """The weights by which its experts seem to be chosen. They serve only for guesses."""
    following: "Layer | None"
    """The module that runs next. After the last one the token ends."""
