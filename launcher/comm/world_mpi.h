/* What the world shares with the other files that call MPI outside a run. */
#pragma once

#include <mpi.h>

#include "launcher/comm/world.h"

/* The tags of messages between two ranks on the world's own communicator. Open MPI sends such
 * messages for MPI_Comm_create_group too, so that has a tag which rank 0 does not listen for. */
enum { TAG_REMOTE_READ, TAG_CREATE_GROUP, TAG_EXCHANGE };

/* Waits for the request, if the call that returned `code` started it. `peer` is the rank at its
 * other end, or ANY_PEER. Meanwhile rank 0 serves file reads (remote_reader.h), if it waits for
 * ANY_PEER. After a failure the world is lost. */
Status world_wait(Ctx *cx, const World *w, int peer, int code, MPI_Request *request);
