/* ONNX's tree ensembles: their lists become the tables of a `forest`. */
#include <math.h>

#include "kernels/trees.h"
#include "ops/ml/scores.h"

/* Both in the order of TreeEnsemble's numbers. */
typedef enum { AVERAGE, SUM, MIN, MAX } Aggregate;
static const struct {
    const char *name;
    int test;
} modes[] = {
    {"BRANCH_LEQ", TREE_LESS | TREE_EQUAL},
    {"BRANCH_LT", TREE_LESS},
    {"BRANCH_GTE", TREE_GREATER | TREE_EQUAL},
    {"BRANCH_GT", TREE_GREATER},
    {"BRANCH_EQ", TREE_EQUAL},
    {"BRANCH_NEQ", TREE_LESS | TREE_GREATER | TREE_MISSING},
};
enum { MODE_EQUAL = 4, MODE_UNEQUAL, MODE_MEMBER };

enum { MAX_ENTRIES = 1 << 28 }; /* Of nodes, and of votes. */

typedef struct {
    Builder *b;
    const Node *n;
    Value *x;
    int64_t targets;
    Numbers features, thresholds, missing; /* By node. `missing` may be empty. */
    Numbers vote_targets, weights;         /* By vote. */
    Tensor *tables[FOREST_SCORES];
    TreeNode *nodes;
} Ensemble;

static Status read_lists(Ensemble *e, const char *thresholds, const char *targets,
                         const char *weights) {
    TRY(feature_rows(e->b, e->n, working_dtype(e->n->in[0]->type.dtype), &e->x));
    TRY(read_numbers(e->b, e->n, "nodes_featureids", &e->features));
    TRY(read_exactly(e->b, e->n, thresholds, e->features.n, &e->thresholds));
    const char *missing = "nodes_missing_value_tracks_true";
    if (node_ints(e->n, missing).n)
        TRY(read_exactly(e->b, e->n, missing, e->features.n, &e->missing));
    TRY(read_numbers(e->b, e->n, targets, &e->vote_targets));
    return read_exactly(e->b, e->n, weights, e->vote_targets.n, &e->weights);
}

static Status make_tables(Ensemble *e, int64_t trees, int64_t nodes) {
    REQUIRE(e->b->cx, e->n, trees > 0, "has no trees");
    REQUIRE(e->b->cx, e->n, nodes <= MAX_ENTRIES && e->weights.n <= MAX_ENTRIES,
            "has more nodes or weights than the limit of %d", MAX_ENTRIES);
    const DType real = e->x->type.dtype;
    const Type types[] = {
        [FOREST_ROOTS] = {.dtype = DTYPE_I32, .rank = 1, .dims = {trees}},
        [FOREST_NODES] = {.dtype = DTYPE_I32, .rank = 2, .dims = {nodes, 4}},
        [FOREST_THRESHOLDS] = {.dtype = real, .rank = 1, .dims = {nodes}},
        [FOREST_TARGETS] = {.dtype = DTYPE_I32, .rank = 1, .dims = {e->weights.n}},
        [FOREST_WEIGHTS] = {.dtype = real, .rank = 1, .dims = {e->weights.n}},
    };
    for (int i = FOREST_ROOTS; i < FOREST_SCORES; i++) {
        Tensor *t = e->tables[i] = NEW(e->b->module->arena, Tensor);
        TRY(tensor_allocate(e->b->module->arena, node_loc(e->n), &types[i], t));
        if (type_bytes(&t->type)) memset(t->data, 0, (size_t)type_bytes(&t->type));
    }
    e->nodes = e->tables[FOREST_NODES]->data;
    return STATUS_OK;
}

static Status read_index(const Ensemble *e, const Numbers *list, int64_t i, int64_t count,
                         int32_t *out) {
    const int64_t index = integer_at(list, i);
    REQUIRE(e->b->cx, e->n, index >= 0 && index < count,
            "entry %" PRId64 " of %s is %" PRId64 ", but must be from 0 to %" PRId64, i, list->name,
            index, count - 1);
    *out = (int32_t)index;
    return STATUS_OK;
}

/* A feature that equals a rounded threshold lies on the side to which it was rounded. */
static int test_after_rounding(int test, double threshold, double rounded) {
    const int side = rounded < threshold ? TREE_LESS : rounded > threshold ? TREE_GREATER : 0;
    if (!side) return test;
    return test & side ? test | TREE_EQUAL : test & ~TREE_EQUAL;
}

/* All of branch `i` but where it leads. */
static Status set_branch(Ensemble *e, int64_t i, int mode, double threshold) {
    bool takes_missing = e->missing.n && integer_at(&e->missing, i);
    e->nodes[i].test = modes[mode].test | (takes_missing ? TREE_MISSING : 0);
    if (e->x->type.dtype == DTYPE_F32 && node_attr(e->n, "nodes_values_as_tensor"))
        e->nodes[i].test = test_after_rounding(e->nodes[i].test, threshold, (float)threshold);
    /* The kernel would take every feature for missing beside a NaN, from which all differ. */
    if (isnan(threshold))
        e->nodes[i].test =
            mode == MODE_UNEQUAL ? e->nodes[i].test | TREE_EQUAL : e->nodes[i].test & TREE_MISSING;
    table_set(e->tables[FOREST_THRESHOLDS], i, isnan(threshold) ? 0 : threshold);
    return read_index(e, &e->features, i, e->x->type.dims[1], &e->nodes[i].feature);
}

static Status set_vote(Ensemble *e, int64_t place, int64_t vote) {
    int32_t *targets = e->tables[FOREST_TARGETS]->data;
    table_set(e->tables[FOREST_WEIGHTS], place, number_at(&e->weights, vote));
    return read_index(e, &e->vote_targets, vote, e->targets, &targets[place]);
}

/* Gives the scores, and which of them any leaf voted for. */
static void build_forest(const Ensemble *e, Aggregate how, Value **out) {
    Value *in[FOREST_SCORES] = {e->x};
    for (int i = FOREST_ROOTS; i < FOREST_SCORES; i++) in[i] = build_tensor(e->b, e->tables[i]);
    const char *rule = how == MIN ? "min" : how == MAX ? "max" : "sum";
    build_many(e->b, &op_forest, (Values){in, FOREST_SCORES},
               ATTRS(STRING_ATTR("rule", rule), INT_ATTR("targets", e->targets)), NULL, 2, out);
    if (how == AVERAGE)
        out[0] = build_with(e->b, &op_Div, out[0], (double)in[FOREST_ROOTS]->type.dims[0]);
}

/* ---- The classifier and the regressor, which name a node by its tree's id and its own */

typedef struct {
    Arena *arena;
    Numbers trees, ids;
    Map places; /* The TreeNode of each pair of ids. */
} Names;

static void **place_of(Names *names, int64_t tree, int64_t id) {
    const int64_t key[] = {tree, id};
    return map_slot(names->arena, &names->places, key, sizeof key);
}

static Status find_node(const Ensemble *e, Names *names, const Numbers *trees, const Numbers *ids,
                        int64_t i, int32_t *out) {
    const TreeNode *node = *place_of(names, integer_at(trees, i), integer_at(ids, i));
    REQUIRE(e->b->cx, e->n, node, "%s names node %" PRId64 ", which tree %" PRId64 " lacks",
            ids->name, integer_at(ids, i), integer_at(trees, i));
    *out = (int32_t)(node - e->nodes);
    return STATUS_OK;
}

/* Each tree starts at its first node. */
static Status name_nodes(Ensemble *e, Names *names) {
    const int64_t count = e->features.n;
    TRY(read_exactly(e->b, e->n, "nodes_treeids", count, &names->trees));
    TRY(read_exactly(e->b, e->n, "nodes_nodeids", count, &names->ids));
    IntVec roots = {0};
    Map seen = {0};
    for (int64_t i = 0; i < count; i++) {
        const int64_t tree = integer_at(&names->trees, i);
        void **slot = map_slot(names->arena, &seen, &tree, sizeof tree);
        if (!*slot) PUSH(names->arena, &roots, (int)i);
        *slot = names;
    }
    TRY(make_tables(e, roots.n, count));
    for (int i = 0; i < roots.n; i++) table_set(e->tables[FOREST_ROOTS], i, roots.at[i]);
    for (int64_t i = 0; i < count; i++) {
        const int64_t tree = integer_at(&names->trees, i), id = integer_at(&names->ids, i);
        void **place = place_of(names, tree, id);
        REQUIRE(e->b->cx, e->n, !*place, "tree %" PRId64 " has two nodes %" PRId64, tree, id);
        *place = &e->nodes[i];
    }
    return STATUS_OK;
}

static Status link_nodes(Ensemble *e, Names *names) {
    Numbers next[2];
    const Attr *written = node_attr(e->n, "nodes_modes");
    REQUIRE(e->b->cx, e->n, written->n == e->features.n,
            "nodes_modes has %d entries, but must have %" PRId64, written->n, e->features.n);
    TRY(read_exactly(e->b, e->n, "nodes_falsenodeids", written->n, &next[0]));
    TRY(read_exactly(e->b, e->n, "nodes_truenodeids", written->n, &next[1]));
    for (int i = 0; i < written->n; i++) {
        e->nodes[i].test = TREE_LEAF;
        if (same_text(written->strings[i], "LEAF")) continue;
        int mode = 0;
        while (mode < COUNT_OF(modes) && !same_text(modes[mode].name, written->strings[i])) mode++;
        REQUIRE(e->b->cx, e->n, mode < COUNT_OF(modes), "nodes_modes has the unknown mode \"%s\"",
                written->strings[i]);
        TRY(set_branch(e, i, mode, number_at(&e->thresholds, i)));
        for (int side = 0; side < 2; side++)
            TRY(find_node(e, names, &names->trees, &next[side], i, &e->nodes[i].next[side]));
    }
    return STATUS_OK;
}

/* Sorts the votes by their leaves. A vote of a branch, as old exporters wrote, is never reached. */
static Status place_votes(Ensemble *e, Names *names, const char *tree_ids, const char *node_ids) {
    Numbers trees, ids;
    TRY(read_exactly(e->b, e->n, tree_ids, e->weights.n, &trees));
    TRY(read_exactly(e->b, e->n, node_ids, e->weights.n, &ids));
    int32_t *owners = NEW_ARRAY(names->arena, int32_t, e->weights.n), placed = 0;
    for (int64_t v = 0; v < e->weights.n; v++) {
        TRY(find_node(e, names, &trees, &ids, v, &owners[v]));
        if (e->nodes[owners[v]].test == TREE_LEAF) e->nodes[owners[v]].next[1]++;
    }
    for (TreeNode *node = e->nodes; node < e->nodes + e->features.n; node++) {
        if (node->test != TREE_LEAF) continue;
        node->next[0] = placed;
        placed += node->next[1];
        node->next[1] = node->next[0];
    }
    for (int64_t v = 0; v < e->weights.n; v++)
        if (e->nodes[owners[v]].test == TREE_LEAF)
            TRY(set_vote(e, e->nodes[owners[v]].next[1]++, v));
    return STATUS_OK;
}

static Status read_named_trees(Ensemble *e, const char *tree_ids, const char *node_ids) {
    Names names = {.arena = arena_child(&e->b->cx->scratch)};
    TRY(name_nodes(e, &names));
    TRY(link_nodes(e, &names));
    TRY(place_votes(e, &names, tree_ids, node_ids));
    arena_reset(names.arena);
    return STATUS_OK;
}

static Status add_base(const Ensemble *e, const Numbers *base, Value **scores) {
    if (!base->n) return STATUS_OK;
    REQUIRE(e->b->cx, e->n, base->n == e->targets,
            "base_values has %" PRId64 " entries, but must have %" PRId64, base->n, e->targets);
    *scores = build2(e->b, &op_Add, *scores, build_numbers(e->b, base, e->x->type.dtype));
    return STATUS_OK;
}

static Status expand_regressor(Builder *b, const Node *n, Value **out) {
    static const Aggregate aggregates[] = {SUM, AVERAGE, MIN, MAX};
    Ensemble e = {.b = b, .n = n};
    int how = 0;
    Post post = POST_NONE;
    Numbers base;
    Value *found[2];
    TRY(node_bounded(b->cx, n, "n_targets", 1, 1, MAX_TABLE_ELEMENTS, &e.targets));
    TRY(node_choice(b->cx, n, "aggregate_function", CHOICES("SUM", "AVERAGE", "MIN", "MAX"), &how));
    TRY(read_post_transform(b->cx, n, &post));
    TRY(read_numbers(b, n, "base_values", &base));
    TRY(read_lists(&e, "nodes_values", "target_ids", "target_weights"));
    TRY(read_named_trees(&e, "target_treeids", "target_nodeids"));
    build_forest(&e, aggregates[how], found);
    TRY(add_base(&e, &base, &found[0]));
    out[0] = build_cast(b, build_post_transform(b, found[0], post), DTYPE_F32);
    return STATUS_OK;
}

/* Whether there are two classes, and all votes are for that one. */
static bool votes_only_for(const Ensemble *e, int id) {
    for (int64_t v = 0; v < e->vote_targets.n; v++)
        if (integer_at(&e->vote_targets, v) != id) return false;
    return e->targets == 2;
}

/* A single score is a probability if no weight is negative, and else a margin. */
static bool is_margin(const Ensemble *e) {
    for (int64_t v = 0; v < e->weights.n; v++)
        if (number_at(&e->weights, v) < 0) return true;
    return false;
}

static Value *label_by_one_score(const Ensemble *e, Value *score, const Numbers *labels) {
    return build_binary_label(e->b, score, is_margin(e) ? 0 : 0.5, labels);
}

static Status classify_by_one_score(const Ensemble *e, Value *score, const Numbers *labels,
                                    Post post, Value **out) {
    REQUIRE(e->b->cx, e->n, post != POST_PROBIT, "PROBIT needs a score for each class");
    out[0] = label_by_one_score(e, score, labels);
    out[1] = build_both_classes(e->b, score, is_margin(e) ? 0 : 1, post);
    return STATUS_OK;
}

static Status expand_classifier(Builder *b, const Node *n, Value **out) {
    Ensemble e = {.b = b, .n = n};
    Post post = POST_NONE;
    Numbers labels, base;
    Value *found[2], *results[2] = {0};
    TRY(read_numbers(b, n, "classlabels_int64s", &labels));
    REQUIRE(b->cx, n, labels.n >= 2, "classlabels_int64s must name at least 2 classes");
    e.targets = labels.n;
    TRY(read_post_transform(b->cx, n, &post));
    TRY(read_numbers(b, n, "base_values", &base));
    TRY(read_lists(&e, "nodes_values", "class_ids", "class_weights"));
    /* Exporters give two classes one score, under the first class's id, though it is the second's.
     */
    if (votes_only_for(&e, 0)) e.targets = 1;
    TRY(read_named_trees(&e, "class_treeids", "class_nodeids"));
    build_forest(&e, SUM, found);
    TRY(add_base(&e, &base, &found[0]));
    if (e.targets == 1) {
        TRY(classify_by_one_score(&e, found[0], &labels, post, results));
    } else if (!base.n && votes_only_for(&e, 1)) {
        /* As older versions of CatBoost write. The first class's score is 0. */
        results[0] =
            label_by_one_score(&e, build_reduce(b, "sum", found[0], 1U << 1, true), &labels);
        results[1] = build_post_transform(b, found[0], post);
    } else {
        /* Without base values, a class that no leaf voted for cannot win. */
        Value *ranked =
            base.n ? found[0] : build_where(b, found[1], found[0], build_like(b, e.x, -INFINITY));
        results[0] = build_best_label(b, ranked, &labels);
        results[1] = build_post_transform(b, found[0], post);
    }
    out[0] = results[0];
    if (n->n_out > 1) out[1] = build_cast(b, results[1], DTYPE_F32);
    return STATUS_OK;
}

/* ---- TreeEnsemble, which lists branches and leaves apart. In the table the leaves come second. */

typedef struct {
    Numbers values; /* The sets, one after another, each ended by a NaN. */
    int64_t taken, free_node;
} Members;

/* A test of membership becomes a chain of tests for equality. */
static Status chain_members(Ensemble *e, int64_t at, Members *m) {
    Tensor *thresholds = e->tables[FOREST_THRESHOLDS];
    for (const int64_t first = m->taken; m->taken < m->values.n;) {
        const double member = number_at(&m->values, m->taken++);
        if (isnan(member)) {
            if (m->taken == first + 1) e->nodes[at].test &= TREE_MISSING; /* The set is empty. */
            return STATUS_OK;
        }
        if (m->taken > first + 1) {
            e->nodes[m->free_node] = e->nodes[at];
            at = e->nodes[at].next[0] = (int32_t)m->free_node++;
        }
        table_set(thresholds, at, member);
    }
    return REFUSE_NODE(e->b->cx, e->n,
                       "membership_values must hold a set for each BRANCH_MEMBER, "
                       "each ended by a NaN");
}

static Status link_branches(Ensemble *e, Members *members) {
    const int64_t branches = e->features.n;
    Numbers kinds, next[2], is_leaf[2];
    TRY(read_exactly(e->b, e->n, "nodes_modes", branches, &kinds));
    TRY(read_exactly(e->b, e->n, "nodes_falsenodeids", branches, &next[0]));
    TRY(read_exactly(e->b, e->n, "nodes_truenodeids", branches, &next[1]));
    TRY(read_exactly(e->b, e->n, "nodes_falseleafs", branches, &is_leaf[0]));
    TRY(read_exactly(e->b, e->n, "nodes_trueleafs", branches, &is_leaf[1]));
    for (int64_t i = 0; i < branches; i++) {
        int32_t mode = 0;
        TRY(read_index(e, &kinds, i, MODE_MEMBER + 1, &mode));
        const bool is_set = mode == MODE_MEMBER;
        TRY(set_branch(e, i, is_set ? MODE_EQUAL : mode,
                       is_set ? 0 : number_at(&e->thresholds, i)));
        for (int side = 0; side < 2; side++) {
            const bool ends = integer_at(&is_leaf[side], i) != 0;
            TRY(read_index(e, &next[side], i, ends ? e->weights.n : branches,
                           &e->nodes[i].next[side]));
            if (ends) e->nodes[i].next[side] += (int32_t)branches;
        }
        if (is_set) TRY(chain_members(e, i, members));
    }
    return STATUS_OK;
}

static Status expand_ensemble(Builder *b, const Node *n, Value **out) {
    Ensemble e = {.b = b, .n = n};
    int64_t how = SUM, post = POST_NONE;
    Numbers roots;
    Value *found[2];
    TRY(check_dtype(b->cx, n, 0, FLOAT_TYPES));
    TRY(node_bounded(b->cx, n, "n_targets", 1, 1, MAX_TABLE_ELEMENTS, &e.targets));
    TRY(node_bounded(b->cx, n, "aggregate_function", SUM, AVERAGE, MAX, &how));
    TRY(node_bounded(b->cx, n, "post_transform", POST_NONE, POST_NONE, POST_PROBIT, &post));
    TRY(read_lists(&e, "nodes_splits", "leaf_targetids", "leaf_weights"));
    TRY(read_numbers(b, n, "tree_roots", &roots));
    Members members = {.free_node = e.features.n + e.weights.n};
    TRY(read_numbers(b, n, "membership_values", &members.values));
    TRY(make_tables(&e, roots.n, members.free_node + members.values.n));
    int32_t *starts = e.tables[FOREST_ROOTS]->data;
    for (int64_t i = 0; i < roots.n; i++) TRY(read_index(&e, &roots, i, e.features.n, &starts[i]));
    for (int32_t v = 0; v < e.weights.n; v++) {
        e.nodes[e.features.n + v] = (TreeNode){.test = TREE_LEAF, .next = {v, v + 1}};
        TRY(set_vote(&e, v, v));
    }
    TRY(link_branches(&e, &members));
    build_forest(&e, (Aggregate)how, found);
    out[0] = build_cast(b, build_post_transform(b, found[0], (Post)post), n->in[0]->type.dtype);
    return STATUS_OK;
}

#define BRANCH_ATTRS                                                                               \
    "nodes_falsenodeids:I! nodes_featureids:I! nodes_missing_value_tracks_true:I "                 \
    "nodes_truenodeids:I! "
#define NAMED_TREE_ATTRS                                                                           \
    BRANCH_ATTRS "nodes_hitrates:F nodes_hitrates_as_tensor:t nodes_modes:S! nodes_nodeids:I! "    \
                 "nodes_treeids:I! nodes_values:F nodes_values_as_tensor:t base_values:F "         \
                 "base_values_as_tensor:t post_transform:s "

DEFINE_ML_OP(TreeEnsembleRegressor, .min_in = 1, .max_in = 1,
             .attrs = NAMED_TREE_ATTRS
             "aggregate_function:s n_targets:i target_ids:I! "
             "target_nodeids:I! target_treeids:I! target_weights:F target_weights_as_tensor:t",
             .limits = "up to 2^28 nodes", .expand = expand_regressor);
DEFINE_ML_OP(TreeEnsembleClassifier, .min_in = 1, .max_in = 1, .max_out = 2,
             .attrs = NAMED_TREE_ATTRS
             "class_ids:I! class_nodeids:I! class_treeids:I! "
             "class_weights:F class_weights_as_tensor:t classlabels_int64s:I!",
             .limits = "no string labels; up to 2^28 nodes", .expand = expand_classifier);
DEFINE_ML_OP(TreeEnsemble, .min_in = 1, .max_in = 1,
             .attrs = BRANCH_ATTRS
             "nodes_falseleafs:I! nodes_hitrates:t nodes_modes:t! "
             "nodes_splits:t! nodes_trueleafs:I! aggregate_function:i leaf_targetids:I! "
             "leaf_weights:t! membership_values:t n_targets:i post_transform:i tree_roots:I!",
             .limits = "up to 2^28 nodes", .expand = expand_ensemble);
