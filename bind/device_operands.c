/* Reads a device op's operands. The launcher and the checker share this, so they cannot disagree.
 */
#include <inttypes.h>
#include <stdio.h>

#include "bind/manual.h"

static int64_t number_at(char *const *addresses, Ref ref) {
    return *(const int64_t *)(addresses[ref.buffer->id] + ref.offset);
}

bool apply_index(const Index *index, int64_t value, int64_t *offset, char *error) {
    if (value < 0 || value > index->limit) {
        snprintf(error, JOB_ERROR_BYTES,
                 "the index %" PRId64 " on axis %d is not from 0 to %" PRId64, value, index->axis,
                 index->limit);
        return false;
    }
    *offset += value * index->stride;
    return true;
}

static bool locate(const Place *place, char *const *addresses, int64_t *offset, char *error) {
    for (int i = 0; i < place->indices.n; i++)
        if (!apply_index(&place->indices.at[i], number_at(addresses, place->indices.at[i].value),
                         offset, error))
            return false;
    return true;
}

static bool find_target(const Mesh *mesh, const DeviceOp *op, char *const *addresses, int *position,
                        char *error) {
    for (int i = 0; i < op->n_targets; i++) {
        int64_t value = number_at(addresses, op->target[i]);
        int dim = op->dims[i];
        if (dim < 0)
            *position = value >= 0 && value < MAX_DEVICES ? mesh_position(mesh, (int)value) : -1;
        if (dim < 0 ? *position < 0 : value < 0 || value >= mesh->dims[dim].size) {
            snprintf(error, JOB_ERROR_BYTES,
                     "its target, %.40s %" PRId64 ", is not in the mesh @%.80s",
                     dim < 0 ? "device" : mesh->dims[dim].name, value, mesh->name);
            return false;
        }
        int stride = 1;
        for (int d = dim + 1; dim >= 0 && d < mesh->n_dims; d++) stride *= mesh->dims[d].size;
        if (dim >= 0) *position += ((int)value - mesh_coordinate(mesh, *position, dim)) * stride;
    }
    return true;
}

bool device_operands(const ManualRegion *region, const DeviceOp *op, int position,
                     char *const *addresses, DeviceOperands *out, char *error) {
    const Mesh *mesh = region->mesh;
    *out = (DeviceOperands){.amount = op->amount.buffer ? number_at(addresses, op->amount)
                                                        : op->fixed_amount,
                            .target = position};
    if (op->kind == DEVICE_NUMBER)
        out->number = op->dims[0] < 0 ? mesh->devices[position]
                                      : mesh_coordinate(mesh, position, op->dims[0]);
    if (op->amount.buffer && (out->amount < 0 || out->amount > INT32_MAX)) {
        snprintf(error, JOB_ERROR_BYTES, "its amount, %" PRId64 ", is not from 0 to %d",
                 out->amount, INT32_MAX);
        return false;
    }
    return locate(&op->from, addresses, &out->from, error) &&
           locate(&op->to, addresses, &out->to, error) &&
           locate(&op->semaphore, addresses, &out->semaphore, error) &&
           locate(&op->sent, addresses, &out->sent, error) &&
           find_target(mesh, op, addresses, &out->target, error);
}

void semaphore_name(const Value *base, int64_t offset, char *text) {
    snprintf(text, JOB_ERROR_BYTES / 2, base->type.rank ? "%%%.60s[%" PRId64 "]" : "%%%.60s",
             base->name ? base->name : "?", offset / (int64_t)sizeof(int64_t));
}
