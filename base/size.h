/* Sizes in bytes, as users write them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Reads "4096", "512M", "1.5G" or "4GiB", in powers of 1,024. False unless the text is a size from
 * 1 byte to below 2^62. */
bool parse_size(const char *text, int64_t *bytes);
