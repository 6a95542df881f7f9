// Entry points: the places in a JPEG's coded data at which decoding can begin.
//
// Each row of MCUs has one at its start, and more at even distances. They are stored in the cache,
// so a change to their layout or spacing needs a new version in the names of its entries.
#pragma once

#include "loops.h"

typedef struct __attribute__((packed)) {
    u32 bit;   // In `Huffman.data`.
    i16 dc[3]; // Each component's last DC coefficient. The next one is coded as a difference.
} EntryPoint;

typedef struct {
    int mcus_apart;
    int per_row;
    size_t count;
} Spacing;

Spacing spacing_of(const Header *header);

// Fill `points`. It reads every code of the file, which must be unstuffed whole, so it also finds
// any damage that libjpeg-turbo would.
bool find_entry_points(Huffman *huffman, const Header *header, const Loops *loops, Buffer *buffer,
                       EntryPoint *points);
