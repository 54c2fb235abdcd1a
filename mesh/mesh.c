#include "mesh/mesh.h"

#include <inttypes.h>

#include "base/text.h"

static Status check_dims(Ctx *cx, Loc loc, const char *name, const MeshDim *dims, int n_dims,
                         int64_t n_devices) {
    if (n_dims > MAX_MESH_DIMS)
        return REFUSE(cx, loc, "mesh \"%s\" has %d dimensions; the limit is %d", name, n_dims,
                      MAX_MESH_DIMS);
    int64_t product = 1;
    for (int d = 0; d < n_dims; d++) {
        if (dims[d].size < 1)
            return REFUSE(cx, loc, "dimension \"%s\" of mesh \"%s\" has size %d; the least is 1",
                          dims[d].name, name, dims[d].size);
        for (int i = 0; dims[d].shares && i < dims[d].size; i++)
            if (dims[d].shares[i] < 1 || dims[d].shares[i] > MAX_SHARE)
                return REFUSE(cx, loc,
                              "dimension \"%s\" of mesh \"%s\" has a share of %d; shares go from 1 "
                              "to %d",
                              dims[d].name, name, dims[d].shares[i], MAX_SHARE);
        for (int e = 0; e < d; e++)
            if (same_text(dims[e].name, dims[d].name))
                return REFUSE(cx, loc, "mesh \"%s\" has two dimensions named \"%s\"", name,
                              dims[d].name);
        product *= dims[d].size;
        if (product > MAX_DEVICES)
            return REFUSE(cx, loc, "mesh \"%s\" has more than the limit of %d devices", name,
                          MAX_DEVICES);
    }
    if (product != n_devices)
        return REFUSE(cx, loc,
                      "mesh \"%s\" lists %" PRId64 " device%s, but its dimensions need %" PRId64,
                      name, n_devices, plural(n_devices), product);
    return STATUS_OK;
}

static Status index_devices(Arena *a, Mesh *m, const int64_t *devices) {
    int *ids = NEW_ARRAY(a, int, m->n_devices);
    m->lowest = MAX_DEVICES;
    for (int p = 0; p < m->n_devices; p++) {
        if (devices[p] < 0 || devices[p] >= MAX_DEVICES)
            return REFUSE(a->cx, m->loc, "mesh \"%s\" has device %" PRId64 "; ids go from 0 to %d",
                          m->name, devices[p], MAX_DEVICES - 1);
        ids[p] = (int)devices[p];
        if (ids[p] < m->lowest) m->lowest = ids[p];
        if (ids[p] > m->highest) m->highest = ids[p];
    }
    int *positions = NEW_ARRAY(a, int, m->highest - m->lowest + 1);
    for (int id = m->lowest; id <= m->highest; id++) positions[id - m->lowest] = -1;
    for (int p = 0; p < m->n_devices; p++) {
        if (positions[ids[p] - m->lowest] >= 0)
            return REFUSE(a->cx, m->loc, "mesh \"%s\" lists device %d twice", m->name, ids[p]);
        positions[ids[p] - m->lowest] = p;
    }
    m->devices = ids;
    m->positions = positions;
    return STATUS_OK;
}

int64_t greatest_common_divisor(int64_t a, int64_t b) {
    return b ? greatest_common_divisor(b, a % b) : a;
}

static MeshDim copy_dim(Arena *a, const MeshDim *dim) {
    MeshDim copy = {.name = arena_strdup(a, dim->name), .size = dim->size};
    int divisor = 0, largest = 0;
    for (int i = 0; dim->shares && i < dim->size; i++) {
        divisor = (int)greatest_common_divisor(divisor, dim->shares[i]);
        largest = (int)max_i64(largest, dim->shares[i]);
    }
    if (largest == divisor) return copy;
    int *shares = NEW_ARRAY(a, int, dim->size), *run_ends = NEW_ARRAY(a, int, dim->size);
    for (int i = dim->size - 1; i >= 0; i--) {
        shares[i] = dim->shares[i] / divisor;
        run_ends[i] = i + 1 < dim->size && shares[i] == shares[i + 1] ? run_ends[i + 1] : i + 1;
    }
    copy.shares = shares;
    copy.run_ends = run_ends;
    return copy;
}

static int fullest_coordinate(const MeshDim *dim) {
    int fullest = 0;
    for (int i = 1; dim->shares && i < dim->size; i++)
        if (dim->shares[i] > dim->shares[fullest]) fullest = i;
    return fullest;
}

Status mesh_new(Arena *a, Loc loc, const char *name, const MeshDim *dims, int n_dims,
                const int64_t *devices, int64_t n_devices, Mesh **out) {
    TRY(check_dims(a->cx, loc, name, dims, n_dims, n_devices));
    Mesh *m = NEW(a, Mesh);
    *m = (Mesh){
        .name = arena_strdup(a, name), .n_dims = n_dims, .n_devices = (int)n_devices, .loc = loc};
    for (int d = 0; d < n_dims; d++) {
        m->dims[d] = copy_dim(a, &dims[d]);
        m->fullest = m->fullest * dims[d].size + fullest_coordinate(&dims[d]);
    }
    TRY(index_devices(a, m, devices));
    *out = m;
    return STATUS_OK;
}

bool dims_deal_alike(const MeshDim *a, const MeshDim *b) {
    bool alike = a->size == b->size;
    for (int i = 0; alike && (a->shares || b->shares) && i < a->size; i++)
        alike = dim_share(a, i) == dim_share(b, i);
    return alike;
}

bool mesh_has_shares(const Mesh *m) {
    for (int d = 0; d < m->n_dims; d++)
        if (m->dims[d].shares) return true;
    return false;
}

int mesh_position(const Mesh *m, int device) {
    return device < m->lowest || device > m->highest ? -1 : m->positions[device - m->lowest];
}

int mesh_coordinate(const Mesh *m, int position, int dim) {
    for (int d = m->n_dims - 1; d > dim; d--) position /= m->dims[d].size;
    return position % m->dims[dim].size;
}

int mesh_find_dim(const Mesh *m, const char *name) {
    for (int d = 0; d < m->n_dims; d++)
        if (same_text(m->dims[d].name, name)) return d;
    return -1;
}

bool mesh_same_grid(const Mesh *a, const Mesh *b) {
    if (a->n_dims != b->n_dims) return false;
    for (int d = 0; d < a->n_dims; d++)
        if (a->dims[d].size != b->dims[d].size) return false;
    return true;
}
