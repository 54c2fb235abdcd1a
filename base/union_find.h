/* Disjoint sets of the numbers from 0. Each number has a parent in its set; a root is its own. */
#pragma once

/* Halves the path on the way. */
static inline int find_root(int *parents, int id) {
    while (parents[id] != id) id = parents[id] = parents[parents[id]];
    return id;
}
