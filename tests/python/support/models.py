"""Small generated models, each as a Graph with its feeds."""

import numpy as np

from harness import Graph


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def dense(g, rng, x, n_in, n_out, name):
    weight = g.weight(normal(rng, n_in, n_out) / np.float32(n_in**0.5), f"{name}.weight")
    return g.Add(g.MatMul(x, weight, name=f"{name}.matmul"), normal(rng, n_out))


def mlp(rng, rows=6, width=32, hidden=64, layers=4):
    g = Graph()
    x = g.input(normal(rng, rows, width), "x", ["batch", width])
    for layer in range(layers):
        h = g.Relu(dense(g, rng, x, width, hidden, f"layer{layer}.up"))
        x = g.Add(x, dense(g, rng, h, hidden, width, f"layer{layer}.down"))
    g.output(g.Identity(x, results=["y"]))
    return g


def attention(g, rng, x, mask, heads, size, name):
    """One fused projection, and batch merged with heads, as real exports have them."""
    width = heads * size
    parts = g.Split(
        dense(g, rng, x, width, 3 * width, f"{name}.qkv"), axis=2, num_outputs=3, results=3
    )
    length = g.Shape(x, start=1, end=2)
    merged = g.Concat(ints(-1), length, ints(size), axis=0)
    q, k, v = (
        g.Reshape(g.Transpose(g.Reshape(p, ints(0, 0, heads, size)), perm=[0, 2, 1, 3]), merged)
        for p in parts
    )
    scores = g.MatMul(q, g.Transpose(k, perm=[0, 2, 1]))
    scores = g.Reshape(scores, g.Concat(ints(-1, heads), length, length, axis=0))
    weights = g.Softmax(g.Add(g.Mul(scores, np.float32(size**-0.5)), mask), axis=-1)
    mixed = g.MatMul(g.Reshape(weights, g.Concat(ints(-1), length, length, axis=0)), v)
    by_head = g.Concat(ints(-1, heads), length, ints(size), axis=0)
    flat = g.Reshape(g.Transpose(g.Reshape(mixed, by_head), perm=[0, 2, 1, 3]), ints(0, 0, width))
    return dense(g, rng, flat, width, width, f"{name}.out")


def transformer(rng, rows=5, length=7, heads=5, size=8, layers=2, vocabulary=301):
    g = Graph()
    width = heads * size
    ids = g.input(rng.integers(0, vocabulary, (rows, length)), "ids", ["batch", "length"])
    mask = g.input(-9 * np.float32(rng.random((rows, length)) < 0.3), "mask", ["batch", "length"])
    mask = g.Unsqueeze(mask, ints(1, 2))
    table = g.weight(normal(rng, vocabulary, width), "embedding")
    x = g.Gather(table, ids)
    for layer in range(layers):
        scale, bias = normal(rng, width), normal(rng, width)
        normed = g.LayerNormalization(x, scale, bias)
        x = g.Add(x, attention(g, rng, normed, mask, heads, size, f"layer{layer}"))
        h = g.Gelu(
            dense(
                g, rng, g.LayerNormalization(x, scale, bias), width, 3 * width, f"layer{layer}.up"
            )
        )
        x = g.Add(x, dense(g, rng, h, 3 * width, width, f"layer{layer}.down"))
    g.output(
        g.MatMul(
            g.LayerNormalization(x, normal(rng, width)), g.Transpose(table), results=["logits"]
        )
    )
    return g


class RandomGraph:
    """A seeded graph of ops that keep values near 1, over shapes that divide unevenly."""

    def __init__(self, seed, n_ops=40):
        self.rng = rng = np.random.default_rng(seed)
        self.graph = g = Graph()
        rows = int(rng.choice([1, 2, 5, 6]))
        self.shapes = {}
        for shape in [(rows, 12), (rows, 3, 4), (rows, 5, 6)]:
            self.shapes[g.input(normal(rng, *shape))] = shape
        makers = [self.unary, self.binary, self.product, self.product, self.reshape, self.transpose]
        makers += [self.reduce, self.normalise, self.join, self.cut, self.look_up]
        for _ in range(n_ops):
            names = list(self.shapes)
            x = names[-1 - int(rng.integers(min(len(names), 5)))]
            name, shape = makers[rng.integers(len(makers))](x, self.shapes[x])
            self.shapes[name] = tuple(shape)
            g.output(name)
        for name in list(self.shapes)[:3]:
            axis = self.axis(self.shapes[name])
            g.output(g.ArgMax(name, axis=axis), g.CumSum(name, np.int64(axis)))
        for tensor in g.initializers:
            self.shapes[tensor.name] = tuple(tensor.dims)

    def axis(self, shape):
        return int(self.rng.integers(len(shape)))

    def unary(self, x, shape):
        return self.graph.op(self.rng.choice(["Tanh", "Relu", "Neg", "Sigmoid"]), x), shape

    def binary(self, x, shape):
        twins = [name for name, other in self.shapes.items() if other == shape]
        spread = [size if self.rng.random() < 0.6 else 1 for size in shape[self.axis(shape) :]]
        other = self.rng.choice(twins) if self.rng.random() < 0.5 else normal(self.rng, *spread)
        return self.graph.Tanh(
            self.graph.op(self.rng.choice(["Add", "Mul", "Max"]), x, other)
        ), shape

    def product(self, x, shape):
        columns = int(self.rng.choice([1, 4, 7, 12]))
        weight = normal(self.rng, shape[-1], columns) / np.float32(shape[-1] ** 0.5)
        if self.rng.random() < 0.3:
            weight = self.graph.Transpose(np.ascontiguousarray(weight.T))
        return self.graph.MatMul(x, weight), (*shape[:-1], columns)

    def reshape(self, x, shape):
        left, new = int(np.prod(shape)), []
        for _ in range(self.rng.integers(3)):
            new.append(int(self.rng.choice([d for d in range(1, left + 1) if left % d == 0])))
            left //= new[-1]
        return self.graph.Reshape(x, ints(*new, left)), (*new, left)

    def transpose(self, x, shape):
        perm = self.rng.permutation(len(shape)).tolist()
        return self.graph.Transpose(x, perm=perm), [shape[i] for i in perm]

    def reduce(self, x, shape):
        axis, op = self.axis(shape), self.rng.choice(["ReduceMean", "ReduceMax", "ReduceMin"])
        reduced = self.graph.op(op, x, ints(axis))
        return self.graph.Sub(x, reduced), shape

    def normalise(self, x, shape):
        if shape[-1] < 4 or self.rng.random() < 0.5:
            return self.graph.Softmax(x, axis=self.axis(shape)), shape
        return self.graph.LayerNormalization(x, normal(self.rng, shape[-1]), epsilon=0.1), shape

    def join(self, x, shape):
        axis = self.axis(shape)
        if np.prod(shape) > 400:
            return self.cut(x, shape)
        joined = self.graph.Concat(x, self.graph.Neg(x), axis=axis)
        return joined, [size * (1 + (i == axis)) for i, size in enumerate(shape)]

    def cut(self, x, shape):
        axis = self.axis(shape)
        start = shape[axis] // 2
        part = self.graph.Slice(x, ints(start), ints(shape[axis]), ints(axis))
        return part, [size - start * (i == axis) for i, size in enumerate(shape)]

    def look_up(self, x, shape):
        axis = self.axis(shape)
        indices = self.rng.integers(-shape[axis], shape[axis], 5)
        return self.graph.Gather(x, indices, axis=axis), [*shape[:axis], 5, *shape[axis + 1 :]]

    def shard_rules(self, dims, share=0.3):
        """Rules for a random part of the inputs, weights and results."""
        rules = []
        for name, shape in self.shapes.items():
            if not shape or self.rng.random() > share:
                continue
            specs = ["unsharded"] * len(shape)
            for dim in dims:
                if self.rng.random() < 0.7:
                    specs[self.axis(shape)] = dim
            rules.append(f'shard {{ tensor: "{name}" sharding_specs: {specs} }}')
        return "\n".join(rules)


def mesh_text(name, devices, **dims):
    """A dimension is its size, or a list of its shares."""
    listed = " ".join(
        f'mesh_dimensions {{ name: "{name}" size: {dim} }}'
        if isinstance(dim, int)
        else f'mesh_dimensions {{ name: "{name}" size: {len(dim)} shares: {dim} }}'
        for name, dim in dims.items()
    )
    return f'mesh {{ name: "{name}" {listed} global_device_ids: {list(devices)} }}\n'


def hosts_text(*hosts):
    """One rank on each host. A host is its speed, or that and its memory limit."""
    lines = ["costs { network_latency_us: 1 network_gbps: 6 }"]
    for rank, host in enumerate(hosts):
        speed, limit = host if isinstance(host, tuple) else (host, None)
        fields = f"costs {{ gflops: {40 * speed} memory_gbps: {8 * speed} }}"
        fields += f' memory_limit: "{limit}"' if limit else ""
        lines.append(f"host {{ ranks: [{rank}] {fields} }}")
    return "\n".join(lines) + "\n"
