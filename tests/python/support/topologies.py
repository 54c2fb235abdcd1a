"""Pretend machines for hwloc, and what a job says that it has found of them."""

import ctypes
import ctypes.util
import re

import numpy as np

from harness import Graph


def write_topology(path, description, cpus=None):
    """Writes a synthetic topology as XML. `cpus`, such as "0-3,6", are the only ones it keeps."""
    hwloc = ctypes.CDLL(ctypes.util.find_library("hwloc"))
    topology = ctypes.c_void_p()
    assert hwloc.hwloc_topology_init(ctypes.byref(topology)) == 0
    assert hwloc.hwloc_topology_set_synthetic(topology, description.encode()) == 0
    assert hwloc.hwloc_topology_load(topology) == 0
    if cpus:
        hwloc.hwloc_bitmap_alloc.restype = ctypes.c_void_p
        kept = ctypes.c_void_p(hwloc.hwloc_bitmap_alloc())
        assert hwloc.hwloc_bitmap_list_sscanf(kept, cpus.encode()) == 0
        assert hwloc.hwloc_topology_restrict(topology, kept, ctypes.c_ulong(0)) == 0
        hwloc.hwloc_bitmap_free(kept)
    assert hwloc.hwloc_topology_export_xml(topology, bytes(path), ctypes.c_ulong(0)) == 0
    hwloc.hwloc_topology_destroy(topology)
    return {"HWLOC_XMLFILE": path}


def statements(path):
    """A saved mesh configuration without its comments, on one line."""
    return " ".join(re.sub("#.*", "", path.read_text()).split())


def layers(width=256, count=2):
    g = Graph()
    random = np.random.default_rng(0)
    x = g.input(random.standard_normal((8, width), np.float32))
    for _ in range(count):
        x = g.Relu(g.MatMul(x, random.standard_normal((width, width), np.float32) / 16))
    g.output(x)
    return g.model()
