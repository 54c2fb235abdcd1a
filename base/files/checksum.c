#include "base/files/checksum.h"

#include <string.h>
#include <xxhash.h>

#include "base/random.h"

__extension__ typedef unsigned __int128 Wide;

enum { WORD = sizeof(uint64_t), READ_BYTES = 256 << 10 };

static void add_wide(Checksum *sum, Wide term) {
    term += (Wide)sum->high << 64 | sum->low;
    *sum = (Checksum){.low = (uint64_t)term, .high = (uint64_t)(term >> 64)};
}

void checksum_join(Checksum *sum, Checksum other) {
    add_wide(sum, (Wide)other.high << 64 | other.low);
}

/* Of bytes that lie within one word. */
static Wide term_of(uint64_t key, int64_t position, const char *data, int64_t bytes) {
    uint64_t word = 0;
    memcpy(&word, data, (size_t)bytes);
    return (Wide)(word << position % WORD * 8) * random_at(key, (uint64_t)position / WORD);
}

static Wide sum_of_run(uint64_t key, int64_t position, const char *data, int64_t bytes) {
    int64_t done = min_i64(bytes, WORD - position % WORD);
    Wide sum = term_of(key, position, data, done);
    for (uint64_t word, i = (uint64_t)(position + done) / WORD; done + WORD <= bytes;
         done += WORD) {
        memcpy(&word, data + done, WORD);
        sum += (Wide)word * random_at(key, i++);
    }
    return done < bytes ? sum + term_of(key, position + done, data + done, bytes - done) : sum;
}

void checksum_add(Checksum *sum, int stream, Extents runs, const void *data) {
    const uint64_t key = random_at(0, (uint64_t)stream);
    for (int64_t i = 0; runs.bytes && i < runs.count; i++)
        add_wide(sum, sum_of_run(key, runs.offset + i * runs.stride,
                                 (const char *)data + i * runs.bytes, runs.bytes));
}

Status checksum_add_file(Checksum *sum, int stream, Extents runs, DataFile *file, int64_t start) {
    if (runs.bytes == 0) return STATUS_OK;
    Arena brief = {.cx = file->arena->cx};
    char *buffer = arena_try_bulk(&brief, READ_BYTES);
    Status status = buffer ? STATUS_OK : FAIL(brief.cx, STATUS_FAILED, NO_LOC, "out of memory");
    const int64_t together = max_i64(READ_BYTES / runs.bytes, 1);
    for (int64_t i = 0; i < runs.count; i += together)
        for (int64_t at = 0; status == STATUS_OK && at < runs.bytes; at += READ_BYTES) {
            Extents piece = {.offset = start + runs.offset + i * runs.stride + at,
                             .bytes = min_i64(runs.bytes - at, READ_BYTES),
                             .count = min_i64(runs.count - i, together),
                             .stride = runs.stride};
            status = data_file_read_extents(file, piece, buffer, piece.bytes);
            piece.offset -= start;
            if (status == STATUS_OK) checksum_add(sum, stream, piece, buffer);
        }
    arena_reset(&brief);
    return status;
}

uint64_t checksum_hash(Checksum sum, uint64_t seed) {
    return XXH3_64bits_withSeed(&sum, sizeof sum, seed);
}
