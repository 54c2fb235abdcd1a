"""Small hand-built decoders in the style of Hugging Face's exports, and ONNX Runtime's tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from harness import Graph

VOCABULARY, DEPTH, POSITIONS = 97, 8, 600


@dataclass(frozen=True)
class Style:
    layers: int = 2
    heads: int = 4
    kv_heads: int = 4
    positions: str = "input"  # Or see `Body.positions` and `Body.places`.
    masking: str = "add"  # Or "where", or see `Body.mask` for those of older exports.
    attention: str = "ops"  # Or see `Body.attend`.
    padded: bool = True  # It takes an attention_mask.
    cache: str = "past"  # Or "none", "merged" with use_cache_branch, or "single" tokens.
    shares_cache: bool = False  # All layers attend to the keys and values of the first.
    dtype: type = np.float32
    sees: Callable | None = None  # From a graph, queries and keys to the mask.
    window: int = 0  # The mask hides keys that lie further back.
    softcap: float = 0
    bias: str = ""  # Of the scores; see `Body.biased`.
    trim: int = 0  # The cache keeps only so many.
    rescale_after: int = 0  # Beyond this length, an If scales the queries.
    soften_after: int = 0  # Beyond this length, the scores are scaled.
    quirk: str = ""  # Something that no canonical decoder does; `Body` has them by name.


def ints(*values):
    return np.array(values, np.int64)


ZERO, ONE, END = np.int64(0), np.int64(1), ints(1 << 40)


class Body:
    """Builds the ops from the ids to the logits and the present."""

    def __init__(self, g, style, has_past):
        self.g, self.style, self.has_past = g, style, has_past
        self.element = helper.np_dtype_to_tensor_dtype(np.dtype(style.dtype))
        self.lowest = self.number(
            -4 if style.quirk == "weak mask" else np.finfo(style.dtype).min / 2
        )
        self.length = self.size("input_ids", 1)
        self.past = self.size("past_key_values.0.key", 2) if has_past else g.weight(ZERO)
        self.total = g.Add(self.past, self.length)
        self.queries = g.Range(self.past, self.total, ONE)
        if style.positions == "cache_position":
            self.queries = "cache_position"
        self.keys = g.Range(ZERO, self.total, ONE)
        x = self.mixed(g.Add(g.Gather("tokens", "input_ids"), self.places()))
        self.present = []
        for layer in range(style.layers):
            x = g.Add(x, g.MatMul(self.attend(layer, self.normalised(x)), f"out{layer}"))
            wide = g.Tanh(g.MatMul(self.normalised(x), f"up{layer}"))
            x = g.Add(x, g.MatMul(wide, f"down{layer}"))
        self.logits = g.MatMul(self.normalised(x), "head")

    def number(self, value):
        return np.array(value, self.style.dtype)

    def size(self, value, axis):
        return self.g.Gather(self.g.Shape(value), np.int64(axis))

    def listed(self, *sizes):
        parts = [self.g.Unsqueeze(s, ints(0)) if isinstance(s, str) else ints(s) for s in sizes]
        return self.g.Concat(*parts, axis=0)

    def normalised(self, x):
        return self.g.LayerNormalization(x, np.ones(self.style.heads * DEPTH, self.style.dtype))

    def positions(self):
        g, style = self.g, self.style
        if style.quirk == "positions restart":
            return g.Range(ZERO, self.length, ONE)
        if style.quirk == "positions from the end":
            return g.Sub(self.total, self.queries)
        if style.positions in ("input", "prefix"):
            return "position_ids"
        if style.positions in ("shape", "cache_position"):
            return self.queries
        counts = g.Sub(g.CumSum("attention_mask", ONE), ONE)
        return g.Slice(counts, self.listed(g.Neg(self.length)), END, ints(1))

    def places(self):
        g, table = self.g, "places"
        if self.style.positions == "slice":
            return g.Slice(table, self.listed(self.past), self.listed(self.total))
        if self.style.positions == "prefix":
            table = g.Cast(g.Slice(table, ints(0), self.listed(self.total)), to=self.element)
        return g.Gather(table, self.positions())

    def mixed(self, x):
        g, quirk = self.g, self.style.quirk
        if quirk == "mean of the tokens":
            return g.Sub(x, g.Mul(g.ReduceMean(x, ints(1)), self.number(0.5)))
        if quirk == "tokens reversed":
            return g.Add(x, g.Slice(x, ints(-1), -END, ints(1), ints(-1)))
        if quirk == "tokens shifted":
            return g.Add(x, g.Pad(x, ints(0, 1, 0, 0, -1, 0)))
        if quirk == "running sum":
            return g.CumSum(x, ONE)
        if quirk == "tokens regrouped":
            columns = g.Reshape(x, self.listed(0, -1, self.length))
            return g.Transpose(columns, perm=[0, 2, 1])
        if quirk == "scaled by the tokens":
            return g.Add(x, g.Mul(g.Tanh(x), g.Cast(self.length, to=self.element)))
        if quirk == "dynamic range":
            return g.DequantizeLinear(*g.DynamicQuantizeLinear(x, results=3))
        return g.Neg(x) if quirk == "branches differ" and not self.has_past else x

    def by_heads(self, x, heads):
        return self.g.Transpose(self.g.Reshape(x, ints(0, 0, heads, DEPTH)), perm=[0, 2, 1, 3])

    def joined_heads(self, x):
        return self.g.Reshape(self.g.Transpose(x, perm=[0, 2, 1, 3]), ints(0, 0, -1))

    def with_past(self, past, new):
        g, style = self.g, self.style
        new = self.by_heads(new, style.kv_heads)
        parts = (new, past) if style.quirk == "newest first" else (past, new)
        both = g.Concat(*parts, axis=2) if self.has_past else new
        if style.trim:
            both = g.Slice(both, ints(-style.trim), END, ints(2))
        decays = style.quirk == "cache decays"
        self.present.append(g.Mul(both, self.number(0.5)) if decays else both)
        if style.quirk == "no heads":
            return g.Expand(both, ints(1, 0, 1, 1))
        if style.kv_heads == style.heads:
            return both
        batch, keys = self.size(both, 0), self.size(both, 2)
        axis, groups = 2, [style.kv_heads, style.heads // style.kv_heads]
        if style.quirk == "heads in turn":
            axis, groups = 1, groups[::-1]
        copies = g.Expand(g.Unsqueeze(both, ints(axis)), self.listed(batch, *groups, keys, DEPTH))
        return g.Reshape(copies, self.listed(batch, style.heads, keys, DEPTH))

    def rescaled(self, q):
        g = self.g
        if not self.style.rescale_after:
            return q
        factors = [branch(g, lambda b, f=f: [b.Identity(self.number(f))]) for f in (3, 1)]
        beyond = g.Greater(self.total, np.int64(self.style.rescale_after))
        return g.Mul(q, g.If(beyond, then_branch=factors[0], else_branch=factors[1]))

    def behind(self):
        return self.g.Sub(self.g.Unsqueeze(self.queries, ints(1)), self.keys)

    def seen(self):
        g, style, behind = self.g, self.style, self.behind()
        if style.sees:
            return style.sees(g, g.Unsqueeze(self.queries, ints(1)), self.keys)
        if style.masking == "table":
            table = np.tril(np.ones((1, 1, POSITIONS // 2, POSITIONS // 2), bool))
            ends = self.listed(self.total, self.total)
            return g.Slice(table, self.listed(self.past, 0), ends, ints(2, 3))
        if style.quirk == "mask ignores the past":
            behind = g.Sub(behind, self.past)
        ahead = {"sees the next token": 1, "sees all": 1 << 30}.get(style.quirk, 0)
        seen = g.GreaterOrEqual(behind, np.int64(-ahead))
        if style.window:
            near = g.Less(behind, np.int64(style.window))
            if style.quirk == "first key stays":
                near = g.Or(near, g.Equal(self.keys, ZERO))
            seen = g.And(seen, near)
        gaps = {"gap": (behind, 2), "gap far away": (behind, 100_000), "key 4": (self.keys, 4)}
        if style.quirk in gaps:
            seen = g.And(seen, g.Not(g.Equal(gaps[style.quirk][0], np.int64(gaps[style.quirk][1]))))
        return seen

    def real(self):
        g = self.g
        if not self.style.padded:
            return np.array([True])
        if self.style.quirk == "padding of the next row":
            rows = g.Slice("attention_mask", ints(-1), -END, ints(0), ints(-1))
            return g.Cast(g.Unsqueeze(rows, ints(1, 2)), to=TensorProto.BOOL)
        if self.style.masking != "flat":
            return g.Cast(g.Unsqueeze("attention_mask", ints(1, 2)), to=TensorProto.BOOL)
        rows = g.Unsqueeze(g.Range(ZERO, self.size("input_ids", 0), ONE), ints(1, 2, 3))
        flat = g.Cast("attention_mask", to=TensorProto.BOOL)
        indices = g.Add(g.Mul(rows, g.Slice(g.Shape(flat), ints(1), ints(2))), self.keys)
        found = g.Gather(g.Flatten(flat, axis=2), indices)
        return g.Reshape(g.Reshape(found, ints(-1)), g.Shape(indices))

    def filled(self, value, *sizes):
        fill = numpy_helper.from_array(self.number([value]))
        return self.g.ConstantOfShape(self.listed(*sizes), value=fill)

    def assigned(self, whole, update):
        """As PyTorch exports `whole[:, :, :, :] = update`."""
        g = self.g
        ranges = [g.Range(ZERO, self.size(whole, axis), ONE) for axis in range(4)]
        grids = [g.Reshape(r, ints(-1, *[1] * (3 - axis))) for axis, r in enumerate(ranges)]
        indices = [g.Unsqueeze(g.Expand(grid, g.Shape(whole)), ints(-1)) for grid in grids]
        return g.ScatterND(whole, g.Concat(*indices, axis=-1), update)

    def mask(self):
        """To be added. "joined" is that of transformers up to 4.37, and "scatter" of 4.38 on."""
        g, masking, zero = self.g, self.style.masking, self.number(0)
        if masking == "joined":
            own = g.Range(ZERO, self.length, ONE)
            seen = g.Less(own, g.Reshape(g.Add(own, ONE), self.listed(self.length, 1)))
            square = g.Where(seen, zero, self.filled(self.lowest, self.length, self.length))
            causal = g.Concat(self.filled(0, self.length, self.past), square, axis=-1)
            real = g.Cast(self.real(), to=self.element)
            return g.Add(causal, g.Mul(g.Sub(self.number(1), real), self.lowest))
        if masking == "scatter":
            upper = g.Trilu(self.filled(self.lowest, self.length, self.total), ONE)
            ahead = g.Greater(self.keys, g.Reshape(self.queries, ints(-1, 1)))
            causal = g.Mul(upper, g.Cast(ahead, to=self.element))
            causal = g.Expand(causal, self.listed(self.size("input_ids", 0), 1, 1, 1))
            padding = g.Equal(g.Add(causal, g.Cast(self.real(), to=self.element)), zero)
            return self.assigned(causal, g.Where(padding, self.lowest, causal))
        return g.Where(g.And(self.seen(), self.real()), zero, self.lowest)

    def buckets(self):
        """As T5's: a learned number for each head, and for ever wider ranges of distances."""
        g, near = self.g, 4
        behind = g.Neg(g.Min(g.Neg(self.behind()), ZERO))
        far = g.Log(g.Div(g.Cast(behind, to=TensorProto.FLOAT), np.float32(near)))
        far = g.Add(g.Cast(g.Mul(far, np.float32(1.7)), to=TensorProto.INT64), np.int64(near))
        if self.style.quirk != "buckets run out":
            far = g.Min(far, np.int64(7))
        rows = g.Where(g.Less(behind, np.int64(near)), behind, far)
        table = self.number(3 * np.random.default_rng(2).standard_normal((8, self.style.heads)))
        bias = g.Unsqueeze(g.Transpose(g.Gather(table, rows), perm=[2, 0, 1]), ints(0))
        return g.Slice(bias, self.listed(g.Neg(self.length)), END, ints(2))

    def biased(self, scores):
        """ALiBi by "distance", or by "keys" as BLOOM's; and two that are no such thing."""
        g, bias = self.g, self.style.bias
        if bias == "keys":
            slopes = self.number(0.7 ** np.arange(self.style.heads)[:, None])
            keys = g.Sub(g.CumSum("attention_mask", ONE), ONE)
            keys = g.Cast(g.Unsqueeze(keys, ints(1)), to=self.element)
            both = g.Add(scores, g.Unsqueeze(g.Mul(slopes, keys), ints(2)))
            return g.Mul(both, self.number(0.5))
        steps = self.behind()
        if bias == "distance and key":
            steps = g.Sub(steps, self.keys)
        steps = g.Cast(steps, to=self.element)
        if bias == "distance times key":
            steps = g.Mul(steps, g.Cast(self.keys, to=self.element))
        return g.Sub(scores, g.Mul(steps, self.number(0.1)))

    def masked(self, scores):
        g, style = self.g, self.style
        if style.softcap:
            cap = self.number(style.softcap)
            scores = g.Mul(g.Tanh(g.Div(scores, cap)), cap)
        if style.soften_after:
            excess = g.Max(g.Sub(self.total, np.int64(style.soften_after)), ONE)
            scores = g.Div(scores, g.Sqrt(g.Cast(excess, to=self.element)))
        if style.trim:
            return scores
        if style.bias == "buckets" and style.masking == "where":
            seen = g.And(self.seen(), self.real())
            return g.Add(scores, g.Where(seen, self.buckets(), self.lowest))
        if style.bias == "buckets":
            return g.Add(scores, g.Add(self.buckets(), self.mask()))
        if style.bias:
            scores = self.biased(scores)
        if style.masking not in ("where", "table"):
            return g.Add(scores, self.mask())
        padding = g.Where(self.real(), self.number(0), self.lowest)
        return g.Add(g.Where(self.seen(), scores, self.lowest), padding)

    def attend_by_ops(self, q, k, v):
        """With "merged heads", the batch and the heads are one axis but for the mask."""
        g, style = self.g, self.style
        merges = style.attention == "merged heads"
        if merges:
            rows = [self.length, self.total, self.total]
            q, k, v = (
                g.Reshape(x, self.listed(-1, n, DEPTH))
                for x, n in zip((q, k, v), rows, strict=True)
            )
        k = g.Transpose(k, perm=[0, 2, 1] if merges else [0, 1, 3, 2])
        scores = g.Mul(g.MatMul(q, k), self.number(DEPTH**-0.5))
        if merges:
            scores = g.Reshape(scores, self.listed(-1, style.heads, self.length, self.total))
        weights = g.Softmax(
            self.masked(scores), axis=-2 if style.quirk == "softmax of columns" else -1
        )
        if not merges:
            return g.MatMul(weights, v)
        mixed = g.MatMul(g.Reshape(weights, self.listed(-1, self.length, self.total)), v)
        return g.Reshape(mixed, self.listed(-1, style.heads, self.length, DEPTH))

    def attend_in_one_op(self, q, k, v, past):
        g, style = self.g, self.style
        if style.attention == "MultiHeadAttention":
            padding = g.Cast("attention_mask", to=TensorProto.INT32)
            options = {"num_heads": style.heads, "unidirectional": 1, "domain": "com.microsoft"}
            return g.MultiHeadAttention(q, k, v, None, padding, None, *past, results=3, **options)
        options = {"kv_num_heads": style.kv_heads, "softcap": float(style.softcap), "results": 3}
        if style.attention == "Attention":
            shape = self.listed(self.size("input_ids", 0), 1, self.length, self.total)
            mask = g.Expand(self.real(), shape)
            return g.Attention(
                q, k, v, mask, *past, q_num_heads=style.heads, is_causal=1, **options
            )
        last = g.Sub(g.ReduceSum("attention_mask", ints(1), keepdims=0), ONE)
        lengths = [g.Cast(n, to=TensorProto.INT32) for n in (last, self.size("attention_mask", 1))]
        options |= {"num_heads": style.heads, "local_window_size": style.window or -1}
        options["smooth_softmax"] = int(style.quirk == "sink")
        return g.GroupQueryAttention(q, k, v, *past, *lengths, domain="com.microsoft", **options)

    def attend(self, layer, x):
        """The style names an op that takes the past, or "Attention after Concat", or plain ops."""
        g, style = self.g, self.style
        q, k, v = (g.MatMul(x, f"{part}{layer}") for part in ("query", "key", "value"))
        past = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        if style.attention.endswith("Attention"):
            y, *present = self.attend_in_one_op(q, k, v, past)
            self.present += present
            return y
        q = self.rescaled(self.by_heads(q, style.heads))
        if layer == 0 or not style.shares_cache:
            self.cached = self.with_past(past[0], k), self.with_past(past[1], v)
        k, v = self.cached
        if style.attention != "Attention after Concat":
            return self.joined_heads(self.attend_by_ops(q, k, v))
        if style.quirk == "mask ignores the past":
            return self.joined_heads(g.Attention(q, k, v, is_causal=1))
        return self.joined_heads(g.Attention(q, k, v, self.mask()))


class Branch(Graph):
    """A subgraph, whose names differ from all others."""

    def __init__(self, outer):
        super().__init__(outer.opset)
        self.weight = outer.weight
        self.prefix = outer.weight(np.int64(0))

    def op(self, op_type, *operands, **attributes):
        name = f"{self.prefix}.{op_type}_{len(self.nodes)}"
        return super().op(op_type, *operands, name=name, **attributes)


def branch(outer, build):
    g = Branch(outer)
    g.output(*build(g))
    return helper.make_graph(g.nodes, g.prefix, [], g.outputs)


def add_weights(g, style):
    rng = np.random.default_rng(1)
    width, kv_width = style.heads * DEPTH, style.kv_heads * DEPTH
    shapes = {"tokens": (VOCABULARY, width), "places": (POSITIONS, width)}
    shapes["head"] = (width, VOCABULARY)
    for layer in range(style.layers):
        shapes |= {f"{name}{layer}": (width, width) for name in ("query", "out")}
        shapes |= {f"{name}{layer}": (width, kv_width) for name in ("key", "value")}
        shapes |= {f"up{layer}": (width, 160), f"down{layer}": (160, width)}
    for name, shape in shapes.items():
        g.weight((2 * shape[0] ** -0.5 * rng.standard_normal(shape)).astype(style.dtype), name)


def decoder(**choices):
    style = Style(**choices)
    g = Graph(opset=23 if style.attention.startswith("Attention") else 18)
    add_weights(g, style)
    row = ["batch", 1 if style.cache == "single" else "length"]
    g.input(ints(), "input_ids", row)
    if style.padded:
        g.input(ints(), "attention_mask", ["batch", "total"])
    if style.positions in ("input", "prefix"):
        g.input(ints(), "position_ids", row)
    if style.positions == "cache_position":
        g.input(ints(), "cache_position", row[1:])
    caches = 1 if style.shares_cache else style.layers
    parts = [f"{layer}.{part}" for layer in range(caches) for part in ("key", "value")]
    for part in parts if style.cache != "none" else []:
        shape = ["batch", style.kv_heads, "past", DEPTH]
        g.input(np.zeros(0, style.dtype), f"past_key_values.{part}", shape)

    def results(graph, has_past):
        body = Body(graph, style, has_past)
        return [body.logits, *body.present]

    names = ["logits"] + [f"present.{part}" for part in parts]
    if style.cache == "merged":
        flag = g.input(np.array([True]), "use_cache_branch")
        with_past, without = (branch(g, lambda b, p=p: results(b, p)) for p in (True, False))
        g.If(flag, then_branch=with_past, else_branch=without, results=names)
    else:
        for name, value in zip(names, results(g, style.cache != "none"), strict=True):
            g.Identity(value, results=[name])
    g.output(*names)
    return g.model()


class Reference:
    """Runs a decoder in ONNX Runtime, and keeps its cache."""

    def __init__(self, model):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 3
        source = model.SerializeToString() if hasattr(model, "graph") else str(model)
        self.session = onnxruntime.InferenceSession(source, settings)
        self.inputs = {given.name: given for given in self.session.get_inputs()}
        self.cache = {
            name: np.zeros(
                (1, given.shape[1], 0, given.shape[3]),
                np.float16 if "16" in given.type else np.float32,
            )
            for name, given in self.inputs.items()
            if name.startswith("past")
        }
        self.cached = 0

    def run(self, ids):
        total = self.cached + len(ids)
        feeds = self.cache | {
            "input_ids": ints(ids),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": ints(range(self.cached, total)),
            "cache_position": np.arange(self.cached, total),
            "use_cache_branch": np.array([self.cached > 0]),
        }
        logits, *present = self.session.run(None, {name: feeds[name] for name in self.inputs})
        if self.cache:
            self.cache, self.cached = dict(zip(self.cache, present, strict=True)), total
        return logits[0, -1]

    def logits_after(self, tokens):
        while self.inputs["input_ids"].shape[1] == 1 and self.cached + 1 < len(tokens):
            self.run([tokens[self.cached]])
        return self.run(tokens[self.cached :])


def greedy_tokens(model, prompt, count):
    reference, tokens = Reference(model), list(prompt)
    for _ in range(count):
        tokens.append(int(reference.logits_after(tokens).argmax()))
    return tokens[len(prompt) :]
