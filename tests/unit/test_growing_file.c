/* The C library's background sync is replaced here by one that ends as each test says. */
#include <aio.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "base/files/growing_file.h"
#include "tests/unit/unit.h"

enum { PIECE = 2 << 20 };

static int outcome, n_started;

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
int aio_fsync(int operation, struct aiocb *request) {
    (void)operation, (void)request;
    n_started++;
    return 0;
}

int aio_error(const struct aiocb *request) {
    (void)request;
    return outcome;
}

ssize_t aio_return(struct aiocb *request) {
    (void)request;
    return outcome ? -1 : 0;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static void a_failure_in_the_background_is_reported(void **state) {
    Ctx *cx = *state;
    const char *piece = NEW_ARRAY(&cx->arena, char, PIECE);
    GrowingFile *f;
    assert_ok(cx, growing_file_open(&cx->arena, "growing_file.part", 0, &f));
    assert_int_equal(remove("growing_file.part"), 0);

    outcome = EINPROGRESS;
    for (int i = 0; i < 3; i++) assert_ok(cx, growing_file_append(f, piece, PIECE));
    outcome = EIO;
    assert_int_equal(n_started, 1);
    assert_int_equal(growing_file_sync(f), STATUS_FAILED);
    assert_non_null(strstr(cx->message, strerror(EIO)));

    assert_ok(cx, growing_file_append(f, piece, PIECE));
    assert_int_equal(growing_file_append(f, piece, PIECE), STATUS_FAILED);
}

int main(void) {
    const struct CMUnitTest tests[] = {CONTEXT_TEST(a_failure_in_the_background_is_reported)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
