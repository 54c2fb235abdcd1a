#include "service/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "base/files/descriptor.h"
#include "base/text.h"

static void free_addresses(void *addresses) { freeaddrinfo(addresses); }

/* Of a name's addresses the first for IPv4, which is what most clients try for "localhost". */
static Status resolve(Arena *a, const char *host, const char *port, const struct addrinfo **out) {
    struct addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM}, *all = NULL;
    int cause = getaddrinfo(host, port, &hints, &all);
    if (cause) return REFUSE(a->cx, NO_LOC, "--host %s: %s", host, gai_strerror(cause));
    arena_defer(a, free_addresses, all);
    for (*out = all; *out && (*out)->ai_family != AF_INET;) *out = (*out)->ai_next;
    if (!*out) *out = all;
    return STATUS_OK;
}

Status listener_open(Arena *a, const char *host, const char *port, bool guarded, Listener **out) {
    if (port[strspn(port, "0123456789")] || strtoul(port, NULL, 10) > UINT16_MAX)
        return FAIL(a->cx, STATUS_USAGE, NO_LOC, "--port %s: expected a number from 0 to 65535",
                    port);
    const struct addrinfo *address = NULL;
    TRY(resolve(a, host, port, &address));
    char number[NI_MAXHOST] = "", service[NI_MAXSERV] = "";
    getnameinfo(address->ai_addr, address->ai_addrlen, number, sizeof number, NULL, 0,
                NI_NUMERICHOST);
    if (!guarded && !same_text(number, "127.0.0.1") && !same_text(number, "::1"))
        return FAIL(a->cx, STATUS_USAGE, NO_LOC,
                    "--host %s may be reached by others, so it needs a bearer token; give one with "
                    "--token-file FILE",
                    host);

    Listener *l = *out = NEW(a, Listener);
    l->socket = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int cause = errno;
    arena_defer(a, close_once, &l->socket);
    struct sockaddr_storage bound;
    socklen_t length = sizeof bound;
    if (l->socket < 0 || setsockopt(l->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(l->socket, address->ai_addr, address->ai_addrlen) || listen(l->socket, SOMAXCONN) ||
        getsockname(l->socket, (struct sockaddr *)&bound, &length))
        return REFUSE(a->cx, NO_LOC, "cannot listen on %s, port %s: %s; choose another with --%s",
                      host, port, strerror(l->socket < 0 ? cause : errno),
                      errno == EADDRINUSE || errno == EACCES ? "port" : "host");
    getnameinfo((struct sockaddr *)&bound, length, NULL, 0, service, sizeof service,
                NI_NUMERICSERV);
    l->url = arena_printf(a, address->ai_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s",
                          number, service);
    return STATUS_OK;
}
