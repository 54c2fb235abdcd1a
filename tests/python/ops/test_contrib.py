"""ONNX Runtime's own float ops, against ONNX Runtime."""

import json

import numpy as np
import pytest
from onnx import TensorProto, helper

from harness import Graph, assert_close, meshc, on_model, refusal, run, save_model
from op_checks import assert_refused, between, by_runtime, check, check_alone, floats, pick

DOMAIN = "com.microsoft"
BATCH = 3


def contrib(g, op, *operands, results=1, **attributes):
    """Adds a node whose arrays are inputs, and whose results are outputs."""
    operands = [g.input(x) if isinstance(x, np.ndarray) else x for x in operands]
    while operands[-1] is None:
        operands.pop()
    g.op(op, *operands, results=results, domain=DOMAIN, **attributes)
    g.output(*g.nodes[-1].output)
    if results == 4:  # ONNX Runtime cannot infer the type of attention's scores.
        g.outputs[-1].type.tensor_type.elem_type = TensorProto.FLOAT


def maybe(rng, value):
    return pick(rng, None, value)


def ints(rng, least, most, *shape):
    return rng.integers(least, most + 1, shape).astype(np.int32)


def graph_of(add, count, opset=14):
    rng, g = np.random.default_rng(0), Graph(opset)
    for _ in range(count):
        add(rng, g)
    return g


def add_layers(rng, g):
    x, vector = 2 * floats(rng, BATCH, 4, 6), lambda: floats(rng, 6)
    contrib(g, "Gelu", x)
    contrib(g, "BiasGelu", x, vector())
    contrib(g, "FastGelu", x, maybe(rng, vector()))
    contrib(g, "QuickGelu", x, **pick(rng, {}, {"alpha": 1.0}, {"alpha": 0.4}))

    epsilon, axis = pick(rng, {}, {"epsilon": 0.1}), pick(rng, -1, 1)
    for op, results in ("SimplifiedLayerNormalization", 2), ("LayerNormalization", 3):
        scale = floats(rng, *x.shape[axis:])
        g.output(*g.op(op, g.input(x), scale, axis=axis, results=results, **epsilon))
    for op, extras in ("SkipLayerNormalization", 2), ("SkipSimplifiedLayerNormalization", 1):
        skip = floats(rng, *pick(rng, (BATCH,), (1,), ()), 4, 6)
        rest = [maybe(rng, vector()) for _ in range(extras)]
        contrib(g, op, x, skip, vector(), *rest, results=pick(rng, 1, 4), **epsilon)

    segments = pick(rng, (None, None), (ints(rng, 0, 1, BATCH, 4), floats(rng, 2, 6)))
    mask = maybe(rng, (np.arange(4) < ints(rng, 0, 4, BATCH, 1)).astype(np.int32))
    positions = maybe(rng, ints(rng, 0, 6, pick(rng, 1, BATCH), 4))
    tables = floats(rng, 9, 6), floats(rng, 7, 6), segments[1]
    operands = ints(rng, 0, 8, BATCH, 4), segments[0], *tables, vector(), vector(), mask, positions
    contrib(g, "EmbedLayerNormalization", *operands, results=3, **epsilon)

    operands, attributes = [], {"alpha": pick(rng, 1.0, 0.25)}
    for side, shape in ("A", (2, 3, 4, 5)), ("B", (2, 3, 5, 6)):
        swapped, batch_moved = between(rng, 0, 1, 2)
        operand = floats(rng, *shape)
        operand = operand.swapaxes(2, 3) if swapped else operand
        operands.append(np.moveaxis(operand, 2, 0).copy() if batch_moved else operand.copy())
        attributes |= {f"trans{side}": swapped, f"transBatch{side}": batch_moved}
    contrib(g, "FusedMatMul", *operands, **attributes)
    contrib(g, "FusedMatMul", x, vector(), transB=1)


def angles(rng, pairs):
    table = floats(rng, 24, pairs)
    return np.cos(table), np.sin(table)


def add_rotary_embedding(rng, g):
    length, turned = pick(rng, 1, 4), pick(rng, 8, 4)
    x = floats(rng, *pick(rng, (BATCH, length, 3 * 8), (BATCH, 3, length, 8)))
    positions = rng.integers(0, 20, pick(rng, (1,), (BATCH, length)))
    sizes = {"num_heads": 3, "rotary_embedding_dim": turned}
    sizes = pick(rng, {}, {"num_heads": 3}, sizes) if turned == 8 else sizes
    tables = angles(rng, turned // 2)
    contrib(g, "RotaryEmbedding", x, positions, *tables, interleaved=between(rng, 0, 1), **sizes)


def padding_masks(rng, queries, keys):
    """Each keeps the first key, since -10000 leaves a score few digits."""
    flags = ints(rng, 0, 1, BATCH, queries, keys)
    flags[..., 0] = 1
    return [None, ints(rng, 1, keys, BATCH), flags[:, 0].copy(), flags]


def score_bias(rng, heads, queries, keys):
    return maybe(rng, floats(rng, pick(rng, 1, BATCH), pick(rng, 1, heads), queries, keys))


def attention_attributes(rng):
    attributes = {"num_heads": 3, "unidirectional": between(rng, 0, 1)}
    return attributes | pick(rng, {}, {"scale": 0.3}, {"mask_filter_value": -2.0})


def add_attention(rng, g):
    length, held = pick(rng, 1, 4), pick(rng, 0, 2)
    attributes, value_size = attention_attributes(rng), 4 if held else pick(rng, 4, 2)
    if value_size != 4:
        attributes["qkv_hidden_sizes"] = [12, 12, 3 * value_size]
    width, keys = 24 + 3 * value_size, held + length
    masks = padding_masks(rng, length, keys)
    if not attributes["unidirectional"]:
        masks.append(np.array([keys] * BATCH + between(rng, 0, keys - 1, BATCH), np.int32))
    past = floats(rng, 2, BATCH, 3, held, 4) if held else None
    bias = None if held else score_bias(rng, 3, length, keys)
    weights = g.weight(floats(rng, 5, width) / 2), g.weight(floats(rng, width))
    operands = floats(rng, BATCH, length, 5), *weights, pick(rng, *masks), past, bias
    contrib(g, "Attention", *operands, results=2 if held else 1, **attributes)


def add_multi_head_attention(rng, g):
    form, queries = pick(rng, "self", "past", "cross", "by heads"), pick(rng, 1, 4)
    new = queries if form in ("self", "past") else 5
    held, value_size = 2 * (form == "past"), 4 if form in ("past", "by heads") else pick(rng, 4, 2)
    shapes = [(3, new, s) if form == "by heads" else (new, 3 * s) for s in (4, value_size)]
    operands = [floats(rng, BATCH, *shape) for shape in [(queries, 12), *shapes]]
    operands.append(maybe(rng, floats(rng, 24 + 3 * value_size)))
    operands.append(pick(rng, *padding_masks(rng, queries, held + new)))
    operands.append(score_bias(rng, 3, queries, held + new))
    operands += [floats(rng, BATCH, 3, held, 4) for _ in range(2) if held]
    attributes = attention_attributes(rng)
    attributes["unidirectional"] &= queries in (1, new)
    results = (3 if attributes["unidirectional"] else 4) if held else 1
    contrib(g, "MultiHeadAttention", *operands, results=results, **attributes)


def add_grouped_attention(rng, g):
    kv_heads, size = pick(rng, 1, 3), 16
    heads, stage = kv_heads * pick(rng, 1, 2), pick(rng, "prompt", "token", "more")
    batch = 1 if stage == "more" else BATCH  # ONNX Runtime's limit.
    length = 1 if stage == "token" else 4
    total = length + (0 if stage == "prompt" else 5)
    last = np.array([total - 1, *between(rng, 0, total - 1, batch - 1)], np.int32)
    qkv = [floats(rng, batch, length, count * size) for count in (heads, kv_heads, kv_heads)]
    qkv = pick(rng, qkv, [np.concatenate(qkv, axis=2), None, None])
    held = pick(rng, total - length, total + 2)
    past = [floats(rng, batch, kv_heads, held, size) for _ in range(2)]
    rotary = between(rng, 0, 1)
    tables = angles(rng, size // 2) if rotary else (None, None)
    positions = rng.integers(0, 24, (batch, length)) if rotary and pick(rng, 0, 1) else None
    bias = maybe(rng, floats(rng, pick(rng, 1, batch), pick(rng, 1, heads), length, total))
    attributes = {
        "num_heads": heads,
        "kv_num_heads": kv_heads,
        "do_rotary": rotary,
        "rotary_interleaved": between(rng, 0, 1),
        "softcap": pick(rng, 0.0, 2.0),
        "smooth_softmax": pick(rng, -1, 0, 1),
        "qk_output": between(rng, 0, 2),
    }
    attributes |= pick(rng, {}, {"scale": 0.3}, {"local_window_size": 2}, {"causal": 0})
    lengths = last, g.weight(np.int32(total))
    operands = *qkv, *past, *lengths, *tables, positions, bias, maybe(rng, floats(rng, heads))
    results = 4 if attributes["qk_output"] else 3
    contrib(g, "GroupQueryAttention", *operands, results=results, **attributes)


def expert_attributes(rng):
    attributes = {"k": between(rng, 1, 3), "normalize_routing_weights": between(rng, 0, 1)}
    kind = attributes["activation_type"] = pick(rng, "relu", "gelu", "silu", "identity", "swiglu")
    if kind == "swiglu":
        tuned = {"swiglu_limit": 1.0, "activation_alpha": 1.7, "activation_beta": 1.0}
        attributes |= {"swiglu_fusion": 1} | pick(rng, {}, tuned)
    return attributes


def add_experts(rng, g):
    attributes, shape = expert_attributes(rng), pick(rng, (1,), (BATCH, 2))
    first = 6 * (1 + attributes.get("swiglu_fusion", 0))
    layers = []
    for outputs, inputs in (first, 8), (8, 6):
        layers += [
            g.weight(floats(rng, 4, outputs, inputs) / 2),
            maybe(rng, floats(rng, 4, outputs)),
        ]
    contrib(g, "MoE", floats(rng, *shape, 8), floats(rng, np.prod(shape), 4), *layers, **attributes)


def add_quantised_experts(rng, g):
    bits, rows, zeroed = pick(rng, 2, 4, 8), pick(rng, 1, 6), between(rng, 0, 1)
    block = 0 if bits == 8 else pick(rng, 0, 32)  # Else ONNX Runtime rounds the activations.
    attributes = {"k": 2, "normalize_routing_weights": between(rng, 0, 1)}
    attributes |= {"activation_type": "swiglu", "swiglu_fusion": 1, "expert_weight_bits": bits}
    layers, zero_points = [], []
    for outputs, inputs in (2 * 96, 64), (64, 96):
        shape = (4, outputs, inputs // block) if block else (4, outputs)
        codes = rng.integers(0, 256, (4, outputs, inputs * bits // 8), np.uint8)
        scales = floats(rng, *shape) / 2 ** (bits + 2)
        layers += [g.weight(codes), g.weight(scales), maybe(rng, floats(rng, 4, outputs))]
        zeros = rng.integers(0, 256, (*shape[:-1], -(-shape[-1] * bits // 8)), np.uint8)
        zero_points.append(g.weight(zeros) if zeroed else None)
    mixing = maybe(rng, floats(rng, rows, 4))
    if mixing is not None:
        mixing[1:2] = 0
    operands = floats(rng, rows, 64), floats(rng, rows, 4), *layers, *[None] * 3, *zero_points
    contrib(g, "QMoE", *operands, None, mixing, block_size=block, **attributes)


FAMILIES = {
    add_layers: 6,
    add_rotary_embedding: 12,
    add_attention: 20,
    add_multi_head_attention: 24,
    add_grouped_attention: 30,
    add_experts: 14,
    add_quantised_experts: 16,
}


@pytest.mark.parametrize("add", FAMILIES, ids=lambda add: add.__name__[4:])
def test_ops_match_onnx_runtime_under_every_split(add):
    check(graph_of(add, FAMILIES[add]))


def test_quantised_experts_say_that_they_normalise_unasked():
    g = graph_of(add_quantised_experts, FAMILIES[add_quantised_experts])
    notices = on_model("opt", g.model(), g.feeds, "--pass=bind-shapes").stderr
    assert notices.count("QMoE has normalize_routing_weights = 0") == 1


def test_attention_is_fused_in_every_form():
    rng, g = np.random.default_rng(1), Graph()
    for add in [add_attention, add_multi_head_attention, add_grouped_attention] * 12:
        add(rng, g)
    del g.outputs[:]
    g.output(*(node.output[0] for node in g.nodes))
    text = on_model("opt", g.model(), g.feeds, "--pass=bind-shapes,dce,recognise,dce").stdout
    assert text.count("= attention(") == len(g.nodes)
    assert "softmax(" not in text


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_packed_queries_keys_and_values_split_by_groups_of_heads(dtype):
    rng, g = np.random.default_rng(5), Graph()

    def array(*shape):
        return floats(rng, *shape, dtype=dtype) / 8

    packed = g.Add(g.MatMul(g.input(array(1, 2, 96)), array(96, 15 * 32)), array(15 * 32))
    past = [g.input(array(1, 3, 5, 32)) for _ in range(2)]
    operands = packed, None, None, *past, g.input(np.array([6], np.int32)), np.int32(7)
    y, *present = g.GroupQueryAttention(
        *operands, num_heads=9, kv_num_heads=3, results=3, domain=DOMAIN
    )
    g.output(g.MatMul(y, array(9 * 32, 96)), *present)
    job = {"n": 3, "split": "tensor"}
    check(g, splits=[job], atol=1e-5 if dtype == np.float32 else 1e-3)
    report = json.loads(on_model("explain", g.model(), g.feeds, json=True, **job).stdout)
    assert {move["kind"] for move in report["transfers"]} == {"input", "reduce", "output"}


def test_quantised_experts_are_not_widened():
    g = graph_of(add_quantised_experts, 8)
    result = on_model("opt", g.model(), g.feeds, "--pass=all")
    assert result.stdout.count("quant_matmul(") == 3 * len(g.nodes)
    assert "dequantise(" not in result.stdout


def test_clashing_names_survive_text_and_plans(tmp_path):
    rng, g = np.random.default_rng(2), Graph()
    x = g.input(floats(rng, BATCH, 4, 12))
    contrib(g, "Attention", x, g.weight(floats(rng, 12, 36) / 3), floats(rng, 36), num_heads=3)
    g.output(g.Attention(x, x, x, q_num_heads=3, kv_num_heads=3))
    model, expected = save_model(g.model(), tmp_path), by_runtime(g)
    text = meshc("opt", model).stdout
    assert "= com.microsoft.Attention(" in text
    assert "= Attention(" in text
    assert_close(run(save_model(text, tmp_path), g.feeds), expected)
    meshc("compile", model, o=tmp_path / "model.plan")
    assert_close(run(tmp_path / "model.plan", g.feeds), expected)


def test_forms_that_onnx_runtime_lacks_on_a_cpu_equal_those_that_it_has():
    rng, ours, theirs = np.random.default_rng(3), Graph(), Graph()

    def same(op, operands, attributes, plain_operands, plain_attributes):
        contrib(ours, op, *operands, name=f"n{len(ours.outputs)}", **attributes)
        contrib(theirs, op, *plain_operands, name=f"n{len(theirs.outputs)}", **plain_attributes)

    packed, heads = floats(rng, BATCH, 4, 2, 3, 8), {"num_heads": 2}
    q, k, v = (packed[..., i, :].reshape(BATCH, 4, 16) for i in range(3))
    same("MultiHeadAttention", [packed], heads, [q, k, v], heads)
    same("MultiHeadAttention", [q, packed[..., 1:, :].copy()], heads, [q, k, v], heads)

    def normalised(x, scale, epsilon):
        x = x.reshape(BATCH, 4, 2, 8)
        return (x * scale / np.sqrt((x * x).mean(3, keepdims=True) + epsilon)).reshape(q.shape)

    scales, heads = floats(rng, 2, 8), heads | {"kv_num_heads": 2}
    rest = [v, None, None, np.full(BATCH, 3, np.int32), np.array(4, np.int32)]
    epsilons = {"qk_norm_epsilon": 0.1, "k_norm_epsilon": 0.5}
    plain = [normalised(q, scales[0], 0.1), normalised(k, scales[1], 0.5), *rest]
    normalising, heads["results"] = [q, k, *rest, *[None] * 7, *scales], 3
    same("GroupQueryAttention", normalising, heads | epsilons, plain, heads)

    tokens, (gate, up) = [floats(rng, 5, 8), floats(rng, 5, 4)], floats(rng, 2, 4, 6, 8) / 2
    down = [None, floats(rng, 4, 8, 6) / 2, None]
    plain = [*tokens, np.stack([gate, up], 2).reshape(4, 12, 8), *down]
    swiglu = {"k": 2, "activation_type": "swiglu"}
    for operands, attributes in [
        ([np.concatenate([gate, up], 1), *down], swiglu | {"swiglu_fusion": 2}),
        ([gate, *down, up], swiglu),
        ([gate, *down, up], swiglu | {"activation_type": "silu"}),
    ]:
        same("MoE", tokens + operands, attributes, plain, swiglu | {"swiglu_fusion": 1})
    check_alone(ours, by_runtime(theirs))


def test_16_bit_floats_keep_their_type():
    def half(array):
        return array.astype(np.float16) if array.dtype == np.float32 else array

    g = graph_of(add_grouped_attention, 4)
    rng = np.random.default_rng(4)
    for add in add_multi_head_attention, add_rotary_embedding, add_rotary_embedding:
        add(rng, g)
    g.feeds = {name: half(x).astype(x.dtype) for name, x in g.feeds.items()}
    expected = {name: half(y) for name, y in by_runtime(g).items()}
    g.feeds = {name: half(x) for name, x in g.feeds.items()}
    for value in g.inputs + g.outputs:
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.FLOAT16
    check_alone(g, expected, rtol=1e-3, atol=1e-3)


X, TABLE, CACHE = (1, 2, 8), (4, 2), (1, 2, 3, 4)
HEADS, GROUPS = {"num_heads": 2}, {"num_heads": 2, "kv_num_heads": 2}
GROUPED = [X, X, X, CACHE, CACHE, np.array([4], np.int32), np.int32(5)]
EXPERTS = [(2, 8), (2, 3), (3, 4, 8), None, (3, 8, 4)]
CODES = np.zeros((3, 8, 4), np.uint8)
QUANTISED = [(2, 8), (2, 3), CODES, (3, 8), None, CODES, (3, 8)]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "words"),
    [
        ("Gelu", [X], {"approximate": "tanh"}, 'has no attribute "approximate"'),
        ("Gelu", [X, (8,)], {}, "takes 1 input, but has 2"),
        ("BiasGelu", [X, (1,)], {}, "must be f32[8]"),
        ("SkipLayerNormalization", [X, (3, 8), (8,)], {}, "does not broadcast"),
        ("EmbedLayerNormalization", [np.zeros((1, 2), np.int32)], {}, "input 2 cannot be omitted"),
        ("FusedMatMul", [(2, 2), (2, 2)], {"transBatchA": 1}, "at least 3 axes"),
        ("Attention", [X, (8, 25)], HEADS, "25 columns"),
        ("Attention", [X, (8, 24)], HEADS | {"do_rotary": 1}, "do_rotary"),
        ("Attention", [X, (8, 24), None, np.zeros(5, np.int32)], HEADS, "5 numbers for 1 rows"),
        ("MultiHeadAttention", [X, X, X], {"num_heads": 3}, "3 heads"),
        ("MultiHeadAttention", [(1, 3, 8), X, X], HEADS | {"unidirectional": 1}, "a new key"),
        ("MultiHeadAttention", [X, X, (1, 3, 8)], HEADS, "do not fit"),
        ("MultiHeadAttention", [X, X, X, *[None] * 6, X], HEADS, "cache_indirection"),
        ("RotaryEmbedding", [X, np.array([0]), TABLE, TABLE], {"scale": 2.0}, "scale"),
        ("GroupQueryAttention", [*GROUPED, *[None] * 5, (1,)], GROUPS, "k_scale"),
        ("GroupQueryAttention", GROUPED, GROUPS | {"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ("GroupQueryAttention", GROUPED, GROUPS | {"do_rotary": 1}, "input 7 cannot be omitted"),
        ("GroupQueryAttention", [*GROUPED[:6], np.int32(6)], GROUPS, "a past of 3"),
        ("MoE", EXPERTS, {"k": 4}, "k is 4"),
        ("MoE", EXPERTS, {"use_sparse_mixer": 1}, "use_sparse_mixer"),
        ("MoE", [*EXPERTS[:4], (3, 4, 8)], {}, "4 inputs"),
        ("QMoE", QUANTISED, {"weights_prepacked": 1}, "prepacked"),
        ("QMoE", QUANTISED, {"quant_type": "fp4"}, "quant_type"),
        ("QMoE", QUANTISED, {"expert_weight_bits": 3}, "3 bits"),
        ("QMoE", [*QUANTISED, *[None] * 8, (3,)], {}, "fc1_global_scale"),
    ],
)
def test_what_is_unknown_or_does_not_fit_is_refused(op, inputs, attributes, words):
    assert_refused(op, inputs, attributes | {"domain": DOMAIN}, words)


@pytest.mark.parametrize("last", [0, 5])
def test_a_length_that_the_cache_cannot_have_fails_the_run(last):
    g = Graph()
    arrays = [np.zeros(shape, np.float32) for shape in GROUPED[:5]]
    lengths = np.array([last], np.int32), g.weight(np.int32(5))
    contrib(g, "GroupQueryAttention", *arrays, *lengths, name="culprit", **GROUPS)
    assert "culprit" in refusal(g.model(), g.feeds, status=3)


def test_a_negative_position_fails_the_run():
    g, table = Graph(), np.ones((4, 2), np.float32)
    x, positions = np.ones((1, 2, 4), np.float32), np.array([[-1, 0]])
    contrib(g, "RotaryEmbedding", x, positions, table, table, name="culprit")
    assert "culprit" in refusal(g.model(), g.feeds, status=3)


def test_a_later_version_of_the_domain_is_refused():
    g = Graph()
    contrib(g, "Gelu", np.zeros(3, np.float32))
    model = g.model()
    model.opset_import.append(helper.make_opsetid(DOMAIN, 2))
    assert "version 2 of domain com.microsoft" in refusal(model, g.feeds)
