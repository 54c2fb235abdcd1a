/* The passes' entry points. Each file says what its pass does; pipeline.c orders them. */
#pragma once

#include "lowering/pipeline.h"

Status pass_flatten(Lowering *l);
Status pass_select_outputs(Lowering *l);
Status pass_apply_rules(Lowering *l);
Status pass_select_gradients(Lowering *l);
Status pass_pair(Lowering *l);
Status pass_bind_shapes(Lowering *l);
Status pass_unroll(Lowering *l);
Status pass_dce(Lowering *l);
Status pass_recognise(Lowering *l);
Status pass_analyse_communication(Lowering *l);
Status pass_wanted_rows(Lowering *l);
Status pass_pin_pages(Lowering *l);
Status pass_narrow_weights(Lowering *l);
Status pass_nudge_rounding(Lowering *l);
Status pass_make_meshes(Lowering *l);
Status pass_place(Lowering *l);
Status pass_propagate(Lowering *l);
Status pass_microbatch(Lowering *l);
Status pass_autodiff(Lowering *l);
Status pass_specialise_closures(Lowering *l);
Status pass_inline_closures(Lowering *l);
Status pass_order_microbatches(Lowering *l);
Status pass_fuse_sweeps(Lowering *l);
Status pass_make_resident(Lowering *l);
Status pass_tile_files(Lowering *l);
Status pass_exchange_lookups(Lowering *l);
Status pass_distribute(Lowering *l);
Status pass_partition(Lowering *l);
Status pass_tie_tables(Lowering *l);
Status pass_fuse_epilogues(Lowering *l);
Status pass_fuse_elementwise(Lowering *l);
Status pass_fork(Lowering *l);
Status pass_decompose_control(Lowering *l);
Status pass_relay(Lowering *l);
Status pass_schedule(Lowering *l);
Status pass_split_transfers(Lowering *l);
Status pass_merge_clusters(Lowering *l);
Status pass_lower_to_mpi(Lowering *l);
Status pass_propagate_device_id(Lowering *l);
Status pass_logical_to_physical(Lowering *l);
Status pass_outline(Lowering *l);

/* dce, for one region that need not be in a function. */
void remove_dead_nodes(const Module *m, Region *r);
