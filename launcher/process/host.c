#include "launcher/process/host.h"

#include <ifaddrs.h>
#include <limits.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/text.h"

cpu_set_t host_affinity(pid_t process) {
    cpu_set_t set;
    if (sched_getaffinity(process, sizeof set, &set) != 0) CPU_ZERO(&set);
    return set;
}

/* The start of a small system file; empty if there is none. */
static char *system_file(Arena *a, const char *folder, const char *name) {
    enum { BYTES = 4096 };
    char *text = NEW_ARRAY(a, char, BYTES);
    FILE *file = fopen(arena_printf(a, "%s/%s", folder, name), "re");
    if (!file) return text;
    text[fread(text, 1, BYTES - 1, file)] = '\0';
    fclose(file);
    return text;
}

/* The folders of our cgroups and of all their ancestors, any of which may set a limit. */
static StringVec cgroup_folders(Arena *a) {
    StringVec folders = {0};
    char *lines = system_file(a, "/proc/self", "cgroup");
    for (char *line; (line = strsep(&lines, "\n"));) {
        /* "id:controllers:path". The one hierarchy of version 2 names no controller. */
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (!line || (*controllers && !strstr(controllers, "cpu") && !strstr(controllers, "mem")))
            continue;
        for (char *end = line + strlen(line); end; end = strrchr(line, '/')) {
            *end = '\0';
            PUSH(a, &folders, arena_printf(a, "/sys/fs/cgroup/%s%s", controllers, line));
        }
    }
    return folders;
}

int host_core_quota(Arena *a) {
    int64_t quota = INT_MAX;
    StringVec folders = cgroup_folders(a);
    for (int i = 0; i < folders.n; i++) {
        char *text = system_file(a, folders.at[i], "cpu.max");
        if (!*text)
            text = arena_printf(a, "%s %s", system_file(a, folders.at[i], "cpu.cfs_quota_us"),
                                system_file(a, folders.at[i], "cpu.cfs_period_us"));
        int64_t granted = strtoll(text, &text, 10), period = strtoll(text, NULL, 10);
        if (granted > 0 && period > 0) quota = min_i64(quota, ceil_div(granted, period));
    }
    return (int)quota;
}

int64_t host_memory(Arena *a) {
    static const char *const limits[] = {"memory.max", "memory.limit_in_bytes"};
    int64_t bytes = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    StringVec folders = cgroup_folders(a);
    for (int i = 0; i < folders.n; i++)
        for (int k = 0; k < COUNT_OF(limits); k++) {
            int64_t limit = strtoll(system_file(a, folders.at[i], limits[k]), NULL, 10);
            if (limit > 0) bytes = min_i64(bytes, limit);
        }
    return bytes;
}

static bool same_address(const struct sockaddr *a, const struct sockaddr *b) {
    if (!b || a->sa_family != b->sa_family) return false;
    if (a->sa_family == AF_INET)
        return ((const struct sockaddr_in *)(const void *)a)->sin_addr.s_addr ==
               ((const struct sockaddr_in *)(const void *)b)->sin_addr.s_addr;
    return a->sa_family == AF_INET6 &&
           memcmp(&((const struct sockaddr_in6 *)(const void *)a)->sin6_addr,
                  &((const struct sockaddr_in6 *)(const void *)b)->sin6_addr,
                  sizeof(struct in6_addr)) == 0;
}

bool host_is_ours(const char *name) {
    char own[HOST_NAME_MAX + 1] = "";
    gethostname(own, HOST_NAME_MAX);
    if (same_text(name, own)) return true;
    struct addrinfo *addresses = NULL;
    struct ifaddrs *interfaces = NULL;
    bool is_ours = false;
    if (getaddrinfo(name, NULL, NULL, &addresses) != 0) return false;
    if (getifaddrs(&interfaces) == 0) {
        for (const struct addrinfo *a = addresses; a; a = a->ai_next)
            for (const struct ifaddrs *i = interfaces; i; i = i->ifa_next)
                is_ours |= same_address(a->ai_addr, i->ifa_addr);
        freeifaddrs(interfaces);
    }
    freeaddrinfo(addresses);
    return is_ours;
}

int host_variable(const char *name) {
    const char *text = getenv(name);
    if (!text) return -1;
    char *end;
    long long number = strtoll(text, &end, 10);
    return end != text && number >= 0 && number <= INT_MAX ? (int)number : -1;
}
