/* Protobuf's text form, for any schema of messages, strings, bools, doubles and int64s. It accepts
 * what `protoc --encode` does, and is driven by protobuf-c's descriptors. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "base/context.h"
#include "base/map.h"

typedef struct {
    const char *path;
    Map places;
} TextPlaces;

/* Reads UTF-8 text, which a NUL follows, into a message in `a`, and notes where its fields are. */
Status proto_text_read(Arena *a, const char *path, const char *text, size_t length,
                       const ProtobufCMessageDescriptor *type, ProtobufCMessage **out,
                       TextPlaces *places);

/* Where the value with that index of a field of the outermost message is; else just the file. */
Loc proto_text_place(const TextPlaces *places, const char *field, size_t index);
