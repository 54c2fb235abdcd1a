/* Plans a rank's memory: buffers that are never alive together share their bytes.
 *
 * Steps are numbered in order, and a buffer lives from its first use to its last. One that is used
 * both inside a loop and outside it lives through the whole loop. Each strand of a STEP_PARALLEL
 * has a pool of its own for the buffers that only it uses; the others, and the pools, live through
 * the whole step. So two strands that can run together never get the same bytes.
 *
 * Buffers whose addresses loops swap are a ring: they lie side by side and live equally long,
 * so it does not matter which has which address, in this run or the next. */
#include <stdlib.h>

#include "base/union_find.h"
#include "bind/offsets.h"
#include "bind/steps.h"

enum { ALIGNMENT = 64 };

/* A loop reads one buffer of a ring while it writes the next. If they lay a large power of two
 * apart, the two would compete for the same sets of each cache. */
enum { LARGE_BYTES = 4 << 20, SKEW_BYTES = 613 * ALIGNMENT };

typedef struct Pool Pool;

struct Pool {
    VEC(Item *) items;
    Pool *parent;
    Item in_parent;
    const LiveRange *live;
    int64_t base;
};

/* A loop or a strand. */
typedef struct Scope {
    const struct Scope *parent;
    int depth;
    const LiveRange *live;
    Pool *pool;
} Scope;

typedef struct {
    Buffer *buffer;
    const Scope *scope;
    int time;
} Use;

/* A kernel that only moves a buffer's contents. */
typedef struct {
    Step *step;
    int kernel, time;
} Move;

typedef struct {
    Arena *arena;
    VEC(Use) uses;
    VEC(Move) moves;
    VEC(Swap) swaps;
    VEC(Pool *) pools; /* Parents first. */
    int now;
} Planner;

static void note_use(Planner *p, const Scope *scope, Ref ref) {
    if (!ref.buffer) return;
    ref.buffer->stored = ref.buffer->kind == BUFFER_CONSTANT;
    if (ref.buffer->kind == BUFFER_WORK) PUSH(p->arena, &p->uses, (Use){ref.buffer, scope, p->now});
}

static const Scope *new_scope(Planner *p, const Scope *parent, const LiveRange *live,
                              bool own_pool) {
    Scope *scope = NEW(p->arena, Scope);
    *scope = (Scope){.parent = parent,
                     .depth = parent ? parent->depth + 1 : 0,
                     .live = live,
                     .pool = parent ? parent->pool : NULL};
    if (!own_pool) return scope;
    scope->pool = COPY_ARRAY(p->arena, Pool, (&(Pool){.parent = scope->pool, .live = live}), 1);
    PUSH(p->arena, &p->pools, scope->pool);
    return scope;
}

static void note_steps(Planner *p, const Scope *scope, Step *step) {
    for (; step; step = step->next) {
        for (int k = 0; k < step->kernels.n; k++, p->now++) {
            const Kernel *kernel = &step->kernels.at[k];
            for (int i = 0; i < kernel->n_operands; i++) note_use(p, scope, kernel->operands[i]);
            if (kernel->only_moves) PUSH(p->arena, &p->moves, (Move){step, k, p->now});
        }
        for (int k = 0; k < step->swaps.n; k++) {
            PUSH(p->arena, &p->swaps, step->swaps.at[k]);
            for (int i = 0; i < 2; i++) note_use(p, scope, (Ref){step->swaps.at[k].buffers[i]});
        }
        const Step *request = step->request ? step->request : step;
        for (int i = 0; i < request->messages.n; i++)
            note_use(p, scope, request->messages.at[i].start);
        for (int i = 0; i < step->refs.n; i++) note_use(p, scope, step->refs.at[i]);
        note_use(p, scope, step->condition);
        note_use(p, scope, step->decision);
        LiveRange *live = step->children.n ? NEW(p->arena, LiveRange) : NULL;
        if (live) live->first = p->now;
        p->now++;
        for (int i = 0; i < step->children.n; i++) {
            bool is_strand = step->kind == STEP_PARALLEL;
            note_steps(p,
                       is_strand || step->kind == STEP_WHILE ? new_scope(p, scope, live, is_strand)
                                                             : scope,
                       step->children.at[i]);
        }
        if (live) live->last = p->now++;
    }
}

typedef struct {
    const Scope *scope; /* The innermost around all its uses. */
    Item item;
} Life;

static void widen(LiveRange *live, LiveRange other) {
    *live =
        (LiveRange){(int)min_i64(live->first, other.first), (int)max_i64(live->last, other.last)};
}

static void add_use(Life *life, Use use) {
    LiveRange at = {use.time, use.time};
    if (!life->scope) *life = (Life){use.scope, {.live = at}};
    widen(&life->item.live, at);
    while (life->scope != use.scope) {
        const Scope **deeper = life->scope->depth > use.scope->depth ? &life->scope : &use.scope;
        widen(&life->item.live, *(*deeper)->live);
        *deeper = (*deeper)->parent;
    }
}

static Buffer *original(Buffer *b) {
    while (b->same) b = b->same;
    return b;
}

/* By buffer id. A buffer that lies in another has no life of its own. */
static Life *find_lives(const Planner *p, int n_buffers) {
    Life *lives = NEW_ARRAY(p->arena, Life, n_buffers);
    for (int i = 0; i < p->uses.n; i++) {
        const Buffer *b = original(p->uses.at[i].buffer);
        if (b->whole) b = b->whole;
        if (b->kind == BUFFER_WORK) add_use(&lives[b->id], p->uses.at[i]);
    }
    return lives;
}

/* Where one buffer's life ends with a move and another's begins, they become one. Not so a buffer
 * of a ring: loops in a row would all join it, and hold all their memory at once. */
static void drop_moves(const Planner *p, int n_buffers) {
    const Life *lives = find_lives(p, n_buffers);
    for (int i = p->moves.n - 1; i >= 0; i--) {
        const Move *m = &p->moves.at[i];
        KernelVec *kernels = &m->step->kernels;
        Kernel *kernel = &kernels->at[m->kernel];
        Buffer *from = original(kernel->operands[0].buffer),
               *to = original(kernel->operands[1].buffer);
        const Life *ending = &lives[from->id], *starting = &lives[to->id];
        if (!ending->scope || ending->item.live.last != m->time || from->swapped || from->whole ||
            to->whole || !starting->scope || starting->item.live.first != m->time)
            continue;
        from->same = to;
        memmove(kernel, kernel + 1, (size_t)(--kernels->n - m->kernel) * sizeof *kernel);
    }
}

/* The first buffer of each ring becomes the whole that spans it. */
static void join_rings(const Planner *p, RankProgram *program) {
    int *parents = NEW_ARRAY(p->arena, int, program->buffers.n);
    for (int id = 0; id < program->buffers.n; id++) parents[id] = id;
    for (int i = 0; i < p->swaps.n; i++) {
        Buffer *const *pair = p->swaps.at[i].buffers;
        int first = find_root(parents, original(pair[0])->id);
        parents[find_root(parents, original(pair[1])->id)] = first;
    }
    for (int id = 0; id < program->buffers.n; id++) {
        Buffer *b = program->buffers.at[id], *ring = program->buffers.at[find_root(parents, id)];
        if (b == ring) continue;
        b->whole = ring;
        b->offset = round_up(ring->bytes, ALIGNMENT) + (b->bytes >= LARGE_BYTES ? SKEW_BYTES : 0);
        ring->bytes = b->offset + b->bytes;
    }
}

static void add_item(Arena *a, Pool *pool, Item *item, int64_t bytes) {
    item->bytes = round_up(max_i64(bytes, 1), ALIGNMENT);
    item->serial = pool->items.n;
    PUSH(a, &pool->items, item);
}

static void note_file_buffers(Planner *p, const Scope *root, const RankProgram *program,
                              bool of_outputs) {
    for (int i = 0; i < program->file_buffers.n; i++)
        if ((program->file_buffers.at[i].node->n_in > 0) == of_outputs)
            note_use(p, root, program->file_buffers.at[i].at);
}

static void plan_work(Arena *a, RankProgram *program) {
    Planner p = {a};
    const Scope *root = new_scope(&p, NULL, NULL, true);
    note_file_buffers(&p, root, program, false);
    note_steps(&p, root, program->first);
    note_file_buffers(&p, root, program, true);
    for (int i = 0; i < program->outputs.n; i++) note_use(&p, root, program->outputs.at[i].at);
    for (int i = 0; i < program->variables.n; i++) {
        note_use(&p, root, program->variables.at[i]->value);
        note_use(&p, root, program->variables.at[i]->gradient);
    }

    if (p.moves.n) drop_moves(&p, program->buffers.n);
    join_rings(&p, program);
    Life *lives = find_lives(&p, program->buffers.n);
    for (int id = 0; id < program->buffers.n; id++)
        if (lives[id].scope)
            add_item(a, lives[id].scope->pool, &lives[id].item, program->buffers.at[id]->bytes);
    for (int i = p.pools.n - 1; i > 0; i--) {
        Pool *pool = p.pools.at[i];
        pool->in_parent.live = *pool->live;
        add_item(a, pool->parent, &pool->in_parent,
                 assign_offsets(a, pool->items.at, pool->items.n));
    }
    program->work_bytes = assign_offsets(a, root->pool->items.at, root->pool->items.n);
    for (int i = 1; i < p.pools.n; i++) {
        Pool *pool = p.pools.at[i];
        pool->base = pool->parent->base + pool->in_parent.offset;
    }
    for (int id = 0; id < program->buffers.n; id++) {
        Buffer *b = program->buffers.at[id];
        const Life *life = &lives[b->whole ? b->whole->id : id];
        if (life->scope) b->offset += life->scope->pool->base + life->item.offset;
    }
    for (int id = 0; id < program->buffers.n; id++)
        program->buffers.at[id]->id = original(program->buffers.at[id])->id;
}

typedef struct {
    int64_t transient; /* The largest buffer that its group frees again. */
    int group, index;  /* A group is known by its first kernel. */
} SetupPlace;

static int compare_places(const void *a, const void *b) {
    const SetupPlace *x = a, *y = b;
    if (x->transient != y->transient) return x->transient > y->transient ? -1 : 1;
    return x->group != y->group ? x->group - y->group : x->index - y->index;
}

/* A weight is held twice while it is packed, so the largest come first, when little else is held.
 * Setup kernels that share a buffer make a group, and keep their order. */
static void order_setup(Arena *a, RankProgram *p) {
    const int n = p->setup.n;
    if (n == 0) return;
    int *parents = NEW_ARRAY(a, int, n), *first_user = NEW_ARRAY(a, int, p->buffers.n);
    int64_t *transient = NEW_ARRAY(a, int64_t, n);
    for (int k = 0; k < n; k++) {
        parents[k] = k;
        for (int i = 0; i < p->setup.at[k].n_operands; i++) {
            const Buffer *b = p->setup.at[k].operands[i].buffer;
            if (!b) continue;
            if (!first_user[b->id]) first_user[b->id] = 1 + k;
            int own = find_root(parents, k), other = find_root(parents, first_user[b->id] - 1);
            int root = parents[own] = parents[other] = own < other ? own : other;
            transient[root] =
                max_i64(max_i64(transient[own], transient[other]), b->stored ? 0 : b->bytes);
        }
    }
    SetupPlace *places = NEW_ARRAY(a, SetupPlace, n);
    for (int k = 0; k < n; k++) {
        int group = find_root(parents, k);
        places[k] = (SetupPlace){.transient = transient[group], .group = group, .index = k};
    }
    qsort(places, (size_t)n, sizeof *places, compare_places);
    const Kernel *kernels = COPY_ARRAY(a, Kernel, p->setup.at, n);
    for (int k = 0; k < n; k++) p->setup.at[k] = kernels[places[k].index];
}

/* A constant is read or made when the setup first needs it. Returns the most that is held then. */
static int64_t plan_constants(Arena *a, RankProgram *p) {
    for (int k = 0; k < p->setup.n; k++)
        for (int i = 0; i < p->setup.at[k].n_operands; i++)
            if (p->setup.at[k].operands[i].buffer) p->setup.at[k].operands[i].buffer->last_use = k;
    for (int id = 0; id < p->buffers.n; id++) {
        Buffer *b = p->buffers.at[id];
        if (b->source && (b->stored || b->last_use >= 0)) p->weight_bytes += b->bytes;
        if (b->stored) p->stored_bytes += round_up(b->bytes, ALIGNMENT);
    }
    int64_t *resident = NEW_ARRAY(a, int64_t, p->buffers.n), now = 0, peak = 0;
    for (int k = 0; k < p->setup.n; k++) {
        const Kernel *kernel = &p->setup.at[k];
        for (int i = 0; i < 2 * kernel->n_operands; i++) {
            const Buffer *b = kernel->operands[i % kernel->n_operands].buffer;
            if (!b) continue;
            bool freed = i >= kernel->n_operands && !b->stored && b->last_use == k;
            now += (freed ? 0 : b->bytes) - resident[b->id];
            resident[b->id] = freed ? 0 : b->bytes;
            peak = max_i64(peak, now);
        }
    }
    return peak;
}

void plan_memory(Arena *a, const Target *target, RankProgram *p) {
    Arena *temporary = arena_child(a);
    plan_work(temporary, p);
    order_setup(temporary, p);
    int64_t loading = plan_constants(temporary, p);
    arena_reset(temporary);
    int64_t fixed = p->scratch_bytes * target->threads;
    for (int id = 0; id < p->buffers.n; id++)
        if (p->buffers.at[id]->kind == BUFFER_INPUT) fixed += p->buffers.at[id]->bytes;
    p->working_bytes = p->work_bytes + fixed;
    p->peak_bytes = max_i64(loading, p->stored_bytes + p->work_bytes + p->page_bytes) + fixed;
}
