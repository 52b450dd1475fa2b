"""`Embedding` and `EmbeddingBag`: torch modules whose rows live in a table of a store.

A forward pass pulls the rows. Their gradient becomes that of the module's parameter, where torch's own tools scale,
clip and clear it. The step of the optimizer that holds the parameter pushes it.
"""

from typing import TYPE_CHECKING

from topocomm.errors import ArgumentError
from topocomm.kv.nn.modules import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "accumulate":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        raise ArgumentError(
            "There is no accumulate, as gradients add up until the optimizer's step. In place of its block, write:\n"
            "    for batch in batches:\n"
            "        loss_of(batch).backward()\n"
            "    optimizer.step()\n"
            "    optimizer.zero_grad()"
        )
