/* The communication checker. It trusts nothing that the passes did: it binds every rank's steps as
 * the launcher would, and plays them all out.
 *
 * It assumes the least that MPI promises: a send ends only once its receive has started, and
 * messages between two ranks with one tag match in the order in which they start. Starting a
 * message never blocks, so if one order of play finishes, all do.
 *
 * Each branch and loop body is played once. That covers every run because of three more checks:
 * both ends of a message stand in the same branch or body; all the ranks in an `if` or `while`
 * follow the same device's decision, or count to the same number; and the play lets none of them
 * enter before all have come, so each trip starts as the played one did. */
#include "base/number_map.h"
#include "bind/manual.h"
#include "bind/steps.h"
#include "ops/registry.h"

enum { MAX_LISTED_RANKS = 8 };

/* Tags share a queue, so that there are few queues; but not so many that one gets long. */
enum { TAGS_PER_QUEUE = 256 };

typedef struct Player {
    int rank;
    const Step *step;
    bool admitted; /* To the `if` or `while` that it stands at. */
    struct Player *parent;
    const Step *section; /* The STEP_PARALLEL that started it. */
    int children_left;
} Player;

typedef VEC(Player *) PlayerVec;

/* What the play needs of a Message, of which there can be millions. A box has at most 1 GiB. */
typedef struct {
    int peer, bytes;
} Envelope;

typedef struct {
    const Envelope *messages; /* As many as the step counts. */
    bool done;
    int unmatched; /* Messages. */
    int children_played;
    PlayerVec sleepers;
} StepState;

typedef struct Post {
    struct Post *next;
    const Player *player;
    const Step *step;
    int bytes, tag;
} Post;

typedef struct {
    const Step *first; /* Of the ranks' steps for this `if` or `while`. */
    int missing;
    PlayerVec arrived;
} Gate;

typedef struct {
    Ctx *cx;
    Arena *arena;
    StepState **states; /* By rank and step id. */
    /* A sender, a receiver and a range of tags to their unmatched posts, the oldest first. Those
     * with one tag are all of one side. */
    NumberMap queues;
    Post *spare_posts;
    Map last_forks; /* A rank, peer, tag and side to the fork that posted there last. */
    Map gates;
    PlayerVec all, runnable;
} Play;

static StepState *state_of(const Play *p, int rank, const Step *step) {
    return &p->states[rank][step->id];
}

static const char *key_of(const Step *step) { return node_string(step->node, "key", ""); }

static void wake(Play *p, PlayerVec *sleepers) {
    for (int i = 0; i < sleepers->n; i++) PUSH(p->arena, &p->runnable, sleepers->at[i]);
    sleepers->n = 0;
}

static void start_player(Play *p, int rank, const Step *first, Player *parent) {
    Player *player = COPY_ARRAY(p->arena, Player, (&(Player){rank, first, .parent = parent}), 1);
    player->section = parent ? parent->step : NULL;
    PUSH(p->arena, &p->all, player);
    PUSH(p->arena, &p->runnable, player);
}

/* Whether two strands of one rank may post in either order. */
static bool may_race(const Player *earlier, const Player *later) {
    for (const Player *a = earlier; a->parent; a = a->parent)
        for (const Player *b = later; b->parent; b = b->parent)
            if (a != b && a->parent == b->parent && a->section == b->section) return true;
    return false;
}

static Status match(Play *p, const Post *a, const Post *b) {
    const char *fault = a->step->transfer != b->step->transfer ? "belongs to another transfer"
                        : a->bytes != b->bytes                 ? "has another size"
                        : a->step->scope != b->step->scope     ? "may not run equally often"
                                                               : NULL;
    if (fault)
        return REFUSE_NODE(
            p->cx, a->step->node,
            "a message of \"%s\" on rank %d meets one of \"%s\" on rank %d, which %s",
            key_of(a->step), a->player->rank, key_of(b->step), b->player->rank, fault);
    for (int i = 0; i < 2; i++) {
        const Post *end = i ? b : a;
        StepState *state = state_of(p, end->player->rank, end->step);
        if (--state->unmatched == 0) wake(p, &state->sleepers);
    }
    return STATUS_OK;
}

static Status check_race(Play *p, const Player *fork, int peer) {
    const Step *step = fork->step;
    const int key[] = {fork->rank, peer, step->tag, step->kind == STEP_SEND};
    void **last = map_slot(p->arena, &p->last_forks, key, sizeof key);
    if (*last && may_race(*last, fork))
        return REFUSE_NODE(p->cx, step->node, "two forks of rank %d use the tag %d at once",
                           fork->rank, step->tag);
    *last = (void *)fork;
    return STATUS_OK;
}

static Status post(Play *p, const Player *player, Envelope message) {
    const Step *step = player->step;
    if (player->parent) TRY(check_race(p, player, message.peer));
    bool sends = step->kind == STEP_SEND;
    uint64_t from = (uint64_t)(sends ? player->rank : message.peer);
    uint64_t to = (uint64_t)(sends ? message.peer : player->rank);
    uint64_t tags = (uint32_t)step->tag / TAGS_PER_QUEUE;
    if (to >= MAX_DEVICES || from >= MAX_DEVICES)
        return REFUSE_NODE(p->cx, step->node, "its table of ranks names rank %d", message.peer);
    void **queue =
        number_map_slot(p->arena, &p->queues, (tags * MAX_DEVICES + from) * MAX_DEVICES + to);
    Post own = {.player = player, .step = step, .bytes = message.bytes, .tag = step->tag};
    Post *before = NULL, *other = *queue;
    while (other && (other->tag != own.tag || other->step->kind == step->kind))
        before = other, other = other->next;
    Post *follower = NULL;
    Status status = STATUS_OK;
    if (other) {
        status = match(p, &own, other);
        follower = other->next;
        other->next = p->spare_posts;
        p->spare_posts = other;
    } else {
        follower = p->spare_posts ? p->spare_posts : NEW(p->arena, Post);
        p->spare_posts = follower->next;
        *follower = own;
    }
    if (before)
        before->next = follower;
    else
        *queue = follower;
    return status;
}

static const Step *last_of(const Step *step) {
    while (step->next) step = step->next;
    return step;
}

/* No device leaves a manual region that communicates before all have come to it. */
static bool has_gate(const Step *step) {
    return step->kind == STEP_IF || step->kind == STEP_WHILE ||
           (step->kind == STEP_MANUAL && node_int(step->node, "has_communication", 0));
}

static Gate *gate_of(Play *p, const Step *step) {
    void **slot = map_slot(p->arena, &p->gates, &step->node->order, sizeof step->node->order);
    if (!*slot) *slot = COPY_ARRAY(p->arena, Gate, &(Gate){step}, 1);
    return *slot;
}

static int64_t trips_of(const Step *step) { return step->count ? step->count->trips : -1; }

static Status enrol(Play *p, const Step *step) {
    Gate *gate = gate_of(p, step);
    gate->missing++;
    if (step->kind == STEP_MANUAL && gate->first->kind == STEP_MANUAL) return STATUS_OK;
    if (step->kind == gate->first->kind && trips_of(step) == trips_of(gate->first) &&
        step->decided_at == gate->first->decided_at &&
        last_of(step->children.at[0])->decided_at ==
            last_of(gate->first->children.at[0])->decided_at)
        return STATUS_OK;
    return REFUSE_NODE(p->cx, step->node, "can hang: the ranks in it follow different conditions");
}

static void complete(Play *p, Player *player, const Step *step) {
    StepState *state = state_of(p, player->rank, step);
    state->done = true;
    if (step->awaited) wake(p, &state->sleepers);
    player->step = step->next;
    player->admitted = false;
}

static bool must_sleep(Play *p, Player *player) {
    const Step *step = player->step;
    StepState *blocker = NULL;
    for (int i = 0; i < step->awaits.n; i++)
        if (!state_of(p, player->rank, step->awaits.at[i])->done)
            blocker = state_of(p, player->rank, step->awaits.at[i]);
    if (!blocker && step->request && state_of(p, player->rank, step->request)->unmatched)
        blocker = state_of(p, player->rank, step->request);
    if (blocker) PUSH(p->arena, &blocker->sleepers, player);
    if (blocker || !has_gate(step) || player->admitted) return blocker != NULL;
    Gate *gate = gate_of(p, step);
    player->admitted = true;
    PUSH(p->arena, &gate->arrived, player);
    if (--gate->missing == 0) wake(p, &gate->arrived);
    return true;
}

static Status play(Play *p, Player *player) {
    while (player->step) {
        const Step *step = player->step;
        if (must_sleep(p, player)) return STATUS_OK;
        StepState *state = state_of(p, player->rank, step);
        state->unmatched = step->messages.n;
        for (int i = 0; i < step->messages.n; i++) TRY(post(p, player, state->messages[i]));
        if (step->kind == STEP_PARALLEL) {
            player->children_left = step->children.n;
            for (int i = 0; i < step->children.n; i++)
                start_player(p, player->rank, step->children.at[i], player);
            return STATUS_OK;
        }
        const Step *control = step->kind == STEP_YIELD ? step->owner : step;
        int *played = &state_of(p, player->rank, control)->children_played;
        player->admitted = false;
        if (*played < control->children.n)
            player->step = control->children.at[(*played)++];
        else
            complete(p, player, control);
    }
    Player *parent = player->parent;
    if (parent && --parent->children_left == 0) {
        complete(p, parent, parent->step);
        PUSH(p->arena, &p->runnable, parent);
    }
    return STATUS_OK;
}

static Status refuse_if_stuck(const Play *p, const char *path) {
    Text stuck = {.arena = p->arena};
    int n_stuck = 0;
    for (int i = 0; i < p->all.n; i++) {
        const Player *player = p->all.at[i];
        const Step *step = player->step;
        if (!step || step->kind == STEP_PARALLEL || ++n_stuck > MAX_LISTED_RANKS) continue;
        text_printf(&stuck, "\n  rank %d, at %s, waits ", player->rank,
                    loc_text(p->arena, node_loc(step->node)));
        if (step->request)
            text_printf(&stuck, "to %s \"%s\"",
                        step->request->kind == STEP_SEND ? "send" : "receive",
                        key_of(step->request));
        else
            text_put(&stuck, player->admitted ? "for the other ranks" : "for a fork");
    }
    if (n_stuck > MAX_LISTED_RANKS)
        text_printf(&stuck, "\n  and %d more", n_stuck - MAX_LISTED_RANKS);
    return n_stuck ? REFUSE(p->cx, FILE_LOC(path), "the program can hang:%s", stuck.data)
                   : STATUS_OK;
}

/* Such a step can neither block nor wake anything. Most of a rank's are so, on a large mesh. */
static bool is_inert(const Step *step) {
    const Step *request = step->request ? step->request : step;
    bool is_plain = step->kind <= STEP_WAIT || step->kind == STEP_DECIDE;
    return is_plain && !request->messages.n && !step->awaited && !step->awaits.n;
}

/* `copies` is by step id. */
static Step *next_copy(Step **copies, const Step *step) {
    while (step && !copies[step->id]) step = step->next;
    return step ? copies[step->id] : NULL;
}

static StepVec next_copies(Arena *a, Step **copies, StepVec steps) {
    StepVec list = {0};
    for (int i = 0; i < steps.n; i++) PUSH(a, &list, next_copy(copies, steps.at[i]));
    return list;
}

static const Envelope *envelopes_of(Play *p, const Step *step) {
    Envelope *list = NEW_ARRAY(p->arena, Envelope, step->messages.n);
    for (int i = 0; i < step->messages.n; i++)
        list[i] = (Envelope){step->messages.at[i].peer, (int)step->messages.at[i].bytes};
    return list;
}

/* Copies what the play reads of a rank's steps out of `bound`, the arena that they are in. */
static Status add_rank(Play *p, Arena *bound, const RankProgram *program) {
    Step **copies = NEW_ARRAY(bound, Step *, program->steps.n);
    int n_kept = 0;
    for (int i = 0; i < program->steps.n; i++)
        if (!is_inert(program->steps.at[i])) copies[i] = NEW(p->arena, Step);
    for (int i = 0; i < program->steps.n; i++) {
        const Step *step = program->steps.at[i];
        if (!copies[i]) continue;
        *copies[i] =
            (Step){.kind = step->kind,
                   .id = n_kept++,
                   .next = next_copy(copies, step->next),
                   .node = step->node,
                   .children = next_copies(p->arena, copies, step->children),
                   .owner = next_copy(copies, step->owner),
                   .awaits = next_copies(p->arena, copies, step->awaits),
                   .awaited = step->awaited,
                   .decided_at = step->decided_at,
                   .count = step->count ? COPY_ARRAY(p->arena, LoopCount, step->count, 1) : NULL,
                   .transfer = step->transfer,
                   .tag = step->tag,
                   .scope = step->scope,
                   .messages = {.n = step->messages.n},
                   .request = step->request ? copies[step->request->id] : NULL};
    }
    p->states[program->rank] = NEW_ARRAY(p->arena, StepState, n_kept);
    for (int i = 0; i < program->steps.n; i++) {
        if (!copies[i]) continue;
        state_of(p, program->rank, copies[i])->messages = envelopes_of(p, program->steps.at[i]);
        if (has_gate(copies[i])) TRY(enrol(p, copies[i]));
    }
    start_player(p, program->rank, next_copy(copies, program->first), NULL);
    return STATUS_OK;
}

static Status check_ranks(Arena *a, const Module *lowered) {
    ModuleIndex index;
    TRY(index_module(a, lowered, &index));
    Play p = {.cx = a->cx, .arena = a, .states = NEW_ARRAY(a, StepState *, lowered->assignment.n)};
    Progress progress = {.work = "Checking for deadlocks",
                         .unit = "ranks",
                         .done = 0,
                         .total = lowered->assignment.n};
    ctx_progress(a->cx, progress);
    Arena *one_rank = arena_child(a);
    for (int rank = 0; rank < lowered->assignment.n; rank++) {
        RankProgram *program = NULL;
        TRY(bind_steps(one_rank, &index, rank, &program));
        TRY(add_rank(&p, one_rank, program));
        arena_reset(one_rank);
        ctx_advance(a->cx, &progress, 1);
    }
    while (p.runnable.n) TRY(play(&p, p.runnable.at[--p.runnable.n]));
    return refuse_if_stuck(&p, lowered->path);
}

static Status check_manual_regions(Ctx *cx, Module *lowered) {
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NESTED_NODE(n, &lowered->funcs.at[f]->body) {
            if (!node_is(n, &op_per_device)) continue;
            ManualFindings found;
            TRY(check_manual(cx, lowered, n, NULL, &found));
            if (found.doubt)
                ctx_notice(cx,
                           "%s: this region is unproven, since %s; a stuck wait or a leftover "
                           "count will fail the run, but a race will go unseen",
                           loc_text(&cx->scratch, node_loc(n)), found.doubt);
            if (found.overwritten.n || node_attr(n, "overwritten"))
                node_set_attr(lowered->arena, n,
                              INTS_ATTR("overwritten", found.overwritten.at, found.overwritten.n));
        }
    return STATUS_OK;
}

Status check_communication(Ctx *cx, Module *lowered) {
    Arena *a = arena_child(&cx->scratch);
    Status status = check_ranks(a, lowered);
    arena_reset(a);
    return status == STATUS_OK ? check_manual_regions(cx, lowered) : status;
}
