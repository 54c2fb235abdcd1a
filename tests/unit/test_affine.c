#include "lowering/decoder/affine.h"
#include "tests/unit/unit.h"

enum { N_USED = 4, BOUND = 3, SIDE = 2 * BOUND + 1, MOST_ROWS = 5, TRIALS = 3000 };

static const int USED[N_USED] = {VAR_INDEX, VAR_INDEX + 1, VAR_TOKENS, VAR_PAST};

static int64_t between(uint64_t *seed, int64_t least, int64_t most) {
    return least + random_below(seed, most - least + 1);
}

static bool has_solution(const Affine *rows, int n) {
    for (int point = 0; point < SIDE * SIDE * SIDE * SIDE; point++) {
        bool holds = true;
        for (int i = 0; holds && i < n; i++) {
            int64_t sum = rows[i].constant;
            for (int k = 0, rest = point; k < N_USED; k++, rest /= SIDE)
                sum += rows[i].of[USED[k]] * (rest % SIDE - BOUND);
            holds = sum >= 0;
        }
        if (holds) return true;
    }
    return false;
}

/* It may miss that no integers fit, but never denies those that do. */
static void elimination_agrees_with_trying_every_point(void **state) {
    (void)state;
    Affine box[2 * N_USED], rows[MOST_ROWS];
    for (int k = 0; k < 2 * N_USED; k++)
        box[k] = affine_add(affine_constant(BOUND), k % 2 ? 1 : -1, affine_variable(USED[k / 2]));
    uint64_t seed = 1;
    int n_empty = 0, n_proved = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        const int n = (int)between(&seed, 1, MOST_ROWS);
        for (int i = 0; i < n; i++) {
            rows[i] = affine_constant(between(&seed, -8, 3));
            for (int k = 0; k < N_USED; k++) rows[i].of[USED[k]] = between(&seed, -2, 2);
        }
        const Inequalities lists[] = {{.at = rows, .n = n}, {.at = box, .n = COUNT_OF(box)}};
        const bool may = may_hold(lists, COUNT_OF(lists)), does = has_solution(rows, n);
        assert_true(may || !does);
        n_empty += !does;
        n_proved += !may;
    }
    assert_in_range(n_empty, TRIALS / 10, TRIALS);
    assert_in_range(n_proved, n_empty * 8 / 10, n_empty);
}

static void what_overflows_or_is_not_affine_is_unknown(void **state) {
    (void)state;
    const Affine tokens = affine_variable(VAR_TOKENS), past = affine_variable(VAR_PAST);
    assert_true(affine_plus(affine_constant(INT64_MAX), 1).is_unknown);
    assert_true(affine_times(tokens, past).is_unknown);
    assert_true(affine_over(affine_plus(past, 2), 2).is_unknown);
    const Affine flat = affine_times(affine_variable(VAR_INDEX), affine_plus(past, 5));
    const Affine third[MAX_FIELD_RANK] = {affine_constant(3)};
    assert_true(
        affine_equal(affine_substitute(flat, third), affine_add(affine_constant(15), 3, past)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(elimination_agrees_with_trying_every_point),
        cmocka_unit_test(what_overflows_or_is_not_affine_is_unknown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
