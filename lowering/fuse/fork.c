/* fork: runs independent branches at once where their ops are too small to keep the threads busy.
 *
 * A branch is what feeds one operand of a joining op and nothing else: a subtree of the
 * post-dominator tree. A program with forks of its own is left as it is. */
#include <math.h>

#include "lowering/cost/cost.h"
#include "lowering/graph.h"
#include "lowering/passes.h"

static const double FORK_SECONDS = 4e-6; /* To start a branch on another thread, and join it. */
static const double WORTHWHILE_GAIN = 0.8;
enum { MAX_CLIMB = 4096 }; /* Up the tree per use; further away, a value counts as an output. */

typedef struct {
    Node *node;
    int parent;    /* The first op through which all its uses pass; the last entry is the exit. */
    bool one_user; /* The parent is its only user. */
    bool blocked;  /* Its subtree spans meshes, or holds control flow. */
    double serial, split; /* Its subtree's seconds on one thread, and with each op on all. */
    /* Of the branches that join here: */
    int n_branches;
    double branches_serial, branches_split, longest_branch;
} Vertex;

static int common_parent(const Vertex *tree, int a, int b, int exit) {
    for (int steps = 0; a != b; steps++) {
        if (steps == MAX_CLIMB) return exit;
        if (a < b)
            a = tree[a].parent;
        else
            b = tree[b].parent;
    }
    return a;
}

static void add_use(Vertex *tree, const int *index_of, const Value *v, int user, int exit) {
    if (!v->def) return;
    Vertex *def = &tree[index_of[v->def->id]];
    def->one_user = !def->parent || (def->one_user && def->parent == user);
    def->parent = def->parent ? common_parent(tree, def->parent, user, exit) : user;
}

static Vertex *post_dominators(Module *m, int *exit) {
    Arena *scratch = &m->cx->scratch;
    const Region *body = main_body(m);
    int *index_of = NEW_ARRAY(scratch, int, m->n_nodes), n = 0;
    EACH_NODE(node, body) index_of[node->id] = n++;
    Vertex *tree = NEW_ARRAY(scratch, Vertex, n + 1);
    EACH_NODE(node, body) tree[index_of[node->id]].node = node;
    for (int i = 0; i < body->results.n; i++) add_use(tree, index_of, body->results.at[i], n, n);
    ValueVec uses = {0};
    for (int i = n - 1; i >= 0; i--) {
        if (!tree[i].parent) tree[i].parent = n;
        node_dependencies(scratch, tree[i].node, &uses);
        for (int k = 0; k < uses.n; k++) add_use(tree, index_of, uses.at[k], i, n);
    }
    *exit = n;
    return tree;
}

static bool is_branch(const Vertex *v) {
    return v->one_user && !v->blocked && v->serial > FORK_SECONDS;
}

static bool is_worth_forking(const Vertex *join, int threads) {
    double forked = fmax(join->longest_branch, join->branches_serial / threads) +
                    FORK_SECONDS * join->n_branches;
    return join->n_branches > 1 && forked < WORTHWHILE_GAIN * join->branches_split;
}

static void add_costs(const Lowering *l, Vertex *tree, int exit) {
    CostModel model = cost_model(l->module, l->options);
    const bool *constants = find_constants(l->module, ALL_CONSTANTS);
    for (int i = 0; i < exit; i++) {
        Vertex *v = &tree[i], *parent = &tree[v->parent];
        OpCost cost = op_cost(&model, constants, v->node);
        v->serial += op_seconds(cost, 1);
        v->split += op_seconds(cost, cost.threads);
        v->blocked |= v->node->n_regions > 0;
        parent->serial += v->serial;
        parent->split += v->split;
        bool elsewhere = parent->node && parent->node->mesh != v->node->mesh &&
                         v->node->mesh != host_mesh(l->module) &&
                         parent->node->mesh != host_mesh(l->module);
        parent->blocked |= v->blocked || elsewhere;
        if (!is_branch(v)) continue;
        parent->n_branches++;
        parent->branches_serial += v->serial;
        parent->branches_split += v->split;
        parent->longest_branch = fmax(parent->longest_branch, v->split);
    }
}

Status pass_fork(Lowering *l) {
    Module *m = l->module;
    int threads = 1; /* Forks cost a rank with fewer nothing. */
    for (int rank = 0; rank < rank_count(m, l->options); rank++)
        threads = (int)max_i64(threads, rank_threads(l->options, rank));
    if (l->options->no_auto_fork || threads < 2) return STATUS_OK;
    EACH_NESTED_NODE(n, main_body(m))
        if (n->fork) return STATUS_OK;
    int exit = 0, n_forks = 0;
    Vertex *tree = post_dominators(m, &exit);
    add_costs(l, tree, exit);
    for (int i = exit - 1; i >= 0; i--) {
        const Vertex *v = &tree[i], *parent = &tree[v->parent];
        bool starts = is_branch(v) && is_worth_forking(parent, threads);
        v->node->fork = starts ? ++n_forks : parent->node ? parent->node->fork : 0;
    }
    EACH_NODE(n, main_body(m))
        if (node_is(n, &op_transfer) && n->in[0]->def && n->in[0]->def->fork)
            node_set_attr(m->arena, n, INT_ATTR("sender", n->in[0]->def->fork));
    return STATUS_OK;
}
