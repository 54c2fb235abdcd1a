#include "api/agreement.h"

#include <xxhash.h>

#include "base/files/data_file.h"
#include "base/text.h"
#include "driver/option.h"

/* Never 0, which stands for something that is not given. */
typedef uint64_t Digest;

static Digest digest_of(const void *data, int64_t bytes, Digest seed) {
    return XXH3_64bits_withSeed(data, (size_t)bytes, seed) | 1;
}

/* ---- The model and its options */

static Status digest_file(Arena *a, const char *path, Digest *out) {
    DataFile *f;
    TRY(data_file_open(a, path, &f));
    TRY(data_file_add_checksums(f));
    *out = digest_of(f->checksums, ceil_div(f->size, CHECKED_CHUNK_BYTES) * 8, 0);
    return STATUS_OK;
}

/* Files are read only where the paths differ, as those of a host's own copy may. */
static Status compare_files(Ctx *cx, const World *w, const char *own, const char *first) {
    const bool is_same = !own || same_text(own, first);
    int all_same = is_same;
    TRY(world_least(cx, w, &all_same));
    if (all_same) return STATUS_OK;
    Digest digest = 0;
    bool reads = w->rank == 0 || !is_same;
    TRY(world_agree(cx, w, reads ? digest_file(&cx->scratch, own, &digest) : STATUS_OK));
    Digest wanted = digest;
    TRY(world_share(cx, w, &wanted, sizeof wanted));
    return world_agree(
        cx, w,
        is_same || digest == wanted
            ? STATUS_OK
            : USAGE(cx, "rank %d opens %s, which differs from rank 0's %s", w->rank, own, first));
}

static Status require_among(Ctx *cx, int rank, StringVec own, StringVec first) {
    for (int i = 0; i < own.n; i++) {
        int k = 0;
        while (k < first.n && !same_text(first.at[k], own.at[i])) k++;
        if (k == first.n)
            return USAGE(cx,
                         "rank %d gives the option %s, but rank 0 does not; the other ranks give "
                         "the same options as rank 0, or none",
                         rank, own.at[i]);
    }
    return STATUS_OK;
}

Status agree_on_model(Ctx *cx, const World *w, const char *path, Settings *settings) {
    Arena *a = &cx->arena;
    const StringVec own = settings->words;
    StringVec words = own, paths = {0};
    if (w->rank == 0) PUSH(a, &paths, path);
    TRY(world_share_texts(a, w, &paths));
    TRY(world_share_texts(a, w, &words));
    TRY(world_agree(cx, w, require_among(cx, w->rank, own, words)));
    PUSH(a, &words, NULL);
    TRY(settings_parse(cx, words.at, settings));
    return compare_files(cx, w, path, paths.at[0]);
}

/* ---- Inputs */

static Digest digest_input(const NamedTensors *inputs, const char *name) {
    const NamedTensor *input = named_tensor_find(inputs, name);
    if (!input) return 0;
    const Type *type = &input->tensor.type;
    Digest of_type = digest_of(type->dims, type->rank * (int64_t)sizeof *type->dims, type->dtype);
    return digest_of(input->tensor.data, type_bytes(type), of_type);
}

/* Rank r has the same tile as rank r mod this. A whole input is one tile. */
static int count_tiles(TileSpecs tiles, const char *name) {
    const TileSpec *tiled = tile_spec_find(tiles, name);
    int n = 1;
    for (int d = 0; tiled && d < tiled->parts.n; d++) n *= tiled->parts.at[d];
    return n;
}

bool gives_copies(const GivenInputs *g) {
    for (int i = 0; i < g->own->n; i++)
        if (count_tiles(g->tiles, g->own->at[i].name) <= g->world->rank) return true;
    return false;
}

/* Rank 0 hashes later, and only what another rank gives too. */
Status gather_digests(Arena *a, GivenInputs *g) {
    const World *w = g->world;
    const int n = g->ports->n;
    g->has_copies = true;
    Digest *own = NEW_ARRAY(a, Digest, n);
    for (int i = 0; w->rank != 0 && i < n; i++)
        if (count_tiles(g->tiles, g->ports->at[i].name) < w->size)
            own[i] = digest_input(g->own, g->ports->at[i].name);
    if (w->rank == 0) g->digests = NEW_ARRAY(a, Digest, (int64_t)n * w->size);
    return world_gather(a->cx, w, own, n * (int)sizeof *own, g->digests);
}

static Status compare_input(Ctx *cx, const GivenInputs *g, int index) {
    const char *name = g->ports->at[index].name;
    Digest *digests = g->digests + index;
    const size_t stride = (size_t)g->ports->n;
    const int n_tiles = count_tiles(g->tiles, name);
    for (int rank = n_tiles; rank < g->world->size; rank++) {
        const Digest given = digests[(size_t)rank * stride];
        if (!given) continue;
        const int first = rank % n_tiles;
        if (first == 0 && !digests[0]) digests[0] = digest_input(g->own, name);
        if (given == digests[(size_t)first * stride]) continue;
        if (tile_spec_find(g->tiles, name))
            return REFUSE(cx, NO_LOC,
                          "ranks %d and %d have the same tile of the input \"%s\", but give "
                          "different values for it",
                          first, rank, name);
        return REFUSE(cx, NO_LOC,
                      "rank %d gives the input \"%s\", but rank 0 gives %s; only rank 0 needs to "
                      "give a whole input, and with tiles each rank gives its own part",
                      rank, name, digests[0] ? "other values" : "none");
    }
    return STATUS_OK;
}

Status compare_digests(Ctx *cx, const GivenInputs *g) {
    for (int i = 0; g->digests && i < g->ports->n; i++) TRY(compare_input(cx, g, i));
    return STATUS_OK;
}

/* For the first rank that has an input or a tile: how many others give it. */
static int count_copies(const GivenInputs *g, int index) {
    const char *name = g->ports->at[index].name;
    if (tile_spec_find(g->tiles, name)) return g->world->size / count_tiles(g->tiles, name) - 1;
    int n = 0;
    for (int rank = 1; g->digests && rank < g->world->size; rank++)
        n += g->digests[(int64_t)rank * g->ports->n + index] != 0;
    return n;
}

CopyTerm *copy_terms(Arena *a, const GivenInputs *g) {
    CopyTerm *terms = NEW_ARRAY(a, CopyTerm, g->own->n);
    for (int i = 0; i < g->own->n; i++) {
        const char *name = g->own->at[i].name;
        const int index = (int)(port_find(g->ports, name) - g->ports->at);
        const int rank = g->world->rank, tile = rank % count_tiles(g->tiles, name);
        terms[i] = (CopyTerm){.factor = (uint64_t)(rank == tile ? -count_copies(g, index) : 1),
                              .seed = (uint64_t)index << 32 | (uint64_t)tile};
    }
    return terms;
}

uint64_t copy_checksum(CopyTerm term, const Tensor *input) {
    if (!term.factor) return 0;
    /* Mixed, since a short input's hash under one seed can be another's under another. */
    const uint64_t words[] = {XXH3_64bits(input->data, (size_t)type_bytes(&input->type)),
                              term.seed};
    return term.factor * XXH3_64bits(words, sizeof words);
}
