/* The bearer token that guards a service. */
#pragma once

#include "base/context.h"

/* The file holds the token, with or without blanks around it. */
Status token_read(Arena *a, const char *path, const char **out);

/* Whether an Authorization header, which may be NULL, has the token. The time that this takes
 * does not depend on how much of it is right. */
bool token_is_presented(const char *token, const char *header);
