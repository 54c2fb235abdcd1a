/* What transfers cost, and the links that they share.
 *
 * Each host has a link out, a link in, and its memory, through which its ranks' messages to each
 * other pass. Each rank can also send and receive only so fast, within its host and beyond it. A
 * link carries one transfer at a time, in the order in which they start. */
#pragma once

#include "lowering/cost/cost.h"
#include "mesh/route.h"

typedef struct {
    int link;
    double seconds; /* In which it can carry nothing else. */
} LinkLoad;

typedef VEC(LinkLoad) LinkLoads; /* With distinct links. */

typedef struct {
    LinkLoads loads;
    double seconds;      /* Until the last element has arrived, if the links are free. */
    double busy_seconds; /* The part of that which is the ranks' own work, and cannot be hidden. */
} RouteCost;

typedef struct Links Links;

/* Borrows the model. */
Links *links_new(Arena *a, const CostModel *model);

/* Every message of a mesh this small is counted. Of a larger one, only those of a few hosts are. */
enum { MAX_DEVICES_ALL_COUNTED = 32 };

const RouteCost *route_cost(Links *links, const Route *route);

/* Queues the loads at time `now`, and returns how much longer they take than on free links. */
double links_take(Links *links, LinkLoads loads, double now);

/* Frees all links, and returns `times` what they have carried since they were last freed. */
LinkLoads links_release(Links *links, double times);
