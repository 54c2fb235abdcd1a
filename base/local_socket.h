/* Sockets between this user's processes on one host. Their names are abstract, so they leave no
 * file behind. Anyone can reach such a name, so both ends check the other's user. */
#pragma once

#include "base/context.h"

/* A name that no other socket has. */
const char *local_socket_name(Arena *a);

/* The listener does not block. */
Status local_listen(Ctx *cx, const char *name, int *listener);

/* These give a socket that blocks, or -1. */
int local_accept(int listener);
int local_connect(const char *name);
