// Decode one box of a JPEG, with the pixels that libjpeg-turbo gives there by default.
#pragma once

#include "entry_points.h"

// A JPEG that is ready to be decoded anywhere, and the memory that doing so needs.
typedef struct {
    Huffman huffman;
    Header header;
    const Loops *loops;
    const EntryPoint *points; // They are trusted for the pixels, and never for staying in bounds.
    Buffer coded;
    Buffer components[3];
    Buffer chroma_rows;
    Buffer colours;
} Jpeg;

// `box` lies in the image at 1/scale. `pixels` is planar: grey, or red, green and blue.
bool decode_box(Jpeg *jpeg, int scale, Box box, Image *pixels);
