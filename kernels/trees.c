#include "kernels/trees.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* So many rows go down a tree together, so that their loads overlap and the tree stays cached. */
enum { LANES = 16, ROWS_PER_BLOCK = 4 * LANES, COST_OF_TREE = 32 };

typedef struct {
    Forest forest;
    Blocks rows;
} Walk;

static inline bool is_below(int32_t index, int64_t count) {
    return (uint64_t)index < (uint64_t)count;
}

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DEFINE_WALK(T)                                                                             \
    /* Moves each of `n` rows from the node at[i] to its leaf. */                                  \
    static bool descend_##T(const Forest *f, const Work *work, int64_t row, int n, int32_t *at) {  \
        const T *x = work->data[FOREST_FEATURES], *thresholds = work->data[FOREST_THRESHOLDS];     \
        const TreeNode *nodes = work->data[FOREST_NODES];                                          \
        for (int64_t depth = 0; depth < f->nodes; depth++) {                                       \
            bool moved = false;                                                                    \
            for (int i = 0; i < n; i++) {                                                          \
                if (!is_below(at[i], f->nodes)) return false;                                      \
                const TreeNode *node = &nodes[at[i]];                                              \
                if (node->test == TREE_LEAF) continue;                                             \
                if (!is_below(node->feature, f->features)) return false;                           \
                T value = x[(row + i) * f->features + node->feature], limit = thresholds[at[i]];   \
                int outcome = (value < limit) * TREE_LESS | (value == limit) * TREE_EQUAL |        \
                              (value > limit) * TREE_GREATER |                                     \
                              isunordered(value, limit) * TREE_MISSING;                            \
                at[i] = node->next[(node->test & outcome) != 0];                                   \
                moved = true;                                                                      \
            }                                                                                      \
            if (!moved) return true;                                                               \
        }                                                                                          \
        return false;                                                                              \
    }                                                                                              \
                                                                                                   \
    static bool vote_##T(const Forest *f, const Work *work, int64_t row, int32_t at) {             \
        const TreeNode *leaf = (const TreeNode *)work->data[FOREST_NODES] + at;                    \
        const int32_t *targets = work->data[FOREST_TARGETS];                                       \
        const T *weights = work->data[FOREST_WEIGHTS];                                             \
        T *scores = (T *)work->data[FOREST_SCORES] + row * f->targets;                             \
        bool *voted = (bool *)work->data[FOREST_VOTED] + row * f->targets;                         \
        if (leaf->next[0] < 0 || leaf->next[1] > f->votes) return false;                           \
        for (int32_t v = leaf->next[0]; v < leaf->next[1]; v++) {                                  \
            int32_t k = targets[v];                                                                \
            if (!is_below(k, f->targets)) return false;                                            \
            if (f->rule == VOTES_SUM)                                                              \
                scores[k] += weights[v];                                                           \
            else if (!voted[k] || (weights[v] < scores[k]) == (f->rule == VOTES_MIN))              \
                scores[k] = weights[v];                                                            \
            voted[k] = true;                                                                       \
        }                                                                                          \
        return true;                                                                               \
    }                                                                                              \
                                                                                                   \
    static bool walk_##T(const Forest *f, const Work *work, int32_t root, int64_t row, int n) {    \
        int32_t at[LANES];                                                                         \
        for (int i = 0; i < n; i++) at[i] = root;                                                  \
        if (!descend_##T(f, work, row, n, at)) return false;                                       \
        for (int i = 0; i < n; i++)                                                                \
            if (!vote_##T(f, work, row + i, at[i])) return false;                                  \
        return true;                                                                               \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_WALK(float)
DEFINE_WALK(double)

static bool run_forest(const void *params, const Work *work) {
    const Walk *w = params;
    const Forest *f = &w->forest;
    const int32_t *roots = work->data[FOREST_ROOTS];
    const int64_t begin = block_begin(w->rows, work), end = block_end(w->rows, work);
    const size_t first = (size_t)(begin * f->targets), count = (size_t)((end - begin) * f->targets);
    const size_t size = (size_t)dtype_size(f->dtype);
    memset((char *)work->data[FOREST_SCORES] + first * size, 0, count * size);
    memset((char *)work->data[FOREST_VOTED] + first, 0, count);
    for (int64_t tree = 0; tree < f->trees; tree++)
        for (int64_t row = begin; row < end; row += LANES)
            if (!(f->dtype == DTYPE_F32 ? walk_float : walk_double)(f, work, roots[tree], row,
                                                                    (int)min_i64(LANES, end - row)))
                return job_fail(work, "tree %" PRId64 " has a cycle, or an index out of range",
                                tree);
    return true;
}

Job forest_job(Arena *a, const Forest *forest) {
    Walk *w = NEW(a, Walk);
    *w = (Walk){.forest = *forest,
                .rows = blocks_of(forest->rows, forest->trees * COST_OF_TREE + forest->targets)};
    w->rows.per_block = max_i64(w->rows.per_block, ROWS_PER_BLOCK);
    return job_in_blocks(run_forest, w, w->rows, 0);
}
