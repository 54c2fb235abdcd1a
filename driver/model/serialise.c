/* A serialised module is a row of items, each a length and then its bytes, both padded to
 * ITEM_ALIGNMENT: the module in its binary form, and then one record per place that holds tensors.
 */
#include "driver/model/serialise.h"

#include "base/arena_blocks.h"
#include "ir/binary.h"
#include "launcher/comm/remote_reader.h"
#include "ops/registry.h"

enum { ITEM_ALIGNMENT = 16, INLINE_BYTES = 256 };

typedef struct {
    const void *data;
    size_t bytes;
} Bytes;

/* A file's record goes on with its path and its checksums; that of memory, with the bytes,
 * unless they are lent. */
typedef struct {
    int64_t is_file, is_lent;
    int64_t index; /* For remote_reader_attach. */
    int64_t size, checked_from, chunk_bytes;
    Stamp stamp;
} Place;

typedef struct {
    Arena *arena, *lasting;
    const World *world;
    VEC(Bytes) items;
    BlockList fleeting;    /* What lies elsewhere outlives the copy. */
    Map numbers;           /* Of places, by the address of their file or memory. */
    VEC(Tensor) originals; /* By place. */
    Status status;
} Packer;

static void add_item(Packer *p, const void *data, size_t bytes) {
    PUSH(p->arena, &p->items, (Bytes){data, bytes});
}

static void add_string(Packer *p, const char *text) { add_item(p, text, strlen(text) + 1); }

static void add_place(Packer *p, const Tensor *t) {
    DataFile *f = t->file;
    Place *place = NEW(p->arena, Place);
    add_item(p, place, sizeof *place);
    PUSH(p->lasting, &p->originals, *t);
    if (!f) {
        place->is_lent = p->world->size == 1 && !blocks_hold(p->fleeting, t->data);
        if (!place->is_lent) add_item(p, t->data, (size_t)type_bytes(&t->type));
        return;
    }
    if (p->status == STATUS_OK && p->world->size > 1) p->status = data_file_hold(f);
    /* File stamps differ between hosts, so only checksums can show that a copy is stale. */
    if (p->status == STATUS_OK && p->world->several_hosts) p->status = data_file_add_checksums(f);
    *place = (Place){.is_file = true,
                     .index = p->world->reader ? remote_reader_offer(p->lasting, p->world, f) : -1,
                     .size = f->size,
                     .checked_from = f->checked_from,
                     .chunk_bytes = f->chunk_bytes,
                     .stamp = f->stamp};
    int64_t n_checksums = f->checksums ? ceil_div(f->size - f->checked_from, f->chunk_bytes) : 0;
    add_string(p, f->path);
    add_item(p, f->checksums, (size_t)n_checksums * sizeof *f->checksums);
}

static int find_place(void *packer, const Tensor *t) {
    Packer *p = packer;
    int64_t bytes = type_bytes(&t->type);
    if (!t->file && bytes <= INLINE_BYTES) return -1;
    const int64_t key[] = {(intptr_t)t->file, (intptr_t)t->data, t->file ? 0 : bytes};
    void **number = map_slot(p->arena, &p->numbers, key, sizeof key);
    if (!*number) {
        *number = COPY_ARRAY(p->arena, int, &p->originals.n, 1);
        add_place(p, t);
    }
    return *(const int *)*number;
}

static size_t padded_size(Bytes item) {
    return ITEM_ALIGNMENT + (size_t)round_up((int64_t)item.bytes, ITEM_ALIGNMENT);
}

Status module_serialise(Arena *a, const World *w, const Module *m, SerialisedModule *out) {
    Packer p = {.arena = arena_child(a), .lasting = a, .world = w};
    if (w->size == 1) arena_list_blocks(p.arena, &m->cx->arena, &p.fleeting);
    add_item(&p, NULL, 0);
    Text binary = {.arena = p.arena};
    ir_write_binary(m, find_place, &p, &binary);
    p.items.at[0] = (Bytes){binary.data, binary.length};

    size_t bytes = 0;
    for (int i = 0; i < p.items.n; i++) bytes += padded_size(p.items.at[i]);
    char *data = NEW_ARRAY(a, char, bytes), *next = data;
    for (int i = 0; i < p.items.n; i++) {
        Bytes item = p.items.at[i];
        memcpy(next, &item.bytes, sizeof item.bytes);
        if (item.bytes) memcpy(next + ITEM_ALIGNMENT, item.data, item.bytes);
        next += padded_size(item);
    }
    arena_reset(p.arena);
    *out = (SerialisedModule){.data = data, .bytes = bytes, .originals = p.originals.at};
    return p.status;
}

/* ---- Reading, which checks every length and index, since the bytes come from another rank */

typedef struct {
    Tensor tensor; /* Only `file` or `data` is set. */
    size_t bytes;  /* Of the data. */
} Source;

typedef struct {
    Ctx *cx;
    Bytes rest;
    VEC(Source) places;
} Reader;

static Status refuse_damaged(const Reader *r) {
    return FAIL(r->cx, STATUS_FAILED, NO_LOC, "the program that rank 0 sent is damaged");
}

static Status take_item(Reader *r, Bytes *item) {
    if (r->rest.bytes < ITEM_ALIGNMENT) return refuse_damaged(r);
    item->data = (const char *)r->rest.data + ITEM_ALIGNMENT;
    memcpy(&item->bytes, r->rest.data, sizeof item->bytes);
    if (item->bytes > r->rest.bytes || padded_size(*item) > r->rest.bytes) return refuse_damaged(r);
    r->rest.data = (const char *)r->rest.data + padded_size(*item);
    r->rest.bytes -= padded_size(*item);
    return STATUS_OK;
}

static Status take_string(Reader *r, Bytes *item) {
    TRY(take_item(r, item));
    const char *text = item->data;
    return item->bytes && !text[item->bytes - 1] ? STATUS_OK : refuse_damaged(r);
}

static bool checksums_cover(const Place *place, size_t bytes) {
    int64_t covered = place->size - place->checked_from;
    return place->chunk_bytes > 0 && place->chunk_bytes <= INT32_MAX &&
           (size_t)ceil_div(covered, place->chunk_bytes) == bytes / sizeof(uint64_t);
}

static Status take_place(Reader *r, const World *w, const Tensor *originals, Source *out) {
    Bytes record = {0}, item = {0}, checksums = {0};
    TRY(take_item(r, &record));
    if (record.bytes != sizeof(Place)) return refuse_damaged(r);
    const Place *place = record.data;
    if (place->is_lent) {
        if (w->size > 1) return refuse_damaged(r);
        const Tensor *lent = &originals[r->places.n];
        *out = (Source){{.data = lent->data}, (size_t)type_bytes(&lent->type)};
        return STATUS_OK;
    }
    if (!place->is_file) {
        TRY(take_item(r, &item));
        *out = (Source){{.data = (void *)item.data}, item.bytes};
        return STATUS_OK;
    }
    TRY(take_string(r, &item));
    TRY(take_item(r, &checksums));
    if (place->checked_from < 0 || place->checked_from > place->size ||
        place->size > INT64_MAX / 2 ||
        (checksums.bytes && !checksums_cover(place, checksums.bytes)))
        return refuse_damaged(r);
    if (w->rank == 0) {
        out->tensor.file = originals[r->places.n].file;
        return STATUS_OK;
    }
    DataFile *f = out->tensor.file = data_file_refer(&r->cx->arena, item.data, place->size);
    f->checksums = checksums.bytes ? checksums.data : NULL;
    f->reopens = true; /* A session keeps more programs than files may be open. */
    f->checked_from = place->checked_from;
    f->chunk_bytes = place->chunk_bytes;
    f->stamp = place->stamp;
    remote_reader_attach(w, f, place->index);
    return STATUS_OK;
}

static bool open_place(void *reader, int index, Tensor *tensor) {
    const Reader *r = reader;
    if (index >= r->places.n) return false;
    const Source *place = &r->places.at[index];
    tensor->file = place->tensor.file;
    tensor->data = place->tensor.data;
    return tensor->file || (size_t)type_bytes(&tensor->type) <= place->bytes;
}

Status module_deserialise(Ctx *cx, const World *w, SerialisedModule serialised, Module **out) {
    Reader r = {cx, {serialised.data, serialised.bytes}};
    Bytes binary = {0};
    TRY(take_item(&r, &binary));
    while (r.rest.bytes) {
        Source place = {0};
        TRY(take_place(&r, w, serialised.originals, &place));
        PUSH(&cx->arena, &r.places, place);
    }
    *out = ir_read_binary(cx, all_ops(), binary.data, binary.bytes, open_place, &r);
    return *out ? STATUS_OK : refuse_damaged(&r);
}
