/* File descriptors. A negative one is closed. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <unistd.h>

/* Takes an `int *`, so it suits arena_defer. */
static inline void close_once(void *descriptor) {
    int *fd = descriptor;
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

/* False, with errno set, if not all could be written. */
static inline bool write_all(int fd, const void *data, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t put = write(fd, (const char *)data + done, bytes - done);
        if (put < 0 && errno != EINTR) return false;
        if (put > 0) done += (size_t)put;
    }
    return true;
}
