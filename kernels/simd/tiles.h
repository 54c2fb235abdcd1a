/* Sets a thread's AMX tiles to 16 rows of 64 bytes, and back. Another library in the process may
 * set its own shapes only once for each thread, so they must be kept. */
#pragma once

#include <stdint.h>

typedef struct {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileShapes;

/* gcc's intrinsics for these instructions declare only the first 8 bytes. */
static inline void tiles_enter(TileShapes *before) {
    static const TileShapes shapes = {.palette = 1,
                                      .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                      .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("sttilecfg %0" : "=m"(*before));
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

static inline void tiles_leave(const TileShapes *before) {
    if (before->palette)
        __asm__ volatile("ldtilecfg %0" : : "m"(*before));
    else
        __asm__ volatile("tilerelease");
}
