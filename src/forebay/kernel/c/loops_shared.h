// The loops that need no intrinsics. Each set includes them, with `TARGET` naming its CPU.
#pragma once

#include "loops.h"

TARGET static int find_block_ends(Huffman *huffman) {
    return run_streams(huffman, false);
}

TARGET static int read_coefficients(Huffman *huffman) {
    return run_streams(huffman, true);
}

// Each new sample is 3/4 the nearer and 1/4 the farther stored one, in each direction. Ties are
// rounded up and down in turn.
TARGET static void upsample(const ChromaRow *row, i16 *restrict sums, u8 *restrict out) {
    const u8 *near = row->near;
    const u8 *far = row->far;
    ptrdiff_t count = row->count;
    if (!row->widens) {
        i16 rounding = 1 + row->is_lower;
        for (ptrdiff_t x = 0; x < count; x++)
            out[x] = (u16)(3 * near[x] + far[x] + rounding) >> 2;
        return;
    }
    for (ptrdiff_t x = 0; x < count; x++)
        sums[x + 1] = 3 * near[x] + far[x];
    sums[0] = sums[1];
    sums[count + 1] = sums[count];
    i16 left_rounding = row->heightens ? 8 : 4;
    i16 right_rounding = row->heightens ? 7 : 8;
    for (ptrdiff_t x = 0; x < count; x++) {
        out[2 * x] = (u16)(3 * sums[x + 1] + sums[x] + left_rounding) >> 4;
        out[2 * x + 1] = (u16)(3 * sums[x + 1] + sums[x + 2] + right_rounding) >> 4;
    }
}

#define SHARED_LOOPS                                                                               \
    .find_block_ends = find_block_ends, .read_coefficients = read_coefficients, .upsample = upsample
