// The weights of a resize, equal to those of the Rust crate fast_image_resize.
#pragma once

#include "loops.h"

// Each is numbered by its radius, in pixels.
typedef enum { NO_RESIZE, BILINEAR, BICUBIC, LANCZOS } Interpolation;

// A part of a line of pixels. Its ends may be inside pixels.
typedef struct {
    double start;
    double length;
} Extent;

// The filter that makes `count` new pixels of `extent`, in a line of `whole`. It lives in `buffer`.
bool make_filter(Filter *filter, Buffer *buffer, Interpolation interpolation, int whole,
                 Extent extent, int count);
