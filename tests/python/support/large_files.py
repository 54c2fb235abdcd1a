"""Inputs and outputs that are large enough for each rank to read and write its own tiles."""

import json
import math

import numpy as np

from harness import flags, load_outputs, meshc, save_model
from meshes import Reshardings, random_layout, random_mesh

MIB = 1 << 20  # The least that goes in tiles.

# How a file holds an input: the model's type, the stored type, and whether in Fortran order.
STORED_AS = [
    ("f4", "<f4", False),
    ("f4", "<f4", True),
    ("f4", ">f4", False),
    ("f4", "<f8", True),
    ("f4", "u1", False),
    ("f8", ">f8", True),
    ("i8", "<i4", False),
    ("i8", ">i2", True),
    ("f2", "<f2", True),
    ("u1", "u1", True),
    ("?", "?", False),
]


def save_safetensors(path, arrays, types=()):
    """`types` has the format's name for those that are not float32."""
    header, offset = {}, 0
    for name, array in arrays.items():
        kind, place = dict(types).get(name, "F32"), [offset, offset + array.nbytes]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": place}
        offset += array.nbytes
    text = json.dumps(header).encode()
    data = b"".join(array.tobytes() for array in arrays.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def random_reshardings(rng, ranks, count, folder):
    """A program that reads each input in one random layout, and writes it in another.

    Returns it, and the words that run it into `folder`/out.
    """
    job, words = Reshardings(), []
    meshes = [random_mesh(rng, f"m{i}", ranks) for i in range(8)]
    for i in range(count):
        wanted, stored, fortran = STORED_AS[i % len(STORED_AS)]
        shape = rng.choice([1, 2, 3, 4, 6, 12, 35], rng.integers(4)).tolist()
        length = -(-MIB // (np.dtype(wanted).itemsize * math.prod(shape)))
        shape.insert(rng.integers(len(shape) + 1), -(-length // 12) * 12)
        array = rng.integers(2 if wanted == "?" else 250, size=shape, dtype="u1").astype(wanted)
        job.add(array, *(random_layout(rng, rng.choice(meshes), shape) for _ in range(2)))
        np.save(folder / f"x{i}.npy", array.astype(stored, order="F" if fortran else "C"))
        words += ["--input", f"x{i}={folder}/x{i}.npy"]
    return job, [save_model(job.text(), folder), *words, "--output-dir", folder / "out"]


def smoothing(ranks, layout="<x, _>"):
    """Each row gets the rows above and below it added."""
    return f"""
mesh @m [x={ranks}] devices {list(range(ranks))}
func @main(%x: f32[rows,columns]) {{
  %axes = Constant() {{value = i64[2] [0, 1]}}
  %taps = Constant() {{value = f32[1,1,3,1] [1, 1, 1]}}
  %image = Unsqueeze(%x, %axes)
  %sums = Conv(%image, %taps) {{pads = [1, 0, 1, 0]}}
  %y = Squeeze(%sums, %axes) : {layout}
  return %y
}}"""


def smoothed(x):
    padded = np.pad(x, [(1, 1), (0, 0)])
    return padded[:-2] + padded[1:-1] + padded[2:]


def grid(seed, rows, columns=1024):
    """Whole numbers, so that sums are exact."""
    return np.random.default_rng(seed).integers(-99, 100, (rows, columns), "i1").astype("f4")


class DataSet:
    """Rows of 64 KiB, of which `ids` picks an offset, or with 99 makes the run fail."""

    TEXT = """func @main(%x: f32[batch,16384], %ids: i64[batch]) {
      %table = Constant() {value = f32[3,1] [10, 20, 30]}
      %offsets = Gather(%table, %ids)
      %y = Add(%x, %offsets)
      %z = Neg(%ids)
      return %y, %z
    }"""

    def __init__(self, folder, rows=70, text=TEXT, **options):
        self.folder, self.out = folder, folder / "out"
        self.x = (np.arange(rows * 16384) % 1009).astype("f4").reshape(rows, -1)
        self.ids = np.arange(rows) % 3
        self.model = save_model(text, folder)
        inputs = [f"{name}={folder}/{name}.npy" for name in ("x", "ids")]
        self.options = {"input": inputs, "output_dir": self.out, "batch_size": 16} | options
        self.save()

    def save(self):
        np.save(self.folder / "x.npy", self.x)
        np.save(self.folder / "ids.npy", self.ids)

    def words(self, **options):
        return ["run", self.model, *flags(self.options | options)]

    def run(self, status=0, **options):
        return meshc(*self.words(**options), status=status)

    def fail_at(self, row, run=None):
        """Runs until a bad row, and then mends that."""
        good, self.ids[row] = self.ids[row], 99
        self.save()
        result = (run or meshc)(*self.words(), status=3)
        self.ids[row] = good
        self.save()
        return result

    def expected(self, rows=slice(None)):
        y = self.x + np.float32([10, 20, 30])[self.ids, None]
        return {"y": y[rows], "z": -self.ids[rows]}

    def assert_right(self, rows=slice(None)):
        outputs = load_outputs(self.out)
        for name, wanted in self.expected(rows).items():
            assert outputs[name].dtype == wanted.dtype
            assert np.array_equal(outputs[name], wanted), name
