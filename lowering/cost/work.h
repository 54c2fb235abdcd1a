/* What an op has to do on one device, in units that are the same on every machine. */
#pragma once

#include "ir/ir.h"

typedef struct {
    double flops;        /* In a matrix kernel. */
    double steps;        /* Elements that pass one simple vector loop, such as that of an Add. */
    double bytes;        /* Of operands and results, which may be in a cache. */
    double reread_bytes; /* That overlapping windows read again, and so are there. */
    double weight_bytes; /* Which come from memory, as a cache of keys and values does. */
    double fill; /* The part of a matrix unit's depth that the windows of a convolution fill. */
    double rows; /* Of a product's result; for a convolution, its pixels. */
} OpWork;

/* For an op with a kernel. `constants` is by value id. A `device` of -1 stands for the one with the
 * largest tiles. */
OpWork op_work(const bool *constants, const Node *n, int device);
