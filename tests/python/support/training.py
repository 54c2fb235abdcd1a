"""A small model to train, with optimisers written in NumPy as the reference."""

import numpy as np
import onnx
from onnx import numpy_helper

from harness import Graph, meshc, save_model


class Task:
    """A model that embeds and classifies with one table, and seven examples for it."""

    def __init__(self, folder):
        self.folder = folder
        shapes = {"table": (7, 4), "up": (4, 6), "down": (6, 4), "bias": (4,)}
        self.weights = {
            name: np.sin(np.arange(np.prod(shape)) ** 2 + len(name)).reshape(shape) / 2
            for name, shape in shapes.items()
        }
        self.ids = np.arange(21).reshape(7, 3) ** 2 % 11 % 7
        self.labels = (3 * self.ids + np.arange(3)) % 7
        self.labels[2, 1:] = -100
        self.targets = np.eye(7)[self.ids]
        g = Graph()
        for name, value in self.weights.items():
            g.weight(value, name)
        h = g.Gather("table", g.input(self.ids, "ids", ["batch", 3]))
        h = g.Add(h, g.Add(g.MatMul(g.Tanh(g.MatMul(h, "up")), "down"), "bias"))
        scores = g.output(g.MatMul(h, g.Transpose("table"), results=["scores"]))
        g.output(g.ReduceMean(g.Mul(scores, scores), keepdims=0, results=["energy"]))
        self.model, self.data = save_model(g.model(), folder), folder / "data.npz"
        np.savez(self.data, ids=self.ids, labels=self.labels, targets=self.targets)

    def scores(self, table, up, down, bias):
        h = table[self.ids]
        return (h + np.tanh(h @ up) @ down + bias) @ table.T

    def loss(self, kind, weights):
        scores = self.scores(**weights)
        if kind != "cross-entropy":
            return np.mean((scores - self.targets * (kind == "mse")) ** 2)
        logs = scores - np.log(np.exp(scores).sum(-1, keepdims=True))
        counted = self.labels >= 0
        return -np.mean(logs[counted, self.labels[counted]])

    def gradient(self, kind, weights, name):
        """Exact to rounding, by steps along the imaginary axis."""
        gradient = np.zeros_like(weights[name])
        for index in np.ndindex(gradient.shape):
            moved = weights[name].astype(complex)
            moved[index] += 1e-30j
            gradient[index] = self.loss(kind, weights | {name: moved}).imag / 1e-30
        return gradient

    def expected(
        self, steps, kind="cross-entropy", optimizer="adamw", lr=0.01, frozen=(), clip=np.inf
    ):
        """The weights after so many steps on all examples. `lr` may list one for each step."""
        weights = dict(self.weights)
        m, v = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
        for step in range(1, steps + 1):
            gradients = {k: self.gradient(kind, weights, k) for k in weights if k not in frozen}
            norm = np.sqrt(sum((g * g).sum() for g in gradients.values()))
            rate = np.broadcast_to(lr, steps)[step - 1]
            for name, unclipped in gradients.items():
                g = unclipped * min(1, clip / (norm + 1e-6))
                m[name], v[name] = 0.9 * m[name] + 0.1 * g, 0.999 * v[name] + 0.001 * g * g
                adam = m[name] / (1 - 0.9**step) / (np.sqrt(v[name] / (1 - 0.999**step)) + 1e-8)
                change = g if optimizer == "sgd" else adam + 0.01 * weights[name]
                weights[name] = weights[name] - rate * change
        return weights

    def options(self, **options):
        given = {"data": self.data, "labels": "labels", "lr": 0.01, "o": self.folder / "out.onnx"}
        return given | options

    def train(self, **options):
        return meshc("train", self.model, **self.options(**options))

    def trained(self):
        model = onnx.load(self.folder / "out.onnx")
        return {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
