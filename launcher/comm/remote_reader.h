/* Rank 0 reads its files for the ranks that have no matching copy, and sends just what they ask.
 * Likewise it writes for those that cannot. */
#pragma once

#include "base/files/data_file.h"
#include "launcher/comm/world.h"

enum { MAX_PIECE_BYTES = 4 << 20 };

RemoteReader *remote_reader_new(Arena *a);

/* On rank 0. Lets the other ranks read the file until `a` ends, and returns its index. */
int64_t remote_reader_offer(Arena *a, const World *w, DataFile *original);

/* Not on rank 0. From now on, a read of `copy` that fails is done by rank 0 instead, from its file
 * with that index. Such a read is for the thread that calls MPI, and for a time when rank
 * 0 will next wait in a collective call of world.h. */
void remote_reader_attach(const World *w, DataFile *copy, int64_t index);

/* On rank 0. Reads at most 4 MiB for the rank `asker`, and trusts neither `index` nor `runs`. */
Status remote_reader_read(Ctx *cx, const RemoteReader *s, int64_t index, Extents runs, int asker,
                          void *to);

/* A file that the other ranks may write, up to `size`. In `data` the runs follow each other. */
typedef struct {
    int64_t size;
    Status (*write)(void *user, Extents runs, const void *data);
    void *user;
} Sink;

/* On rank 0. Takes their writes until `a` ends, and returns its index. */
int64_t remote_reader_accept(Arena *a, const World *w, Sink sink);

/* Not on rank 0, and at such times as a read. Has it write at most MAX_PIECE_BYTES. */
Status remote_write(Ctx *cx, const World *w, int64_t index, Extents runs, const void *data);

/* On rank 0. Does that for the rank `asker`, and trusts neither `index` nor `runs`. */
Status remote_reader_write(Ctx *cx, const RemoteReader *s, int64_t index, Extents runs, int asker,
                           const void *data);

/* On rank 0. Answers one request, if there is one. Fails only if the world is lost. */
Status remote_reader_serve(Ctx *cx, const World *w, bool *served);
