/* The encodings of a request's body. */
#pragma once

#include "service/exchange.h"

enum { MAX_FORM_PARTS = 256 };

/* Undoes a Content-Encoding of gzip or deflate, within the limit on bodies. Refuses any other. */
Status body_decompress(Exchange *x);

bool body_is_form(const Exchange *x);

/* Appends the parts of a multipart/form-data body, whose values lie in it. */
Status body_read_form(Exchange *x, Fields *out);
