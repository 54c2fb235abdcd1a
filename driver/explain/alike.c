#include "driver/explain/alike.h"

/* One way in which a mesh dimension deals out parts. */
typedef struct {
    int64_t dim, units; /* No units: the parts are listed, and each counts as different. */
} Deal;

typedef VEC(Deal) Deals;

static void note_deals(Arena *a, Deals *by_mesh, const Value *v) {
    for (int d = 0; v->layout && d < v->layout->mesh->n_dims; d++) {
        Split s = v->layout->splits[d];
        if (!split_has_axis(s) || v->type.dims[s.axis] == 0) continue;
        Deal deal = {d, s.kind == SPLIT_AXIS ? split_units(&s, &v->type) : 0};
        Deals *deals = &by_mesh[v->layout->mesh->index];
        int i = 0;
        while (i < deals->n && memcmp(&deals->at[i], &deal, sizeof deal) != 0) i++;
        if (i == deals->n) PUSH(a, deals, deal);
    }
}

int *find_alike_devices(Arena *a, const Module *lowered) {
    Deals *by_mesh = NEW_ARRAY(a, Deals, lowered->meshes.n);
    for (int f = 0; f < lowered->funcs.n; f++)
        EACH_NESTED_NODE(n, &lowered->funcs.at[f]->body)
            for (int i = 0; i < n->n_out; i++) note_deals(a, by_mesh, n->out[i]);

    IntVec *traits = NEW_ARRAY(a, IntVec, lowered->assignment.n);
    for (int i = 0; i < lowered->meshes.n; i++) {
        const Mesh *mesh = lowered->meshes.at[i];
        for (int position = 0; position < mesh->n_devices; position++) {
            IntVec *own = &traits[mesh->devices[position]];
            PUSH(a, own, i);
            for (int k = 0; k < by_mesh[i].n; k++) {
                Deal deal = by_mesh[i].at[k];
                int part = mesh_coordinate(mesh, position, (int)deal.dim);
                const MeshDim *dim = &mesh->dims[deal.dim];
                /* Parts with equal shares differ by at most one unit. */
                PUSH(a, own, dim_share(dim, part));
                PUSH(a, own,
                     deal.units ? (int)(range_length(dealt_units(dim, deal.units, part)) % 2)
                                : part);
            }
        }
    }
    int *first = NEW_ARRAY(a, int, lowered->assignment.n);
    Map seen = {0};
    for (int device = 0; device < lowered->assignment.n; device++) {
        IntVec *own = &traits[device];
        PUSH(a, own, -1);
        void **slot = map_slot(a, &seen, own->at, (size_t)own->n * sizeof *own->at);
        if (!*slot) *slot = &first[device];
        first[device] = (int)((int *)*slot - first);
    }
    return first;
}
