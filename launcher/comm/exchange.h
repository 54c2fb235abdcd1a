/* Messages between two ranks outside a run, with which `meshc probe` times their link. */
#pragma once

#include "launcher/comm/world.h"

/* Sends one message to `peer`, and at the same time receives one. Either may be empty. */
Status world_exchange(Ctx *cx, const World *w, int peer, const void *sent, int sent_bytes,
                      void *received, int received_bytes);
