#include "kernels/quant/layout.h"

static void find_levels(QuantLayout *l) {
    const QuantCoding *c = &l->coding;
    l->centre = c->centre;
    l->highest_level = (1 << c->bits) - 1;
    if (!c->table) return;
    l->centre = l->highest_level = 0;
    for (int i = 0; i < 16; i++) l->centre = (int)max_i64(l->centre, -c->table[i]);
    for (int i = 0; i < 16; i++) {
        l->levels[i] = (uint8_t)(c->table[i] + l->centre);
        l->highest_level = (int)max_i64(l->highest_level, l->levels[i]);
    }
}

QuantLayout quant_layout(const QuantWeights *w) {
    QuantLayout l = {.coding = w->coding,
                     .k = w->k,
                     .steps = ceil_div(w->k, QUANT_STEP),
                     .span_steps = w->span_steps,
                     .skipped = w->skipped,
                     .panels = ceil_div(w->n, QUANT_PANEL)};
    quant_lay_out_step(&l);
    const int64_t spans = l.steps ? ceil_div(l.skipped + l.steps, l.span_steps) : 0;
    l.panel_bytes = spans * l.header_bytes + l.steps * l.step_bytes;
    find_levels(&l);
    return l;
}

int64_t quant_packed_bytes(const QuantWeights *w) {
    const QuantLayout l = quant_layout(w);
    return w->matrices * l.panels * l.panel_bytes;
}
