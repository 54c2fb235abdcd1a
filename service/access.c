/* python/meshc/_text/access.py has the same rules, and those of listener.c, for `--api openai`.
 * FROM_PAGES and OWN_HOSTS in tests/python/support/services.py test both services. */
#include "service/access.h"

#include "base/text.h"
#include "service/token.h"

bool access_is_authorised(const Access *access, const Exchange *x) {
    return !access->token || token_is_presented(access->token, exchange_header(x, "Authorization"));
}

/* A page can make its own name lead to this host, but cannot change the name that it asks for.
 * Any port will do, since a tunnel has its own. */
static bool names_this_host(const Access *access, const char *host) {
    const char *const names[] = {"localhost", "127.0.0.1", "[::1]", access->host};
    for (int i = 0; i < COUNT_OF(names); i++) {
        if (strncasecmp(host, names[i], strlen(names[i])) != 0) continue;
        const char *rest = host + strlen(names[i]);
        if (!*rest || (*rest == ':' && !rest[1 + strspn(rest + 1, "0123456789")])) return true;
    }
    return false;
}

static bool is_foreign(const Access *access, const Field *header, const char *host) {
    /* With a token, others may know the service by any name, and probe its health. */
    if (strcasecmp(header->name, "Host") == 0)
        return !access->token && !names_this_host(access, header->value);
    if (strcasecmp(header->name, "Origin") == 0) {
        const char *origin = after_prefix(header->value, "http://");
        return !origin || !host || strcasecmp(origin, host) != 0;
    }
    /* Browsers send no Origin for an image or a link. */
    return strcasecmp(header->name, "Sec-Fetch-Site") == 0 && !same_text(header->value, "none") &&
           !same_text(header->value, "same-origin");
}

Status access_check(const Access *access, Exchange *x, bool is_public) {
    bool authorised = access_is_authorised(access, x);
    if (authorised && access->token) return STATUS_OK;
    const char *host = exchange_header(x, "Host");
    for (int i = 0; i < x->headers.n; i++) {
        const Field *header = &x->headers.at[i];
        if (is_foreign(access, header, host))
            return ANSWER_FAILURE(x, HTTP_FORBIDDEN,
                                  "a request with \"%s: %s\" may come from a web page, so it needs "
                                  "a bearer token, which the service takes with --token-file",
                                  header->name, header->value);
    }
    if (authorised || is_public) return STATUS_OK;
    exchange_add_header(x, "WWW-Authenticate", "Bearer");
    return ANSWER_FAILURE(x, HTTP_UNAUTHORIZED,
                          "this service needs its token, as \"Authorization: Bearer TOKEN\"");
}
