"""The flags with which `bench` takes a shape of the user's own."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hipattn._cli import masks, text
from hipattn._cli.masks import Mask
from hipattn._cli.scoring import NO_WINDOW
from hipattn._cli.workloads import CUSTOM, Attention, Row

_TYPES = {name: dtype for dtype, name in text.TYPE_NAMES.items()}
_LARGEST_HEAD = 512
_PREFIX = "shape_"


def _number(kind: type, holds: Callable[[float], bool], description: str) -> Callable[[str], Any]:
    def parse(given: str) -> Any:
        with suppress(ValueError):
            if holds(value := kind(given)):
                return value
        raise argparse.ArgumentTypeError(f"{given!r} is not {description}")

    return parse


_count = _number(int, lambda x: 0 < x < 2**31, "a positive whole number below 2^31")
_head_size = _number(int, lambda x: 0 < x <= _LARGEST_HEAD, f"a whole number from 1 to {_LARGEST_HEAD}")
_reach = _number(int, lambda x: -1 <= x < 2**31, "a number of keys, or -1 for no limit")
_cap = _number(float, lambda x: 0 <= x < math.inf, "a positive number, or 0 for none")
_share_lost = _number(float, lambda x: 0 <= x < 1, "a share of at least 0 and below 1")
_share_kept = _number(float, lambda x: 0 < x <= 1, "a share above 0 and at most 1")


def _mask(given: str) -> Mask:
    kind, has_amount, amount = given.partition(":")
    if kind not in masks.KINDS:
        raise argparse.ArgumentTypeError(f"{kind!r} is not one of {', '.join(masks.KINDS)}")
    if not has_amount:
        return Mask(kind, masks.KINDS[kind] or 0)
    if masks.KINDS[kind] is None:
        raise argparse.ArgumentTypeError(f"{kind} takes no amount")
    return Mask(kind, {"padding": _share_lost, "documents": _count}.get(kind, _share_kept)(amount))


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a shape of your own",
        "Attention, in place of the workloads. It needs --queries, --heads and --head-size.",
    )

    def flag(name: str, summary: str, **how: Any) -> None:
        dest = _PREFIX + name.replace("-", "_")
        group.add_argument(f"--{name}", dest=dest, default=argparse.SUPPRESS, help=summary, **how)

    flag("batch", "sequences (default: 1)", type=_count, metavar="N")
    flag("queries", "the length of q", type=_count, metavar="N")
    flag("keys", "the length of k and v (default: that of q)", type=_count, metavar="N")
    flag("heads", "the heads of q", type=_count, metavar="N")
    flag("key-heads", "the heads of k and v (default: those of q)", type=_count, metavar="N")
    flag("head-size", "the elements of a head", type=_head_size, metavar="N")
    flag("dtype", "(default: bf16)", choices=list(_TYPES))
    flag("causal", "aligned bottom right", action="store_true")
    flag("window", "keys seen on each side, or -1 for all", type=_reach, nargs=2, metavar=("LEFT", "RIGHT"))
    flag("softcap", "cap the scores with tanh", type=_cap, metavar="CAP")
    flag("alibi", "add ALiBi's bias", action="store_true")
    flag("dropout", "the share of weights to drop", type=_share_lost, metavar="P")
    kinds = ", ".join(str(_mask(kind)) for kind in masks.KINDS)
    flag("mask", f"one of {kinds}; the amounts shown are the defaults", type=_mask, metavar="KIND[:AMOUNT]")
    flag("backward", "time forward plus backward", action="store_true")


def row_of(args: argparse.Namespace) -> Row | None:
    """None if no flag was given. Raises ValueError if they make no shape."""
    given = {key.removeprefix(_PREFIX): value for key, value in vars(args).items() if key.startswith(_PREFIX)}
    if not given:
        return None
    if args.workloads or args.saved:
        other = "--from" if args.saved else f"the workload {args.workloads[0]}"
        raise ValueError(
            f"{_flag(next(iter(given)))} describes a shape of your own, and can't go with {other}"
        )
    if missing := [_flag(name) for name in ("queries", "heads", "head_size") if name not in given]:
        raise ValueError(f"a shape of your own also needs {', '.join(missing)}")
    given["size"] = given.pop("head_size")
    given["dtype"] = _TYPES[given.get("dtype", "bf16")]
    given["window"] = tuple(given.get("window", NO_WINDOW))
    shape = Attention(**{"batch": 1, "keys": given["queries"], "key_heads": given["heads"]} | given)
    if shape.heads % shape.key_heads:
        raise ValueError(f"--heads {shape.heads} is not a multiple of --key-heads {shape.key_heads}")
    return CUSTOM, _name_of(shape), shape


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _name_of(shape: Attention) -> str:
    """Each shape has its own, so that a report keeps them all."""
    parts = {
        "train": shape.backward,
        f"b{shape.batch}-q{shape.queries}-k{shape.keys}": True,
        f"h{shape.heads}-hk{shape.key_heads}-d{shape.size}": True,
        text.TYPE_NAMES[shape.dtype]: True,
        "causal": shape.causal,
        "window:{},{}".format(*shape.window): shape.window != NO_WINDOW,
        f"softcap:{shape.softcap:.10g}": shape.softcap,
        "alibi": shape.alibi,
        f"dropout:{shape.dropout:.10g}": shape.dropout,
        f"mask:{shape.mask}": shape.mask,
    }
    return "-".join(part for part, applies in parts.items() if applies)
