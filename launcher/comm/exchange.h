/* Messages between two ranks outside a run, with which `meshc probe` times their link. */
#pragma once

#include "launcher/comm/world.h"

/* Sends `bytes` to `peer`, and at the same time receives as many. The peer makes the same call. */
Status world_exchange(Ctx *cx, const World *w, int peer, const void *sent, void *received,
                      int bytes);
