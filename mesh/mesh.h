/* A mesh is a grid of logical devices. A device's position is its row-major index in the grid. */
#pragma once

#include "base/context.h"

enum { MAX_MESH_DIMS = 8, MAX_DEVICES = 1 << 16, MAX_SHARE = 1000 };

typedef struct {
    const char *name;
    int size;
    /* By coordinate: how much of a split each gets, relative to the others; see deal.h. In a mesh
     * they have no common divisor, and are NULL if all are equal. */
    const int *shares;
    const int *run_ends; /* Set by mesh_new. By coordinate: the next that has another share. */
} MeshDim;

static inline int dim_share(const MeshDim *dim, int coordinate) {
    return dim->shares ? dim->shares[coordinate] : 1;
}

/* The same size and shares. */
bool dims_deal_alike(const MeshDim *a, const MeshDim *b);

int64_t greatest_common_divisor(int64_t a, int64_t b);

typedef struct Mesh {
    const char *name;
    int n_dims; /* Zero for a mesh of one device with no dimension. */
    MeshDim dims[MAX_MESH_DIMS];
    int n_devices;
    const int *devices; /* By position. */
    int fullest;        /* The first position that has the largest share of every dimension. */
    int index;          /* In its module's list. */
    Loc loc;

    const int *positions; /* By device id less `lowest`; see mesh_position. */
    int lowest, highest;  /* Device ids. */
} Mesh;

/* Copies its arguments. Refuses, naming `loc`: too many or repeated dimensions, a size below 1,
 * a share outside 1 to MAX_SHARE, a device count other than the product of the sizes, a repeated or
 * out-of-range device. */
Status mesh_new(Arena *a, Loc loc, const char *name, const MeshDim *dims, int n_dims,
                const int64_t *devices, int64_t n_devices, Mesh **out);

bool mesh_has_shares(const Mesh *m);

/* -1 if the device is not in the mesh. Constant time. */
int mesh_position(const Mesh *m, int device);

int mesh_coordinate(const Mesh *m, int position, int dim);

/* -1 if there is none. */
int mesh_find_dim(const Mesh *m, const char *name);

/* Whether their dimensions have the same sizes. */
bool mesh_same_grid(const Mesh *a, const Mesh *b);
