/* Each axis of each input is followed forwards, through factors, windows and the ops that can
 * exchange something along it. The one that divides most work, less what must then be gathered or
 * summed, is kept. Further inputs are added while they gain, as a decoder's ids do beside an
 * encoder's. Masks and the like gain nothing, and get their layouts from the ops that use them.
 *
 * Axis 0 is the batch, unless windows or attention reach along it. */
#include "lowering/shard/split_positions.h"
#include "lowering/state/paged.h"

#include "lowering/graph.h"
#include "lowering/shard/constant_lookups.h"
#include "lowering/shard/windows.h"

enum {
    MOST_INPUTS = 8, /* With an axis to try. */
    /* The time that a byte takes, in operations of a product. */
    MEMORY_BYTE_COST = 5,
    SENT_BYTE_COST = 30,
};

/* Of axes that do about equally well, the outermost leaves its tiles in one block of memory. */
static const double CLEAR_GAIN = 1.05;

typedef struct {
    const Module *module;
    const bool *constants; /* By value id. */
    Split *marks;          /* Likewise. */
    Factors rule;
    double work, sent;
    int n_reaching; /* The ops that read other positions than they give. */
} Sweep;

typedef struct {
    const Value *input;
    int axis;
} Seed;

typedef VEC(Seed) Seeds;

static Split plain_split(int axis) {
    return (Split){.kind = SPLIT_AXIS, .axis = axis, .outer = 1, .inner = 1};
}

static bool is_marked(const Sweep *s, const Value *v) {
    return v && s->marks[v->id].kind == SPLIT_AXIS;
}

/* Whether the op reads along the axis at a constant list of indices, as Resize does. */
static bool resamples(const Sweep *s, const Node *n, int axis) {
    return is_lookup(n) && lookup_axis(n) == axis && lookup_rank(n) == 1 &&
           s->constants[n->in[1]->id];
}

/* The axis of the window or resampling that an input's split lies along, or -1. */
static int window_axis(const Sweep *s, const Node *n, int input) {
    Split split = s->marks[n->in[input]->id];
    AxisWindow w;
    bool reaches = node_window(n, input, split.axis, &w) || resamples(s, n, split.axis);
    return split.outer == 1 && reaches ? split.axis : -1;
}

static bool is_in_result(const Sweep *s, FactorSplit work) {
    return work.factor >= 0 && factor_place(&s->rule, RESULT_PORT(0), work.factor).axis >= 0;
}

/* Follows the largest input whose split reaches the result, or else the largest of all. */
static int leading_input(const Sweep *s, const Node *n) {
    int best = -1;
    int64_t best_rank = -1;
    for (int i = 0; i < n->n_in; i++) {
        if (!is_marked(s, n->in[i])) continue;
        FactorSplit work = split_of_work(&s->rule, n, INPUT_PORT(i), s->marks[n->in[i]->id]);
        bool reaches = is_in_result(s, work) || window_axis(s, n, i) >= 0;
        int64_t rank = type_elements(&n->in[i]->type) + (reaches ? MAX_ELEMENTS : 0);
        if (rank > best_rank) best = i, best_rank = rank;
    }
    return best;
}

static double work_of(const Node *n, const Value *input) {
    if (n->op->flops) return n->op->flops(n);
    if (node_has(n, OP_VIEW)) return 0;
    return MEMORY_BYTE_COST * (double)(type_bytes(&input->type) + type_bytes(&n->out[0]->type));
}

static void follow_factor(Sweep *s, const Node *n, FactorSplit work) {
    s->n_reaching += s->rule.kinds[work.factor] == FACTOR_COUPLED;
    for (int i = 0; i < n->n_out; i++) {
        Split split = split_of_port(&s->rule, RESULT_PORT(i), work);
        if (split.kind == SPLIT_AXIS)
            s->marks[n->out[i]->id] = split;
        else
            s->sent += (double)type_bytes(&n->out[i]->type);
    }
    for (int i = 0; i < n->n_in; i++) {
        if (!is_marked(s, n->in[i]) ||
            split_equal(s->marks[n->in[i]->id], split_of_port(&s->rule, INPUT_PORT(i), work)))
            continue;
        s->sent += (double)type_bytes(&n->in[i]->type);
        s->n_reaching++;
    }
}

static void visit_op(Sweep *s, const Node *n) {
    load_rule(&s->rule, n);
    int input = leading_input(s, n), axis = window_axis(s, n, input);
    const Value *v = n->in[input], *result = n->out[0];
    FactorSplit work = split_of_work(&s->rule, n, INPUT_PORT(input), s->marks[v->id]);
    if (axis >= 0 && (work.factor < 0 || is_lookup(n) || window_shifts(n, axis))) {
        s->n_reaching++;
        if (result->type.dims[axis] > 1) s->marks[result->id] = plain_split(axis);
    } else if (work.factor >= 0) {
        follow_factor(s, n, work);
    } else {
        s->sent += (double)type_bytes(&v->type);
        return;
    }
    s->work += work_of(n, v);
}

static void sweep_region(Sweep *s, const Region *r);

static void visit_control(Sweep *s, const Node *n) {
    for (int i = 0; n->op->syntax == SYNTAX_WHILE && i < n->n_out; i++)
        s->marks[n->regions[0]->args.at[i]->id] = s->marks[n->in[n_conditions(n) + i]->id];
    for (int r = 0; r < n->n_regions; r++) {
        sweep_region(s, n->regions[r]);
        for (int i = 0; i < n->n_out; i++)
            if (!is_marked(s, n->out[i]))
                s->marks[n->out[i]->id] = s->marks[(*yield_slot(n->regions[r], i))->id];
    }
}

static void sweep_region(Sweep *s, const Region *r) {
    EACH_NODE(n, r) {
        bool reached = false;
        for (int i = 0; i < n->n_in; i++) reached |= is_marked(s, n->in[i]);
        if (n->n_regions)
            visit_control(s, n);
        else if (reached && n->n_out)
            visit_op(s, n);
    }
}

static double sweep(Sweep *s, Seeds seeds) {
    memset(s->marks, 0, (size_t)s->module->n_values * sizeof *s->marks);
    s->work = s->sent = s->n_reaching = 0;
    for (int i = 0; i < seeds.n; i++)
        s->marks[seeds.at[i].input->id] = plain_split(seeds.at[i].axis);
    sweep_region(s, main_body(s->module));
    return s->work - SENT_BYTE_COST * s->sent;
}

static Seeds list_seeds(const Module *m) {
    Seeds seeds = {0};
    const ValueVec inputs = main_body(m)->args;
    for (int i = 0, n_inputs = 0; i < inputs.n && n_inputs < MOST_INPUTS; i++) {
        int before = seeds.n;
        for (int axis = 0; axis < inputs.at[i]->type.rank; axis++)
            if (inputs.at[i]->type.dims[axis] > 1)
                PUSH(&m->cx->scratch, &seeds, (Seed){inputs.at[i], axis});
        n_inputs += seeds.n > before;
    }
    return seeds;
}

static bool is_chosen(Seeds chosen, const Value *input) {
    for (int i = 0; i < chosen.n; i++)
        if (chosen.at[i].input == input) return true;
    return false;
}

/* Of a sweep from the seeds that are chosen. */
typedef struct {
    double gain;
    int n_reaching;
} Outcome;

/* The first is taken even at a loss, since the split was asked for. False if none is added. */
static bool add_best_seed(Sweep *s, Seeds all, Seeds *chosen, Outcome *outcome) {
    const int reaching_before = outcome->n_reaching, n_before = chosen->n;
    const Seed *best = NULL;
    EACH_ITEM(const Seed, seed, &all) {
        if (is_chosen(*chosen, seed->input)) continue;
        PUSH(s->rule.arena, chosen, *seed);
        double gain = sweep(s, *chosen);
        chosen->n--;
        bool is_batch =
            seed->axis == 0 && seed->input->type.rank > 1 && s->n_reaching <= reaching_before;
        if (is_batch || s->work == 0) continue;
        if ((!best && !n_before) || gain > outcome->gain * (outcome->gain > 0 ? CLEAR_GAIN : 1))
            best = seed, *outcome = (Outcome){.gain = gain, .n_reaching = s->n_reaching};
    }
    if (best) PUSH(s->rule.arena, chosen, *best);
    return best != NULL;
}

const Split *find_position_split(const Module *m) {
    if (is_step_program(m)) return NULL;
    Arena *scratch = &m->cx->scratch;
    Sweep s = {.module = m,
               .constants = find_constants(m, ALL_CONSTANTS),
               .marks = NEW_ARRAY(scratch, Split, m->n_values),
               .rule = {.arena = scratch, .coupled = true}};
    Seeds all = list_seeds(m), chosen = {0};
    Outcome outcome = {0};
    while (add_best_seed(&s, all, &chosen, &outcome)) continue;
    sweep(&s, chosen);
    return chosen.n ? s.marks : NULL;
}
