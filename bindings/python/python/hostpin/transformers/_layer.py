"""What an experts module is given in place of its matrices."""

from dataclasses import dataclass

from torch import Tensor

from .. import Store
from ._layout import Layout
from ._steps import Server


@dataclass(eq=False, repr=False)
class Layer:
    """One module's experts in the store. Printing a bank would read slots that have no memory."""

    server: Server
    position: int
    """That of its store among the server's."""
    layout: Layout
    own: range
    """Those of the module's experts that this process holds."""
    bank: list[Tensor]
    router: Tensor | None
    """The weights by which its experts seem to be chosen. They serve only for guesses."""
    following: "Layer | None"
    """The module that runs next. After the last one the token ends."""

    @property
    def store(self) -> Store:
        return self.server.stores[self.position]

    def holds(self, experts: Tensor) -> Tensor:
        return (experts >= self.own.start) & (experts < self.own.stop)
