// Changes to the colours of a finished image, whose pixels lie side by side with no gaps.
#pragma once

#include "loops.h"

typedef enum { SUM_GREYS, SATURATE, TURN_HUE } Adjustment;

// Adjust RGB pixels in place. `SUM_GREYS` changes nothing, and is the only one with a result.
u64 adjust(const Loops *loops, Adjustment adjustment, double amount, u8 *pixels, size_t count);

// Write each byte's entry in its band's table of 256. Entries have 1, 2 or 4 bytes. `out` has the
// source's size, and any layout. It may be the source itself.
void look_up(const Image *source, const u8 *tables, int entry_size, const Image *out);

// Symmetric weights, from the middle outwards. With their mirror images they add up to 32,768.
typedef struct {
    const u16 *weights;
    int count;
} Bell;

// Edges are mirrored, so a bell may have as many weights as its side has pixels.
bool blur(const Loops *loops, const Image *source, Bell across, Bell down, const Image *out);
