#include "base/local_socket.h"

#include <inttypes.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/clock.h"
#include "base/files/descriptor.h"

const char *local_socket_name(Arena *a) {
    uint64_t unique = (uint64_t)(clock_ms() * 1e6);
    if (getrandom(&unique, sizeof unique, GRND_NONBLOCK) < 0) unique ^= (uintptr_t)a;
    return arena_printf(a, "meshc-%d-%" PRIx64, (int)getpid(), unique);
}

static socklen_t address_of(const char *name, struct sockaddr_un *out) {
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    size_t length = strnlen(name, sizeof out->sun_path - 1);
    memcpy(out->sun_path + 1, name, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

static int if_peer_is_us(int fd) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (fd >= 0 &&
        (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid()))
        close_once(&fd);
    return fd;
}

Status local_listen(Ctx *cx, const char *name, int *listener) {
    struct sockaddr_un address;
    socklen_t length = address_of(name, &address);
    *listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (*listener >= 0 && bind(*listener, (struct sockaddr *)&address, length) == 0 &&
        listen(*listener, SOMAXCONN) == 0)
        return STATUS_OK;
    const int cause = errno;
    close_once(listener);
    return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot make a socket: %s", strerror(cause));
}

int local_accept(int listener) {
    return if_peer_is_us(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
}

int local_connect(const char *name) {
    struct sockaddr_un address;
    socklen_t length = address_of(name, &address);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, length) != 0) close_once(&fd);
    return if_peer_is_us(fd);
}
