/* Trees of devices, along which broadcasts and reductions pass in rounds (mesh/round.h).
 *
 * The devices that differ only along some mesh dimensions are a group, and each group has a tree.
 * Each level keeps the first of up to four devices of the level below, so any count has a tree of
 * logarithmic depth. The lowest levels join only devices of one host. */
#pragma once

#include "lowering/cost/cost.h"
#include "lowering/graph.h"
#include "mesh/route.h"

enum { TREE_FAN_OUT = 4 };

/* So few devices all send to each other sooner than a further level would be passed. */
enum { MAX_TREE_TOP = 8 };

/* Above this size of a sum, with more than two terms, adding each part once and then gathering the
 * parts moves less than sending every term to every device. */
enum { SCATTER_ABOVE_BYTES = 16 << 10 };

typedef struct {
    IntVec devices;
    int widest; /* The most of them in one group. */
    const Mesh *mesh;
} TreeLevel;

typedef struct {
    Module *module;
    const char *name;
    /* The first has all devices, and the last, which follows `top`, one of each group. */
    VEC(TreeLevel) levels;
    int hosts; /* The level with one device of each host; 0 if no group spans hosts. */
    int top;   /* The first from `hosts` on that is at most MAX_TREE_TOP wide. */
} Tree;

/* For one pass. */
typedef struct {
    Module *module;
    CostModel model;
    Map known;
} Trees;

Trees trees_for(Module *m, const LowerOptions *options);

/* `dims` has a bit for each mesh dimension along which a group lies. */
Tree *tree_of(Trees *trees, const Mesh *mesh, unsigned dims);

/* The level's devices, as a mesh of the module. */
const Mesh *tree_level(Tree *t, int level);

/* Whether a tile is so small that the number of messages counts for more than their bytes. */
bool is_small_for(int64_t tile_bytes, int n_devices);

/* Makes a transfer round `number` of those that share its key. */
void set_round(Module *m, Node *transfer, Round round, int number);

/* Of a transfer, or of one of its ends. All zero if it is no round. */
Round round_of(const Node *n);

/* Continues a transfer whose result is valid on the devices of `level`: `v` is that result, or was
 * computed from it. Returns it on all devices. */
Value *pass_down(Tree *t, int level, Site site, const Node *transfer, Value *v);
