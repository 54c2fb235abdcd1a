/* What the process that compiles an upload can still do, whatever the readers allow. */
#include <errno.h>
#include <fcntl.h>
#include <linux/landlock.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/unit.h"

#include "base/files/private_folder.h"
#include "service/lower.h"

typedef bool Attempt(const char *other_folder);

/* Confinement is for good, so each attempt has a process of its own. */
static bool succeeds_confined(Ctx *cx, Attempt *attempt) {
    const char *own = make_private_folder(&cx->arena, "meshc-test");
    const char *other = make_private_folder(&cx->arena, "meshc-test");
    assert_true(own && other);
    pid_t pid = fork();
    if (pid == 0) _exit(confine_to(cx, own) != STATUS_OK ? 2 : attempt(other));
    int status = 0;
    assert_int_equal(waitpid(pid, &status, 0), pid);
    assert_true(WIFEXITED(status) && WEXITSTATUS(status) < 2);
    return WEXITSTATUS(status);
}

static bool write_own_file(const char *other_folder) {
    (void)other_folder;
    return creat("result", 0600) >= 0;
}

static bool read_elsewhere(const char *other_folder) { return open(other_folder, O_RDONLY) >= 0; }

static bool write_elsewhere(const char *other_folder) {
    return chdir(other_folder) == 0 && write_own_file(other_folder);
}

static void only_its_own_folder_is_open(void **state) {
    assert_true(succeeds_confined(*state, write_own_file));
    if (syscall(SYS_landlock_create_ruleset, NULL, 0, LANDLOCK_CREATE_RULESET_VERSION) < 0) skip();
    assert_false(succeeds_confined(*state, read_elsewhere));
    assert_false(succeeds_confined(*state, write_elsewhere));
}

static bool can_map(int64_t bytes) {
    return mmap(NULL, (size_t)bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
}

static bool meet_the_limits(const char *other_folder) {
    (void)other_folder;
    signal(SIGXFSZ, SIG_IGN);
    int file = creat("result", 0600);
    return !can_map(2 * MAX_LOWERING_MEMORY) && can_map(MAX_LOWERING_MEMORY / 2) &&
           ftruncate(file, MAX_LOWERED_BYTES) == 0 && ftruncate(file, MAX_LOWERED_BYTES + 1) != 0 &&
           errno == EFBIG;
}

static void memory_and_the_result_are_limited(void **state) {
    assert_true(succeeds_confined(*state, meet_the_limits));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(only_its_own_folder_is_open),
        CONTEXT_TEST(memory_and_the_result_are_limited),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
