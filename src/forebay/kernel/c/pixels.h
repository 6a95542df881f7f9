// What is done to decoded pixels: turning, resizing, mirroring, and writing them into the batch.
#pragma once

#include "filter.h"

// What stands an image upright, in this order.
typedef struct {
    int transposes;
    int mirrors;
    int inverts;
} Turn;

// How the upright pixels become the result.
typedef struct {
    Interpolation interpolation;
    Extent across; // The area that is resized. The filter also sees what lies around it.
    Extent down;
    int flips;
} Finish;

typedef struct {
    Buffer filters[2];
    Buffer line;
    Buffer finished_line;
    Buffer widened;
} Resizer;

// The same memory, seen upright.
Image turned(Image image, Turn turn);

// A planar copy in `buffer`. Its `first` is NULL if there is no memory.
Image copy_planar(const Image *image, Buffer *buffer, const Loops *loops);

// Make planar RGB grey, in place, with Pillow's weights.
void make_grey(Image *image);

// `source` is planar, and is overwritten. `out` has whole pixels side by side: as many bands as
// the source, or three for a grey one.
bool write_finished(Resizer *resizer, const Loops *loops, const Image *source, Finish finish,
                    const Image *out);
