"""The strategy for `conv1x1`."""

from hypothesis import strategies as st

from tests.contracts.properties import Conv1x1
from tests.contracts.properties.strategies.common import case_fields, choice, counts, gradient_fields, mostly


@st.composite
def conv1x1(draw, scope):
    fields = case_fields(draw, scope, ("x", "weight", "bias", "grad_out"))
    # A plan picks its kernel by the strides.
    fields["repeats_dense"] = False
    products = 2**32 if scope.is_gpu else 2**23
    channels = draw(counts(2100 if scope.is_gpu else 300))
    filters = draw(counts(min(1100 if scope.is_gpu else 300, products / 256 / channels)))
    pixels = min(products / max(channels, 32) / max(filters, 64), 2**23 / max(channels, filters))
    height = draw(counts(min(pixels, 130)))
    width = draw(counts(min(pixels / height, 130)))
    batch = draw(counts(min(pixels / height / width, 70)))
    sizes = {"batch": batch, "channels": channels, "filters": filters, "height": height, "width": width}
    fills_gpu = scope.is_gpu and draw(choice(False, False, True))
    if fills_gpu:
        # From half a round of tiles to several, as the larger kernels and Hopper's need.
        sizes.update(channels=draw(counts(520)), filters=draw(st.integers(65, 520)))
        sizes.update(height=draw(st.integers(4, 40)), width=draw(st.integers(4, 40)))
        pixels = draw(st.integers(70, 500)) * 128 * 128 // max(sizes["filters"], sizes["channels"], 128)
        sizes["batch"] = -(-pixels // (sizes["height"] * sizes["width"]))
    if draw(choice(False, True, fills_gpu, fills_gpu)):  # as in most models
        sizes.update({name: -(-sizes[name] // 8) * 8 for name in ("channels", "filters", "width")})
    if empty := draw(mostly(None, *sizes, odds=20)):
        sizes[empty] = 0
    if draw(mostly(False, True, odds=10)):
        sizes["batch"] = None
    return Conv1x1(
        **fields,
        **sizes,
        **gradient_fields(draw, ("x", "weight", "bias")),
        stride=draw(mostly((1, 1), (2, 2), (1, 2), (3, 1), (5, 7))),
        has_bias=draw(st.booleans()),
        is_weight_flat=draw(st.booleans()),
    )
