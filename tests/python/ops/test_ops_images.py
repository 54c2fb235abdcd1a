"""Pooling, resizing and sampling, with seeded random attributes."""

import numpy as np
import pytest

from harness import Graph, refusal, run, sanitize_only
from models import ints
from op_checks import assert_refused, between, by_evaluator, check, check_alone, floats, pick

FILTERS = ["nearest", "linear", "cubic"]
MAPPINGS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def random_window(rng, rank, dilated=True, rounded=True):
    kernel = between(rng, 1, 3, rank)
    window = {"kernel_shape": kernel, "strides": between(rng, 1, 3, rank)}
    if rng.random() < 0.25:
        window["strides"] = np.minimum(window["strides"], kernel).tolist()
        return window | {"auto_pad": pick(rng, "VALID", "SAME_UPPER", "SAME_LOWER")}
    window["pads"] = rng.integers(0, kernel * 2).tolist()
    if dilated:
        window["dilations"] = between(rng, 1, 2, rank)
    if rounded:
        window["ceil_mode"] = between(rng, 0, 1)
    return window


def random_image(rng, rank, dtype=np.float32):
    return floats(rng, 4, 3, *between(rng, 5, 11, rank), dtype=dtype)


@pytest.mark.parametrize("opset", [8, 21])
def test_pools(rng, opset):
    g, new = Graph(opset), opset > 8
    for rank in [1, 2, 2, 3] * 8:
        x, window = g.input(random_image(rng, rank)), random_window(rng, rank, new, new)
        g.output(
            g.MaxPool(x, **window),
            *g.MaxPool(x, results=2, storage_order=between(rng, 0, 1), **window),
            g.AveragePool(x, count_include_pad=between(rng, 0, 1), **window),
            g.LpPool(x, p=between(rng, 1, 3), **window),
            g.GlobalAveragePool(x),
            g.GlobalMaxPool(x),
            g.GlobalLpPool(x, p=3),
        )
    (check if new else check_alone)(g)


def test_pools_of_other_types_and_orders(rng):
    g = Graph(22)
    for dtype in [np.float64, np.float16, np.int8, np.uint8]:
        x = g.input(rng.integers(-100, 100, (2, 3, 6, 7)).astype(dtype))
        g.output(*g.MaxPool(x, results=2, **random_window(rng, 2)))
    for rank in [1, 2, 2, 3]:
        channels_last = g.input(floats(rng, 2, *between(rng, 5, 9, rank), 21))
        x = g.Transpose(channels_last, perm=[0, rank + 1, *range(1, rank + 1)])
        window = random_window(rng, rank)
        g.output(g.MaxPool(x, **window), g.AveragePool(x, **window))
        g.output(*g.MaxPool(x, results=2, **window))
    check_alone(g)


def test_nan_wins_a_maximum_wherever_it_stands():
    g = Graph()
    x = np.where(np.eye(4), np.nan, 1).reshape(4, 1, 2, 2)
    for dtype in [np.float32, np.float64]:
        g.output(g.MaxPool(g.input(x.astype(dtype)), kernel_shape=[2, 2]))
    assert [np.isnan(y).sum() for y in run(g.model(), g.feeds).values()] == [4, 4]


def test_back_from_windows(rng):
    g = Graph(22)
    for rank in [1, 2, 3] * 3:
        x = g.input(floats(rng, 4, 3, *[6] * rank))
        window = {"kernel_shape": [pick(rng, 2, 3)] * rank}
        window["strides"] = window["kernel_shape"]
        g.output(g.MaxUnpool(*g.MaxPool(x, results=2, **window), **window))

        image, block = ints(*between(rng, 5, 8, rank)), ints(*between(rng, 1, 3, rank))
        strides, dilations = rng.integers(1, 3, (2, rank))
        pads = rng.integers(0, 3, (2, rank))
        blocks = (image + pads.sum(0) - dilations * (block - 1) - 1) // strides + 1
        columns = g.input(floats(rng, 4, 2 * block.prod(), blocks.prod()))
        window = {"strides": strides, "dilations": dilations, "pads": pads.ravel()}
        g.output(g.Col2Im(columns, image, block, **window))
    check(g, by_evaluator(g))  # ONNX Runtime's Col2Im misplaces padded blocks in three dimensions.


def test_resize(rng):
    g = Graph(19)
    for _ in range(120):
        x, mode = g.input(random_image(rng, 2)), pick(rng, *FILTERS)
        attributes = {
            "mode": mode,
            "coordinate_transformation_mode": pick(rng, *MAPPINGS, "half_pixel_symmetric"),
            "nearest_mode": pick(rng, *ROUNDINGS),
            "cubic_coeff_a": pick(rng, -0.75, -0.5),
            "exclude_outside": between(rng, 0, mode == "cubic"),
        }
        if rng.random() < 0.5:
            scales = np.float32([1, 1, *rng.choice([0.25, 0.5, 0.6, 1.3, 2, 3], 2)])
            g.output(g.Resize(x, None, scales, **attributes))
        else:
            g.output(g.Resize(x, None, None, ints(4, 3, *between(rng, 1, 20, 2)), **attributes))
    check(g, atol=3e-5)


def test_resize_of_other_types_and_orders(rng):
    g, scales = Graph(19), np.float32([1, 1, 2.5, 0.6])
    for mode in FILTERS:
        channels_last = g.input(floats(rng, 2, 70, 50, 21))
        g.output(g.Resize(g.Transpose(channels_last, perm=[0, 3, 1, 2]), None, scales, mode=mode))
        g.output(g.Resize(g.input(random_image(rng, 2, np.float64)), None, scales, mode=mode))
    g.output(g.Resize(g.input(rng.integers(0, 1000, (1, 2, 4, 5))), None, scales))
    pixels = g.input(8 * rng.integers(0, 32, (1, 2, 4, 5), np.uint8))
    g.output(g.Resize(pixels, None, np.float32([1, 1, 1, 2]), mode="linear"))
    check_alone(g, by_evaluator(g), atol=1e-4)


def test_resize_by_the_newer_attributes(rng):
    g = Graph(19)
    for _ in range(40):
        x, mode = g.input(floats(rng, 2, 6, 7)), pick(rng, *FILTERS[1:])
        attributes = {
            "mode": mode,
            "axes": pick(rng, [1, 2], [2, 1], [2, 0]),
            "antialias": between(rng, 0, 1),
            "exclude_outside": between(rng, 0, 1),
            "keep_aspect_ratio_policy": pick(rng, "stretch", "not_larger", "not_smaller"),
            "coordinate_transformation_mode": pick(rng, *MAPPINGS),
        }
        g.output(g.Resize(x, None, None, ints(*between(rng, 2, 9, 2)), **attributes))
        roi = np.float32([*rng.uniform(-0.3, 0.4, 2), *rng.uniform(0.6, 1.3, 2)])
        crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
        sizes = ints(*between(rng, 1, 9, 2))
        g.output(g.Resize(x, roi, None, sizes, mode=pick(rng, *FILTERS), axes=[1, 2], **crop))
    check_alone(g, by_evaluator(g), atol=3e-5)


@pytest.mark.parametrize("opset", [7, 9, 10, 11])
def test_older_resizing(rng, opset):
    g, empty = Graph(opset), np.float32([])
    x = g.input(random_image(rng, 2))
    for mode in FILTERS[:2] * 4:
        scales = np.float32([1, 1, *rng.uniform(1 if opset < 10 else 0.3, 3, 2)])
        if opset == 7:
            g.output(g.Upsample(x, mode=mode, scales=scales.tolist()))
        elif opset < 11:
            g.output(g.op("Upsample" if opset == 9 else "Resize", x, scales, mode=mode))
        else:
            g.output(g.Resize(x, empty, empty, ints(4, 3, *between(rng, 2, 20, 2)), mode=mode))
            mapping = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
            g.output(g.Resize(x, empty, scales, **mapping))
    check_alone(g, atol=3e-5)


@pytest.mark.parametrize("opset", [16, 22])
def test_grids(rng, opset):
    g = Graph(opset)
    modes = ["nearest", "bilinear", "bicubic"] if opset == 16 else FILTERS
    for rank in [2] if opset == 16 else [2, 3]:
        x = g.input(random_image(rng, rank))
        grid = g.input(rng.uniform(-2.5, 2.5, (4, *between(rng, 2, 5, rank), rank)).astype("f"))
        for corners in [0, 1]:
            for mode in modes[: 5 - rank]:
                for outside in ["zeros", "border", "reflection"]:
                    attributes = {"mode": mode, "padding_mode": outside, "align_corners": corners}
                    g.output(g.GridSample(x, grid, **attributes))
            if opset > 16:
                theta, size = floats(rng, 4, rank, rank + 1), ints(4, 3, *between(rng, 2, 6, rank))
                g.output(g.AffineGrid(g.input(theta), size, align_corners=corners))
    (check_alone if opset == 16 else check)(g, atol=3e-5)


def test_grid_points_that_are_not_finite():
    g = Graph(22)
    x = g.input(np.float32([1, 2, 3]).reshape(1, 1, 3))
    grid = g.input(np.float32([np.inf, -1e30, np.nan]).reshape(1, 3, 1))
    expected = {
        g.output(g.GridSample(x, grid)): np.float32([[[0, 0, np.nan]]]),
        g.output(g.GridSample(x, grid, padding_mode="border")): np.float32([[[3, 1, np.nan]]]),
    }
    check_alone(g, expected)


def test_deformed_convolution(rng):
    g = Graph(22)
    for _ in range(8):
        groups, offset_groups = pick(rng, 1, 2), pick(rng, 1, 2, 4)
        kernel, strides, dilations = rng.integers(1, 3, (3, 2))
        pads = rng.integers(0, 2, (2, 2))
        out = (ints(5, 6) + pads.sum(0) - dilations * (kernel - 1) - 1) // strides + 1
        taps = offset_groups * kernel.prod()
        x, offsets = g.input(floats(rng, 4, 4, 5, 6)), g.input(floats(rng, 4, 2 * taps, *out))
        weights, bias = floats(rng, 6, 4 // groups, *kernel), pick(rng, None, floats(rng, 6))
        mask = g.input(floats(rng, 4, taps, *out)) if rng.random() < 0.5 else None
        attributes = {"strides": strides, "dilations": dilations, "pads": pads.ravel()}
        attributes |= {"group": groups, "offset_group": offset_groups}
        g.output(g.DeformConv(x, weights, offsets, bias, mask, **attributes))
    check(g, atol=3e-5)


@pytest.mark.parametrize("opset", [10, 16])
def test_regions(rng, opset):
    g = Graph(opset)
    x = g.input(floats(rng, 2, 3, 9, 11))
    for _ in range(12):
        starts, images = rng.uniform(-3, 9, (5, 2)), rng.integers(0, 2, 5)
        rois = np.hstack([starts, starts + rng.uniform(0, 9, (5, 2))]).astype("f")
        height, width = between(rng, 1, 4, 2)
        scale = pick(rng, 1.0, 0.5)
        attributes = {"output_height": height, "output_width": width, "spatial_scale": scale}
        attributes |= {"mode": pick(rng, "avg", "max"), "sampling_ratio": between(rng, 0, 2)}
        if opset == 16:
            mapping = pick(rng, "half_pixel", "output_half_pixel")
            attributes["coordinate_transformation_mode"] = mapping
        g.output(g.RoiAlign(x, g.input(rois), g.input(images), **attributes))
        numbered = g.input(np.hstack([images[:, None], rois]).astype("f"))
        g.output(g.MaxRoiPool(x, numbered, pooled_shape=[height, width], spatial_scale=scale))
    (check_alone if opset == 10 else check)(g)


@pytest.mark.parametrize(
    ("image", "size", "words"), [(2, 1, "image 2 of a batch of 2"), (0, 1e30, "exceeds its image")]
)
def test_a_bad_region_fails_the_run(rng, image, size, words):
    g = Graph()
    x, rois = g.input(floats(rng, 2, 1, 4, 4)), g.input(np.float32([[0, 0, size, size]]))
    g.output(g.RoiAlign(x, rois, g.input(ints(image))))
    assert words in refusal(g.model(), g.feeds, status=3)


def test_suppression(rng):
    g = Graph(11)
    boxes, scores = g.input(rng.random((2, 30, 4), "f")), g.input(floats(rng, 2, 3, 30))
    for centred in [0, 1]:
        for limits in [[], [ints(5)], [ints(99), np.float32([0.3]), np.float32([-0.2])]]:
            g.output(g.NonMaxSuppression(boxes, scores, *limits, center_point_box=centred))
    # Many boxes of all sizes, in clusters far apart, as torchvision separates its classes.
    corners = rng.random((1, 2000, 2)) + 9 * rng.integers(0, 7, (1, 2000, 1))
    many = np.concatenate([corners, corners + rng.random((1, 2000, 2)) ** 3], -1).astype("f")
    many[0, :3] = [[-1e30, 0, 1e30, 1], [0, 0, 60, 60], [5, 5, 5, 5]]
    boxes, scores = g.input(many), g.input(floats(rng, 1, 2, 2000))
    for most, overlap in [(2000, 0.0), (2000, 0.3), (100, 0.1)]:
        g.output(g.NonMaxSuppression(boxes, scores, ints(most), np.float32([overlap])))
    check_alone(g)


IMAGE = (1, 2, 4, 4)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        ("MaxPool", [IMAGE], {"kernel_shape": [2]}, "must have 2 entries"),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "strides": [0, 1]}, "strides is [0, 1]"),
        ("AveragePool", [IMAGE], {"kernel_shape": [5, 2]}, "no window fits"),
        ("LpPool", [IMAGE], {"kernel_shape": [2, 2**62]}, "entries must be from 1"),
        ("Col2Im", [(1, 4, 8), ints(4, 4), ints(2, 2)], {}, "9 blocks of 4"),
        (
            "MaxUnpool",
            [(1, 1, 2), ints([[0, 1]]), ints(1, 1, 4)],
            {"kernel_shape": [2]},
            "disagree",
        ),
        ("Resize", [IMAGE], {}, "either scales or sizes"),
        ("Resize", [IMAGE, None, np.float32([1, 1, np.nan, 1])], {}, "cannot scale"),
        ("Resize", [IMAGE, None, None, ints(1, 2, 4, 2**40)], {}, "the limit is"),
        ("Resize", [(0, 2), None, None, ints(1, 2)], {}, "cannot resize a length of 0"),
        ("GridSample", [IMAGE, (1, 2, 2, 3)], {}, "must be f32[1,?,?,2]"),
        ("DeformConv", [IMAGE, (1, 2, 2, 2), (1, 4, 3, 3)], {}, "must be f32[1,8,3,3]"),
        ("RoiAlign", [IMAGE, (1, 4), ints(0)], {"sampling_ratio": 2**40}, "from 0 to 256"),
        ("RandomNormalLike", [IMAGE], {"dtype": 6}, "gives floats"),
    ],
)
def test_refusals(op, inputs, attributes, words):
    assert_refused(op, inputs, attributes, words)


@pytest.mark.parametrize("rounding", sanitize_only(ROUNDINGS[:1], ROUNDINGS))
def test_nearest_ties_fall_as_in_onnx_runtime(rng, rounding):
    """Each result holds the indices that were read, joined so that there are few files."""
    lengths = [(14, 19), *[(a, b) for a in range(2, 31, 2) for b in range(3, 40, 2)]]
    lengths += [between(rng, 2, 700, 2) for _ in range(60)]
    g = Graph(19)
    ramps = {a: g.input(np.arange(a, dtype=np.float32)) for a in sorted({a for a, _ in lengths})}
    for mapping in [*MAPPINGS, "half_pixel_symmetric"]:
        modes = {"nearest_mode": rounding, "coordinate_transformation_mode": mapping}
        parts = [g.Resize(ramps[a], None, None, ints(b), **modes) for a, b in lengths]
        for scale in 0.6, 1.2, 1.4, 2.2, 19 / 14:
            parts += [g.Resize(ramps[a], None, np.float32([scale]), **modes) for a in (6, 14, 30)]
        g.output(g.Concat(*parts, axis=0))
    check_alone(g, rtol=0, atol=0)


def test_same_padding_of_a_pool_may_be_negative(rng):
    g = Graph(19)
    for rank in [1, 2, 3] * 8:
        kernel = between(rng, 1, 3, rank)
        window = {"kernel_shape": kernel, "auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER")}
        window["strides"] = [k + between(rng, 0, 5) for k in kernel]
        x = g.input(random_image(rng, rank))
        g.output(g.AveragePool(x, count_include_pad=between(rng, 0, 1), **window))
        g.output(g.LpPool(x, **window), *g.MaxPool(x, results=2, **window))
    check(g)


def test_the_gradient_of_a_pool_that_crops():
    g = Graph(19)
    x = g.input(np.ones((1, 1, 12), np.float32), "x")
    g.output(g.AveragePool(x, kernel_shape=[2], strides=[6], auto_pad="SAME_UPPER"))
    expected = [0, 0, 0.5, 0.5, 0, 0] * 2  # The padding is -4, so 2 elements go at each end.
    assert run(g.model(), g.feeds, grad="x")["x.grad"].ravel().tolist() == expected


def test_same_padding_of_a_convolution_is_never_negative(rng):
    g = Graph(19)
    x, w = g.input(floats(rng, 1, 2, 12)), floats(rng, 3, 2, 2)
    g.output(*[g.Conv(x, w, strides=[6], auto_pad=pad) for pad in ("SAME_UPPER", "SAME_LOWER")])
    check_alone(g, by_evaluator(g))
