"""Keeps a compiled backward pass from drawing dropout's seed again.

To save memory, torch's partitioner may repeat any forward op in backward. It gives a random op its old
generator state only inside a checkpoint, and at an `activation_memory_budget` of 0 it heeds no tag or
setting that asks to keep a value. So the seeds are added to its choice. Each takes 16 bytes.
"""

from functools import cache, wraps
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from hipattn._compat.internals import argument_names


@cache
def save_seeds_when_compiling() -> None:
    """Call it from a fake implementation, which runs before the graph is partitioned."""
    from torch._functorch import partitioners  # slow to import

    choose = partitioners.choose_saved_values_set

    @wraps(choose)
    def choose_with_seeds(graph: Graph, node_info: Any, *args: Any, **kwargs: Any) -> list[Node]:
        saved = dict.fromkeys(choose(graph, node_info, *args, **kwargs))
        for call in _attention_calls(graph):
            draw = _draw_of(call)
            if draw and node_info.is_required_fw(draw) and not partitioners.must_recompute(draw):
                saved[draw] = None
            # Under a budget, torch may choose the tuple that a selective checkpoint keeps, and then fail.
            if call in saved:
                del saved[call]
                saved |= dict.fromkeys(call.users)
        # A seed can't be kept from within a body, such as a scan's, so the body's results are.
        for body in filter(_is_body_that_draws, graph.find_nodes(op="get_attr")):
            for caller in filter(node_info.is_required_fw, body.users):
                saved.pop(caller, None)
                saved |= dict.fromkeys(caller.users)
        return list(saved)

    partitioners.choose_saved_values_set = choose_with_seeds  # type: ignore[assignment]


def _attention_calls(graph: Graph) -> list[Node]:
    ops = torch.ops.hipattn._flash_attn.default, torch.ops.hipattn._flash_attn_paged.default
    return [call for op in ops for call in graph.find_nodes(op="call_function", target=op)]


def _is_body_that_draws(attribute: Node) -> bool:
    body = attrgetter(str(attribute.target))(attribute.graph.owning_module)
    return isinstance(body, GraphModule) and (
        any(map(_draw_of, _attention_calls(body.graph)))
        or any(map(_is_body_that_draws, body.graph.find_nodes(op="get_attr")))
    )


def _draw_of(call: Node) -> Node | None:
    node: Any = call.args[argument_names(call.target).index("dropout_seed")]
    while node is not None and node.all_input_nodes:  # Under vmap, the seed is a view of the draw.
        node = node.all_input_nodes[0]
    return node if node is not None and node.op == "call_function" else None
