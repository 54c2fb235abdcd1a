/* A checksum that is a sum over a file's bytes. So ranks that each hold some of them, in any order
 * and in runs of any length, can add up their own parts.
 *
 * The bytes are taken as little-endian words of 8, the last filled up with zeros. Word i is
 * multiplied by random_at(random_at(0, stream), i), and the products are summed modulo 2^128. Files
 * keep such sums, so that may not change. */
#pragma once

#include "base/files/data_file.h"

typedef struct {
    uint64_t low, high;
} Checksum;

void checksum_join(Checksum *sum, Checksum other);

/* Adds the bytes at `runs` of the stream with that number. In `data` they follow each other. */
void checksum_add(Checksum *sum, int stream, Extents runs, const void *data);

/* The same for bytes that are read from a file, in which the stream begins at `start`. */
Status checksum_add_file(Checksum *sum, int stream, Extents runs, DataFile *file, int64_t start);

/* What a file keeps of it: XXH3 of `low` and `high`. */
uint64_t checksum_hash(Checksum sum, uint64_t seed);
