"""The ops of ai.onnx.ml, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from harness import Graph, assert_close, on_model, reference, refusal, run
from op_checks import between, by_runtime, check, floats, pick

DOMAIN = "ai.onnx.ml"
ROWS, FEATURES = 37, 4
POSTS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


class Classical(Graph):
    def __init__(self, version=3):
        super().__init__(17)
        self.version = version

    def add(self, op, *operands, **attributes):
        results = 2 if op.endswith("Classifier") else 1
        self.op(op, *operands, results=results, domain=DOMAIN, **attributes)
        return self.output(*self.nodes[-1].output)

    def model(self):
        model = super().model()
        model.opset_import.append(helper.make_opsetid(DOMAIN, self.version))
        return model


def whole_numbers(rng, *shape, missing=0.0):
    """Few values, so that features meet thresholds and scores tie."""
    x = rng.integers(-2, 3, shape).astype(np.float32)
    return np.where(rng.random(shape) < missing, np.float32("nan"), x)


def test_features_and_linear_models():
    rng, g = np.random.default_rng(0), Classical()
    values = whole_numbers(rng, ROWS, FEATURES)
    values[0], values[1] = 0, -2
    x, holed = g.input(values), g.input(whole_numbers(rng, ROWS, FEATURES, missing=0.3))
    row, counts = g.input(values[2]), g.input(values.astype(np.int64))
    for operand in x, row, counts, g.input(values.astype(np.float64)):
        for n in 1, FEATURES:
            g.add("Scaler", operand, offset=floats(rng, n), scale=floats(rng, n))
        for norm in "MAX", "L1", "L2":
            g.add("Normalizer", operand, norm=norm)
        g.add("ArrayFeatureExtractor", operand, np.int64([[3, 0], [3, 1]]))
    for mark, n in (np.nan, FEATURES), (1.0, 1):
        g.add("Imputer", holed, imputed_value_floats=floats(rng, n), replaced_value_float=mark)
    g.add("Imputer", counts, imputed_value_int64s=[5, 6, 7, 2**60 + 1], replaced_value_int64=-1)
    g.add("Binarizer", x, threshold=1.0)
    for post, n in itertools.product(POSTS, (1, 2, 3)):
        linear = {
            "coefficients": whole_numbers(rng, n * FEATURES) / 64,
            "intercepts": [0.5 if post == "PROBIT" else 0.0] * n,
            "post_transform": post,
        }
        g.add("LinearRegressor", pick(rng, x, row), targets=n, **linear)
        if (post, n) != ("PROBIT", 1):
            labels = [7, -3, 5][: max(n, 2)]
            g.add("LinearClassifier", pick(rng, x, counts), classlabels_ints=labels, **linear)
    check(g, atol=1e-4)


def named_trees(rng, kind, targets, least, sparse=True):
    """Four trees, whose weights are sixteenths from `least` up."""
    nodes, votes = [], []

    def grow(tree, ids, depth):
        node = [tree, next(ids), "LEAF", 0, 0.0, 0, 0, 0]
        nodes.append(node)
        if depth and rng.random() < 0.85:
            test = pick(rng, *MODES), between(rng, 0, FEATURES - 1), float(between(rng, -1, 1))
            node[2:] = *test, between(rng, 0, 1), *(grow(tree, ids, depth - 1) for _ in "ft")
        else:
            count = between(rng, 1, targets) if sparse else targets
            for target in rng.permutation(targets)[:count].tolist():
                votes.append((tree, node[1], target, between(rng, least, 3) / 16))
        return node[1]

    for tree in range(4):
        grow(tree, itertools.count(), 3)
    names = "treeids nodeids modes featureids values missing_value_tracks_true"
    names = [f"nodes_{name}" for name in f"{names} falsenodeids truenodeids".split()]
    names += [f"{kind}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return dict(zip(names, columns, strict=True))


def test_tree_classifiers_and_regressors():
    rng, g = np.random.default_rng(1), Classical()
    values = whole_numbers(rng, ROWS, FEATURES, missing=0.2)
    xs = g.input(values), g.input(values.astype(np.float64))
    for post, n, based in itertools.product(POSTS, (1, 3), (False, True)):
        more = {"post_transform": post, "base_values": [1 / 16] * n if based else None}
        for how in pick(rng, "SUM", "AVERAGE"), pick(rng, "MIN", "MAX"):
            # ONNX Runtime drops the base value of a target that has no vote.
            trees = named_trees(rng, "target", n, 1 if post == "PROBIT" else -3, sparse=not based)
            more_still = {"n_targets": n, "aggregate_function": how, **more, **trees}
            g.add("TreeEnsembleRegressor", pick(rng, *xs), **more_still)
        for least in (1, -3) if post != "PROBIT" else ():
            trees, labels = named_trees(rng, "class", n, least), [7, -3, 5][: max(n, 2)]
            g.add(
                "TreeEnsembleClassifier", pick(rng, *xs), classlabels_int64s=labels, **more, **trees
            )
    check(g, atol=1e-4)


def test_tree_ensemble():
    rng, g = np.random.default_rng(2), Classical(version=5)
    values = whole_numbers(rng, ROWS, FEATURES, missing=0.2)
    for how, post in itertools.product(range(4), range(4)):
        dtype, targets = pick(rng, np.float32, np.float64), pick(rng, 1, 3)
        modes = rng.integers(0, 7, 9).astype(np.uint8)
        modes[between(rng, 0, 8)] = 6
        sets = [[*rng.permutation(3)[: between(rng, 1, 3)], np.nan] for _ in modes[modes == 6]]
        g.add(
            "TreeEnsemble",
            g.input(values.astype(dtype)),
            aggregate_function=how,
            post_transform=post,
            n_targets=targets,
            tree_roots=[0, 3, 6],
            nodes_modes=numpy_helper.from_array(modes),
            nodes_featureids=between(rng, 0, FEATURES - 1, 9),
            nodes_splits=numpy_helper.from_array(whole_numbers(rng, 9).astype(dtype)),
            nodes_missing_value_tracks_true=between(rng, 0, 1, 9),
            nodes_trueleafs=[0, 1, 1] * 3,
            nodes_falseleafs=[0, 1, 1] * 3,
            nodes_truenodeids=[1, 0, 2, 4, 4, 6, 7, 8, 10],
            nodes_falsenodeids=[2, 1, 3, 5, 5, 7, 8, 9, 11],
            membership_values=numpy_helper.from_array(np.concatenate(sets).astype(dtype)),
            leaf_targetids=between(rng, 0, targets - 1, 12),
            leaf_weights=numpy_helper.from_array(floats(rng, 12, dtype=dtype)),
        )
    # ONNX Runtime has the numbers of softmax and logistic the wrong way round.
    swapped = g.model()
    for attribute in (a for node in swapped.graph.node for a in node.attribute):
        if attribute.name == "post_transform":
            attribute.i = [0, 2, 1, 3][attribute.i]
    check(g, reference(swapped, g.feeds))


def stump(g=None, x=(-1, 2), **changes):
    g = g or Classical()
    attributes = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "class_treeids": [0, 0, 0, 0],
        "class_nodeids": [1, 1, 2, 2],
        "class_ids": [0, 1, 0, 1],
        "class_weights": [0.75, 0.25, 0.125, 0.875],
        "classlabels_int64s": [4, 9],
    }
    g.add("TreeEnsembleClassifier", g.input(np.float32(x)[:, None]), **attributes | changes)
    return g


def test_votes_for_the_second_class_alone_and_thresholds_of_nan():
    g = Classical()
    votes = {"class_treeids": [0, 0], "class_nodeids": [1, 2], "class_ids": [1, 1]}
    for weights, post in itertools.product(([-1.0, 0.25], [0.25, 0.75]), ("NONE", "LOGISTIC")):
        stump(g, class_weights=weights, post_transform=post, **votes)
    for mode, missing in itertools.product(MODES, (0, 1)):
        branch = {
            "nodes_modes": [mode, "LEAF", "LEAF"],
            "nodes_values": [np.nan, 0.0, 0.0],
            "nodes_missing_value_tracks_true": [missing, 0, 0],
        }
        stump(g, (-1, 0, 2, np.nan), class_weights=[-1.0, 1.0], **branch, **votes)
    check(g)


def test_float32_features_beside_thresholds_of_float64():
    g, expected = Classical(), []
    tests = [np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal]
    for (mode, test), threshold in itertools.product(zip(MODES, tests, strict=True), (0.1, 0.7, 2)):
        near = np.float32(threshold)
        x = np.float32([np.nextafter(near, np.float32(0)), near, np.nextafter(near, np.float32(9))])
        exact = numpy_helper.from_array(np.float64([threshold, 0, 0]))
        branch = {"nodes_modes": [mode, "LEAF", "LEAF"], "nodes_values_as_tensor": exact}
        stump(g, x, nodes_values=None, **branch)
        expected.append(np.where(test(np.float64(x), threshold), 4, 9))
    outputs = run(g.model(), g.feeds)
    np.testing.assert_array_equal([outputs[node.output[0]] for node in g.nodes], expected)


def test_opposite_votes_with_a_bias_as_catboost_writes():
    votes = {"class_weights": [-1.0, 1.0, -3.0, 3.0], "base_values": [2.0, -2.0]}
    g = stump(post_transform="LOGISTIC", **votes)
    label, scores = g.nodes[0].output
    margins = np.float32([[1, -1], [-1, 1]])
    check(g, {label: np.int64([4, 9]), scores: 1 / (1 + np.exp(-margins))})


def test_a_final_zip_map_gives_its_tensor_and_the_higher_of_two_scores_wins():
    g = stump()
    label, scores = g.nodes[0].output
    g.op("ZipMap", scores, results=["maps"], domain=DOMAIN, classlabels_int64s=[4, 9])
    number = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, number))
    g.outputs[1] = helper.make_value_info("maps", maps)
    rows = [[row[4], row[9]] for row in by_runtime(g)["maps"]]
    assert_close(run(g.model(), g.feeds), {label: np.int64([4, 9]), "maps": np.float32(rows)})
    assert '"maps" is a tensor' in on_model("explain", g.model(), g.feeds).stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"classlabels_int64s": None, "classlabels_strings": ["a", "b"]}, "integer labels"),
        ({"nodes_featureids": [1, 0, 0]}, "nodes_featureids is 1, but must be from 0 to 0"),
        ({"nodes_truenodeids": [5, 0, 0]}, "names node 5, which tree 0 lacks"),
        ({"nodes_values": [0.0]}, "nodes_values has 1 entries, but must have 3"),
        ({"class_ids": [0, 1, 0, 2]}, "class_ids is 2"),
    ],
)
def test_refusals(changes, words):
    g = stump(**changes)
    assert words in refusal(g.model(), g.feeds)


def test_a_cycle_fails_the_run():
    g = stump(nodes_truenodeids=[0, 0, 0])
    assert "tree 0 has a cycle" in on_model("run", g.model(), g.feeds, status=3).stderr
