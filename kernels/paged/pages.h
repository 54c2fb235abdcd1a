/* The pages that hold the keys and values of a decoder's sequences. */
#pragma once

#include <stdint.h>

enum { PAGE_TOKENS = 32, NO_PAGE = -1 };

/* What a page holds: a decoder's own keys and values, or those of an encoder's output. */
typedef enum { PAGE_OF_DECODER, PAGE_OF_ENCODER, N_PAGE_KINDS } PageKind;

/* One row of a step's `places`. The token lies at position % PAGE_TOKENS in its page. */
typedef struct {
    int32_t position; /* In its sequence, from 0. */
    int32_t page;     /* NO_PAGE for padding. */
    int32_t previous; /* The sequence's page before that one; NO_PAGE for its first. */
    uint32_t hidden;  /* A bit for each slot of the page that no token sees, as under a mask. */
} TokenPlace;

enum { PLACE_FIELDS = sizeof(TokenPlace) / sizeof(int32_t) };

/* What the last token written to a page said of it. */
typedef struct {
    int32_t previous;
    uint32_t hidden;
} PageLink;

/* What one attention op sees of its rank's pool. */
typedef struct {
    char *first;    /* Its share of page 0. */
    int64_t stride; /* In bytes, from page to page. */
    int64_t n_pages;
    PageLink *links; /* By page. All of the rank's ops share them. */
} PageShare;
