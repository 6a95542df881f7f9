// The loops that change an image's colours. Each set of loops includes them, as it does
// loops_shared.h. Their arithmetic is Pillow's, type for type, so that the results are equal.
#pragma once

#include "loops.h"

TARGET static u64 sum_greys(const u8 *red, const u8 *green, const u8 *blue, int count) {
    u32 sum = 0;
    for (int x = 0; x < count; x++)
        sum += grey_of(red[x], green[x], blue[x]);
    return sum;
}

TARGET static void saturate(u8 *restrict red, u8 *restrict green, u8 *restrict blue, int count,
                            float factor) {
    for (int x = 0; x < count; x++) {
        i32 grey = grey_of(red[x], green[x], blue[x]);
        red[x] = clamped(grey + factor * (red[x] - grey));
        green[x] = clamped(grey + factor * (green[x] - grey));
        blue[x] = clamped(grey + factor * (blue[x] - grey));
    }
}

// One of three values, by arithmetic, since compilers do not vectorise a choice among floats.
INLINE i32 choose(i32 is_first, i32 first, i32 is_second, i32 second, i32 third) {
    return (-is_first & first) | (-is_second & second) | ((is_first + is_second - 1) & third);
}

// Through HSV of 8 bits each, as torchvision does it for a PIL image.
TARGET static void turn_hue(u8 *restrict red, u8 *restrict green, u8 *restrict blue, int count,
                            int steps) {
    i32 hues[COLOUR_RUN];
    i32 saturations[COLOUR_RUN];
    i32 values[COLOUR_RUN];
    for (int x = 0; x < count; x++) {
        i32 value = MAX(red[x], MAX(green[x], blue[x]));
        i32 range = value - MIN(red[x], MIN(green[x], blue[x]));
        i32 is_red = red[x] == value;
        i32 is_green = (green[x] == value) & !is_red;
        float divisor = range + !range;
        float rising = (value - choose(is_red, blue[x], is_green, red[x], green[x])) / divisor;
        float falling = (value - choose(is_red, green[x], is_green, blue[x], red[x])) / divisor;
        float sixths = (double)choose(is_red, 0, is_green, 2, 4) + rising - falling;
        double turns = sixths / 6.0 + 1.0;
        float hue = turns - (i32)turns;
        hues[x] = ((i32)(hue * 255.0) + steps) & 255;
        saturations[x] = (range / (float)(value + !value)) * 255.0;
        values[x] = value;
    }
    for (int x = 0; x < count; x++) {
        i32 sixth = hues[x] * 6 / 255;
        float within = (hues[x] * 6 - sixth * 255) / 255.0f;
        float saturation = saturations[x] / 255.0f;
        i32 is_odd = sixth & 1;
        i32 highest = values[x];
        i32 lowest = highest * (1.0 - saturation) + 0.5;
        i32 falling = highest * (1.0 - saturation * within) + 0.5;
        i32 rising = highest * (1.0 - saturation * (1.0 - within)) + 0.5;
        i32 middle = choose(is_odd, falling, 0, 0, rising);
        i32 is_0 = (sixth == 0) | (sixth == 6);
        red[x] = choose(is_0 | (sixth == 5), highest, (sixth == 1) | (sixth == 4), middle, lowest);
        green[x] =
            choose((sixth == 1) | (sixth == 2), highest, is_0 | (sixth == 3), middle, lowest);
        blue[x] = choose((sixth == 3) | (sixth == 4), highest, (sixth == 2) | (sixth == 5), middle,
                         lowest);
    }
}

TARGET static void add_byte_rows(u32 *restrict sums, const u8 *one, const u8 *other, u16 weight,
                                 ptrdiff_t count) {
    for (ptrdiff_t x = 0; x < count; x++)
        sums[x] += (u32)(u16)(one[x] + other[x]) * weight;
}

TARGET static void add_fine_rows(u32 *restrict sums, const u16 *one, const u16 *other, u16 weight,
                                 ptrdiff_t count) {
    for (ptrdiff_t x = 0; x < count; x++)
        sums[x] += (u32)(u16)(one[x] + other[x]) * weight;
}

#define COLOUR_LOOPS                                                                               \
    .sum_greys = sum_greys, .saturate = saturate, .turn_hue = turn_hue,                            \
    .add_byte_rows = add_byte_rows, .add_fine_rows = add_fine_rows
