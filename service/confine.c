#include <errno.h>
#include <fcntl.h>
#include <linux/landlock.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/files/data_file.h"
#include "service/lower.h"

static void limit(int resource, int64_t most) {
    struct rlimit now;
    if (getrlimit(resource, &now) == 0 && now.rlim_cur > (rlim_t)most)
        setrlimit(resource, &(struct rlimit){(rlim_t)most, (rlim_t)most});
}

static bool allow(int rules, const char *path, uint64_t access) {
    struct landlock_path_beneath_attr rule = {access, open(path, O_PATH | O_CLOEXEC)};
    if (rule.parent_fd < 0) return false;
    bool added = syscall(SYS_landlock_add_rule, rules, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) == 0;
    close(rule.parent_fd);
    return added;
}

/* The readers refuse paths that leave a model's folder. This holds even if one has a fault. */
static void shut_out_other_files(void) {
    const uint64_t all = 2 * LANDLOCK_ACCESS_FS_MAKE_SYM - 1;
    const uint64_t reading = LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR;
    const uint64_t writing = LANDLOCK_ACCESS_FS_WRITE_FILE | LANDLOCK_ACCESS_FS_MAKE_REG |
                             LANDLOCK_ACCESS_FS_REMOVE_FILE;
    int rules = (int)syscall(SYS_landlock_create_ruleset, &all, sizeof all, 0);
    if (rules < 0) return;
    allow(rules, "/proc/self", reading); /* For sanitizers. */
    if (allow(rules, ".", reading | writing) && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0)
        syscall(SYS_landlock_restrict_self, rules, 0);
    close(rules);
}

Status confine_to(Ctx *cx, const char *folder) {
    if (chdir(folder) != 0)
        return FAIL(cx, STATUS_FAILED, NO_LOC, "cannot enter the upload: %s", strerror(errno));
    char *pages = NULL;
    size_t length = 0;
    TRY(read_whole_file(&cx->arena, "/proc/self/statm", 1 << 10, &pages, &length));
    limit(RLIMIT_AS, strtoll(pages, NULL, 10) * sysconf(_SC_PAGESIZE) + MAX_LOWERING_MEMORY);
    limit(RLIMIT_FSIZE, MAX_LOWERED_BYTES);
    limit(RLIMIT_CORE, 0);
    setpriority(PRIO_PROCESS, 0, 10); /* Inference comes first. */
    shut_out_other_files();
    return STATUS_OK;
}
