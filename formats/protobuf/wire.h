/* Protobuf's binary form. protobuf-c unpacks it, but recurses without limit, copies every byte
 * and says nothing about what is wrong. So one scan first checks the bytes against the schema,
 * and writes the smaller message that protobuf-c then sees. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "base/files/data_file.h"
#include "base/text.h"

enum {
    MAX_WIRE_DEPTH = 200,     /* Messages in messages. An ONNX subgraph takes three. */
    MAX_WIRE_ITEMS = 1 << 23, /* Messages and strings. */
    MAX_WIRE_BYTES = 1 << 30, /* Of what is unpacked, so not counting extents. */
};

typedef struct {
    const char *path;
    const char *what; /* For messages: "an ONNX model". */
    /* Either a file or bytes. */
    DataFile *file;
    const void *data;
    size_t length;
    bool refuse_unknown; /* Else unknown fields are skipped unread. */
} WireSource;

/* Unpacks a message into `a`. Its strings are UTF-8 without NULs (text_put_as_utf8). In a message
 * type that has a field named "extents", bytes and packed floats above SMALL_TENSOR_BYTES stay
 * unread, and that field gets their number, offset and length. */
Status wire_read(Arena *a, const WireSource *source, const ProtobufCMessageDescriptor *type,
                 ProtobufCMessage **out);

/* Bytes that belong before text.data[at], and are fetched only when the draft is written out. */
typedef struct {
    size_t at;
    int64_t bytes;
    const void *item; /* As given to wire_put_gap. NULL: they lie in the source, at `offset`. */
    int64_t offset;
} WireGap;

/* A message with gaps in place of its large fields, which may be larger than memory. */
typedef struct {
    Text text;
    VEC(WireGap) gaps;
    int64_t gap_bytes;
} WireDraft;

/* Appends a field of so many bytes. */
void wire_put_gap(WireDraft *d, uint32_t field, int64_t bytes, const void *item);

/* A change to every message of one type. `edit` gets it as wire_read would give it, with the number
 * of messages around it. It may append fields, and set bit i of `dropped` to remove field i. */
typedef struct {
    const ProtobufCMessageDescriptor *type;
    Status (*edit)(void *user, const ProtobufCMessage *message, int depth, WireDraft *out,
                   uint64_t *dropped);
    void *user;
} WireEdit;

/* Appends an edited copy of a message in a file. Fields that the schema lacks are kept. */
Status wire_rewrite(const WireSource *source, const ProtobufCMessageDescriptor *type,
                    const WireEdit *edit, WireDraft *out);

void wire_put_varint(Text *t, uint64_t value);
void wire_put_tag(Text *t, uint32_t field, ProtobufCWireType type);

/* What is appended between these two becomes the field's contents. */
size_t wire_begin(Text *t, uint32_t field);
void wire_end(Text *t, size_t begun);
