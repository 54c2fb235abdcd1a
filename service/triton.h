/* The answers of Triton's extensions to the protocol, which its clients and load generators call.
 */
#pragma once

#include "driver/model/signature.h"
#include "service/exchange.h"
#include "service/metrics.h"

/* Each gives a JSON text. */
const char *triton_config(Arena *a, const char *model, const Signature *s);
const char *triton_statistics(Arena *a, const char *model, const struct Counts *counts);

/* Reads the request's body, which may ask for ready models only. `model` may be NULL. */
Status triton_index(const Exchange *x, const char *model, bool is_ready, const char **out);
