// Parses the numbers in the rows of a CSV file, and passes over its other fields.
#pragma once

#include "common.h"

enum { PASSED_OVER, INTEGER, FLOAT };

// What a missing value leaves in its cell: NaN, which as an integer has more digits than any other.
#define NO_VALUE UINT64_C(0x7FF8000000000000)

typedef struct {
    int kind;
    int cell; // Its place in a row of the result.
} Field;

typedef struct {
    u8 delimiter;
    u8 decimal_mark;
    int quote; // -1 if there is none.
    const Field *fields;
    size_t width;
    const u8 *missing; // The ways of writing "no value", each ended by a line feed.
    size_t missing_size;
} RowLayout;

typedef struct {
    u64 *cells; // Integers, or the bits of doubles.
    size_t rows;
    size_t width;
    bool lacks_integers; // Whether some integer is missing.
} Numbers;

// Fills all the rows, from text that ends with a line break. It takes only numbers as programs
// write them, so it refuses `007`, `+49`, `0x1f`, and an id that is too long for its type.
bool parse_numbers(const u8 *text, size_t size, const RowLayout *layout, Numbers *out);
