"""Private parts of torch.distributed."""

from typing import Any

from torch import Tensor


def all_gather(shard: Tensor, dim: int, mesh: Any) -> Tensor:
    """The public one with a gradient takes no device mesh, and gives a list that a copy must join."""
    # Some of AMD's builds for Windows lack the module.
    from torch.distributed._functional_collectives import all_gather_tensor_autograd

    whole: Tensor = all_gather_tensor_autograd(shard, dim, mesh)
    return whole
