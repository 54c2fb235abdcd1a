/* The part of narrow-weights that concerns block-quantised weights (ops/quant/blocks.h). */
#pragma once

#include "lowering/pipeline.h"

/* Clears l->unchanged if there are any. */
Status narrow_blocks(Lowering *l);
