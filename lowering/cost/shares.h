/* How much of the work each rank gets, where ranks differ, and what that means for meshes.
 *
 * Ranks' shares are numbers from 1 to MAX_SHARE, by rank. No list means that all are equal. */
#pragma once

#include "lowering/options.h"

/* In speed or in memory. */
bool ranks_differ(const LowerOptions *options, int n_ranks);

bool shares_differ(IntVec shares);

/* By rank: how fast each is predicted to be on the ops of `typed`, in no particular unit. */
double *rank_speeds(Arena *a, const Module *typed, const LowerOptions *options, int n_ranks);

/* In proportion to those, unless the request has shares. Speeds within a tenth of each other count
 * as equal. Empty unless the ranks differ. */
IntVec starting_shares(Arena *a, const Module *typed, const LowerOptions *options, int n_ranks);

/* The smallest whole numbers that give none more than `excess` over its part of `amounts`, as far
 * as MAX_SHARE allows. */
IntVec whole_shares(Arena *a, const double *amounts, int n, double excess);

/* Of the rank that is `device`. */
int device_share(const Module *m, IntVec shares, int device);

/* Gives shares to the dimensions of a grid of the devices from `first` on. A device's part is the
 * product of its dimensions' parts, so it may fall short of its rank's share. */
void share_dimensions(Arena *a, const Module *m, IntVec shares, int first, MeshDim *dims,
                      int n_dims);

/* How much longer the slowest part takes than if the units, at least 1, could be cut. */
double deal_imbalance(const MeshDim *dim, int64_t units);

/* The part of a tensor that a position gets if all dimensions split it finely. */
double part_of_mesh(const Mesh *mesh, int position);

/* The work that a mesh does in the time in which a rank of share 1 does 1. Its slowest device sets
 * the pace. */
double mesh_capacity(const Module *m, IntVec shares, const Mesh *mesh);
