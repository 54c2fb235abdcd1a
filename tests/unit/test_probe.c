/* From what ranks have measured to the configuration that `meshc probe` writes. */
#include "tests/unit/unit.h"

#include <math.h>
#include <string.h>

#include "driver/probe/probe.h"
#include "formats/mesh_config.h"

enum { HOSTS = 6, RANKS_EACH = 4, RANKS = HOSTS * RANKS_EACH };

/* Like hosts, whose figures are up to 5% off. */
static void measure(uint64_t seed, RankFigures *ranks) {
    const Costs truth = {.gflops = 100,
                         .int8_gflops = 800,
                         .quantised_gflops = 500,
                         .memory_gbps = 10,
                         .cache_gbps = 30,
                         .host_latency_us = 1,
                         .host_gbps = 5,
                         .network_latency_us = 30,
                         .network_gbps = 1};
    for (int rank = 0; rank < RANKS; rank++) {
        Costs *c = &ranks[rank].costs;
#define DISTURB(field) c->field = truth.field * (1 + 0.05 * random_float(&seed));
        EACH_COST(DISTURB)
#undef DISTURB
        if (rank % RANKS_EACH) c->network_gbps = c->network_latency_us = 0;
        ranks[rank].slowest_gbps = c->network_gbps;
        ranks[rank].slowest_peer = rank ? 0 : RANKS_EACH;
    }
}

static void count_notice(void *count, const char *text) {
    assert_non_null(strstr(text, "ranks 8 and 0"));
    ++*(int *)count;
}

static const MeshConfig *written(Ctx *cx, const RankFigures *ranks, int expected_notices) {
    MeshConfig found = {0}, *read = NULL;
    int notices = 0;
    const RankSite site = {.threads = 3, .host_name = "any\n} \xe9\x01 bytes"};
    for (int rank = 0; rank < RANKS; rank++)
        config_add_rank(&cx->arena, &found, rank / RANKS_EACH, site);
    cx->on_notice = count_notice, cx->user = &notices;
    const char *text = probe_config_text(&cx->arena, &found, ranks);
    cx->on_notice = NULL, cx->user = NULL;
    assert_int_equal(notices, expected_notices);
    assert_non_null(strstr(text, "\\x01 bytes\nhost {"));
    assert_ok(cx, mesh_config_parse(cx, "probed", text, strlen(text), &read));
    return read;
}

static void assert_near(double actual, double expected) {
    if (fabs(actual / expected - 1) > 0.06) fail_msg("%g is not near %g", actual, expected);
}

static void test_noise_sets_no_rank_apart(void **state) {
    for (uint64_t seed = 0; seed < 50; seed++) {
        RankFigures ranks[RANKS];
        measure(seed, ranks);
        ranks[seed % RANKS].costs.memory_gbps /= 3; /* Its neighbours outvote it. */
        const MeshConfig *c = written(*state, ranks, 0);
        assert_near(c->costs.gflops, 100);
        assert_near(c->costs.network_gbps, 1);
        for (int rank = 0; rank < RANKS; rank++) {
            assert_true(costs_equal(config_rank_costs(c, rank), c->costs));
            assert_int_equal(config_host(c, rank), rank / RANKS_EACH);
            assert_int_equal(config_site(c, rank)->threads, 3);
        }
    }
}

static void test_slow_hosts_ranks_and_links_keep_their_figures(void **state) {
    for (uint64_t seed = 0; seed < 50; seed++) {
        RankFigures ranks[RANKS];
        measure(seed, ranks);
        for (int rank = 0; rank < 2 * RANKS_EACH; rank++) ranks[rank].costs.gflops *= 0.7;
        ranks[13].costs.gflops /= 2, ranks[13].costs.memory_gbps /= 2;
        ranks[20].slowest_gbps = ranks[20].costs.network_gbps /= 10;
        const MeshConfig *c = written(*state, ranks, 0);
        for (int rank = 0; rank < RANKS; rank++) {
            const Costs own = config_rank_costs(c, rank);
            assert_near(own.gflops, rank < 2 * RANKS_EACH ? 70 : rank == 13 ? 50 : 100);
            assert_near(own.memory_gbps, rank == 13 ? 5 : 10);
            assert_near(own.network_gbps, rank >= 20 ? 0.1 : 1);
            assert_int_equal(config_host(c, rank), rank / RANKS_EACH);
        }
        assert_true(costs_equal(config_rank_costs(c, 0), config_rank_costs(c, RANKS_EACH)));
    }
}

static void test_a_slow_pair_of_fast_hosts_gets_a_notice(void **state) {
    RankFigures ranks[RANKS];
    measure(0, ranks);
    ranks[8].slowest_gbps = 0.1;
    assert_near(config_rank_costs(written(*state, ranks, 1), 8).network_gbps, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        CONTEXT_TEST(test_noise_sets_no_rank_apart),
        CONTEXT_TEST(test_slow_hosts_ranks_and_links_keep_their_figures),
        CONTEXT_TEST(test_a_slow_pair_of_fast_hosts_gets_a_notice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
