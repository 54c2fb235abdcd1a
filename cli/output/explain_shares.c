#include "cli/output/explain_shares.h"

#include "base/text.h"
#include "cli/output/report.h"

const char *dim_shares_text(Arena *a, const MeshDim *dim) {
    enum { MOST_LISTED = 16 };
    if (!dim->shares) return "";
    Text t = {.arena = a};
    for (int i = 0; i < min_i64(dim->size, MOST_LISTED); i++)
        text_printf(&t, "%s%d", i ? ", " : " shares [", dim->shares[i]);
    text_put(&t, dim->size > MOST_LISTED ? ", ...]" : "]");
    return text_string(&t);
}

static ShareRow row_of(Arena *a, const RankShare *s) {
    return (ShareRow){.first = s,
                      .speed = arena_printf(a, "%.3g%%", 100 * s->speed),
                      .work = arena_printf(a, "%.3g%%", 100 * s->work),
                      .memory_limit =
                          s->memory_limit ? bytes_text(a, (double)s->memory_limit) : "none"};
}

static bool read_alike(ShareRow a, ShareRow b) {
    return same_text(a.speed, b.speed) && same_text(a.work, b.work) &&
           same_text(a.memory_limit, b.memory_limit);
}

ShareRows share_rows(Arena *a, RankShares shares) {
    ShareRows rows = {0};
    for (int rank = 0; rank < shares.n;) {
        ShareRow row = row_of(a, &shares.at[rank]);
        IntVec ranks = {0}, hosts = {0};
        for (; rank < shares.n && read_alike(row, row_of(a, &shares.at[rank])); rank++) {
            const int host = shares.at[rank].host;
            if (hosts.n && host < hosts.at[hosts.n - 1]) break;
            if (!hosts.n || host > hosts.at[hosts.n - 1]) PUSH(a, &hosts, host);
            PUSH(a, &ranks, rank);
        }
        row.ranks = numbers_text(a, ranks);
        row.hosts = numbers_text(a, hosts);
        PUSH(a, &rows, row);
    }
    return rows;
}

const char *fewer_hosts_text(Arena *a, const FewerHosts *f) {
    const char *split = strategy_ranks(f->split) > 1
                            ? arena_printf(a, " under the split %s", strategy_text(a, f->split))
                            : "";
    return arena_printf(a,
                        "Leaving out host%s %s (rank%s %s) would be faster: %.3g ms%s, against "
                        "%.3g ms with all hosts.",
                        plural(f->hosts.n), numbers_text(a, f->hosts), plural(f->ranks.n),
                        numbers_text(a, f->ranks), f->predicted_ms, split, f->all_ms);
}
