/* How a tensor is spread over a mesh, and which tile each device then holds. */
#pragma once

#include "mesh/deal.h"
#include "mesh/type.h"

typedef enum {
    SPLIT_WHOLE,   /* Devices along the mesh dimension hold the same elements. */
    SPLIT_AXIS,    /* They divide an axis among them. */
    SPLIT_PARTIAL, /* They hold terms which, combined, are the tensor. */
    /* Each holds the ranges of an axis that are listed for it. They may overlap, as tiles with
     * halos do, and need not cover the axis. No other mesh dimension splits that axis. */
    SPLIT_LISTED,
} SplitKind;

typedef enum { COMBINER_SUM, COMBINER_PROD, COMBINER_MAX, COMBINER_MIN, N_COMBINERS } Combiner;

/* "sum", "prod", "max" and "min": in a layout's text, and as the `kind` of a `reduce`. */
extern const char *const combiner_names[N_COMBINERS];

/* What one mesh dimension does to a tensor. For SPLIT_AXIS, the axis is seen as
 * outer x units x inner, and the units are dealt out as deal.h says. So a split survives a
 * reshape: 12 heads of 64 over 5 equal devices are 192, 192, 128, 128 and 128 columns. A plain
 * split has outer = inner = 1. */
typedef struct {
    SplitKind kind;
    int axis;
    int64_t outer, inner;
    Combiner combiner;       /* For SPLIT_PARTIAL. All of one layout's are the same. */
    const PartRanges *parts; /* For SPLIT_LISTED. */
} Split;

static inline Split split_listed(int axis, const PartRanges *parts) {
    return (Split){.kind = SPLIT_LISTED, .axis = axis, .outer = 1, .inner = 1, .parts = parts};
}

static inline bool split_has_axis(Split s) {
    return s.kind == SPLIT_AXIS || s.kind == SPLIT_LISTED;
}

static inline int64_t split_units(const Split *s, const Type *type) {
    return type->dims[s->axis] / s->outer / s->inner;
}

bool split_equal(Split a, Split b);

/* `(Layout){.mesh = m}` is replicated. Several mesh dimensions may split one axis if they take
 * disjoint factors of it, as batch and heads do in a merged axis. */
typedef struct Layout {
    const Mesh *mesh;
    Split splits[MAX_MESH_DIMS]; /* By mesh dimension. */
    int stated_rank;             /* How many axes the user listed; 0 if not from a user. */
    /* As the target of a route within one mesh: the halos of a star-shaped stencil. A device gets
     * nothing from those that differ from it in two listed dimensions. */
    bool star;
} Layout;

/* Refuses a layout that does not fit a static type: another rank than stated, an axis out of
 * range, factors that do not divide the axis or that overlap. */
Status layout_check(Ctx *cx, Loc loc, const Layout *l, const Type *type);

/* The one form of all splits that give the same tiles: over one device, or of an empty axis, it
 * is whole; otherwise its units are the largest that are dealt alike. */
Split split_normalise(Split s, const Type *type, const MeshDim *dim);

/* The same mesh, and the same normalised splits. */
bool layout_equal(const Layout *a, const Layout *b, const Type *type);

bool layout_is_replicated(const Layout *l, const Type *type);
bool layout_has_partial(const Layout *l);
bool layout_is_listed(const Layout *l);
bool layout_splits_axis(const Layout *l, int axis);

/* A bit for each axis that is whole, listed, or cut into one range for each part of a single mesh
 * dimension. Along those, an index in a tile tells the index in the tensor. `l` may be NULL. */
unsigned contiguous_axes(const Layout *l, const Type *type);

/* The ranges of each part along `dim`; NULL unless it splits an axis that is contiguous. */
const PartRanges *split_ranges(Arena *a, const Layout *l, const Type *type, int dim);

/* A device stores its elements densely, in the order that they have in the whole tensor. */
typedef struct {
    Type type;
    int64_t origin[MAX_RANK]; /* The index of its first element in the whole tensor. */
} Tile;

Tile layout_tile(const Layout *l, const Type *type, int position);

/* Unless ranges are listed, no tile is longer than this one along any axis. */
static inline Type largest_tile(const Layout *l, const Type *type) {
    return layout_tile(l, type, l->mesh->fullest).type;
}
