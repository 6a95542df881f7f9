// The loops in which the time goes. There is a set for AVX2 and one for any CPU, with equal
// results.
#pragma once

#include "huffman.h"

// Blocks of one component that lie in a row, and where their samples go.
typedef struct {
    const i16 *coefficients;
    ptrdiff_t coefficients_step;
    const i16 *quantisers;
    int count;
    u8 *samples;
    ptrdiff_t samples_step;
    ptrdiff_t row_step;
} BlockRow;

// A first pass of the inverse DCT stays under this for real pictures. Above it libjpeg-turbo
// overflows in ways of its own, so such a file is left to libjpeg-turbo.
enum { FIRST_PASS_LIMIT = 1 << 14 };

// One row of chroma, to be brought to full size by libjpeg-turbo's "fancy" upsampling.
typedef struct {
    const u8 *near;
    const u8 *far; // The stored row on the other side of the new one, or `near` again.
    int count;
    bool widens;
    bool heightens;
    bool is_lower; // Whether the new row is the second of the two that `near` gives.
} ChromaRow;

// The weights that make each of `count` new pixels from a run of old ones, in one direction.
typedef struct {
    int count;
    int stride; // `count`, rounded up to whole vectors of eight. The added pixels have no weight.
    int pairs;  // The longest run, in pairs of pixels.
    int shift;  // The weights of a new pixel add up to about 1 << shift.
    bool is_compact; // Whether the runs of each four new pixels start within 15 old ones.
    i32 *starts;
    i32 *lengths;
    i16 (*weights)[2]; // Pair p of new pixel n is at p * stride + n.
} Filter;

enum { COLOUR_RUN = 512 };

typedef struct {
    u8 slots[64]; // Where `inverse_dct` wants each coefficient of a block, in zigzag order.
    // These two are `run_streams`.
    int (*find_block_ends)(Huffman *huffman);
    int (*read_coefficients)(Huffman *huffman);
    // Each block becomes 8, 4 or 2 samples a side. False if one passes `FIRST_PASS_LIMIT`.
    bool (*inverse_dct)(const BlockRow *blocks, int side);
    // `sums` has room for `count` + 2 numbers.
    void (*upsample)(const ChromaRow *row, i16 *sums, u8 *out);
    void (*to_rgb)(const u8 *luma, const u8 *blue, const u8 *red, const Image *out, int row);
    // New row `number` of `source`, into the one row of `out`.
    void (*filter_down)(const Filter *filter, int number, const Image *source, const Image *out);
    // The one row of `source`, which is readable for 2 * pairs + ROW_SLACK bytes past its end.
    void (*filter_across)(const Filter *filter, const Image *source, const Image *out, int row);
    // From RGB pixels to a row of each band, and back.
    void (*separate)(const u8 *pixels, int count, u8 *red, u8 *green, u8 *blue);
    void (*interleave)(const u8 *red, const u8 *green, const u8 *blue, int count, u8 *pixels);
    // These take up to `COLOUR_RUN` pixels.
    u64 (*sum_greys)(const u8 *red, const u8 *green, const u8 *blue, int count);
    void (*saturate)(u8 *red, u8 *green, u8 *blue, int count, float factor);
    void (*turn_hue)(u8 *red, u8 *green, u8 *blue, int count, int steps);
    // Add two rows to `sums`, with one weight. Two values of fine rows add up to 16 bits at most.
    void (*add_byte_rows)(u32 *sums, const u8 *one, const u8 *other, u16 weight, ptrdiff_t count);
    void (*add_fine_rows)(u32 *sums, const u16 *one, const u16 *other, u16 weight, ptrdiff_t count);
} Loops;

const Loops *portable_loops(void);

// NULL where the CPU has no AVX2.
const Loops *avx2_loops(void);

// Every coefficient's row and column, in zigzag order.
#define EACH_IN_ZIGZAG(AT)                                                                         \
    AT(0, 0), AT(0, 1), AT(1, 0), AT(2, 0), AT(1, 1), AT(0, 2), AT(0, 3), AT(1, 2), AT(2, 1),      \
        AT(3, 0), AT(4, 0), AT(3, 1), AT(2, 2), AT(1, 3), AT(0, 4), AT(0, 5), AT(1, 4), AT(2, 3),  \
        AT(3, 2), AT(4, 1), AT(5, 0), AT(6, 0), AT(5, 1), AT(4, 2), AT(3, 3), AT(2, 4), AT(1, 5),  \
        AT(0, 6), AT(0, 7), AT(1, 6), AT(2, 5), AT(3, 4), AT(4, 3), AT(5, 2), AT(6, 1), AT(7, 0),  \
        AT(7, 1), AT(6, 2), AT(5, 3), AT(4, 4), AT(3, 5), AT(2, 6), AT(1, 7), AT(2, 7), AT(3, 6),  \
        AT(4, 5), AT(5, 4), AT(6, 3), AT(7, 2), AT(7, 3), AT(6, 4), AT(5, 5), AT(4, 6), AT(3, 7),  \
        AT(4, 7), AT(5, 6), AT(6, 5), AT(7, 4), AT(7, 5), AT(6, 6), AT(5, 7), AT(6, 7), AT(7, 6),  \
        AT(7, 7)

// How much each of a line's eight coefficients adds to each sample in the line's first half. The
// second half mirrors the first, with the odd coefficients negated. These are the factors of
// libjpeg-turbo's accurate transforms, multiplied out, so that every sum is the same as there.
static const i32 FACTORS_FOR_8[4][8] = {
    {8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260},
    {8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436},
    {8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633},
    {8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363},
};
static const i32 FACTORS_FOR_4[2][8] = {
    {16384, 20995, 15137, 7373, 0, -4926, -6270, -4176},
    {16384, 8697, -15137, -17799, 0, 11893, 6270, -1730},
};
static const i32 FACTORS_FOR_2[1][8] = {{32768, 29692, 0, -10426, 0, 6967, 0, -5906}};

INLINE const i32 *dct_factors(int side, int sample) {
    return side == 8 ? FACTORS_FOR_8[sample] : side == 4 ? FACTORS_FOR_4[sample] : FACTORS_FOR_2[0];
}

// The bits that the first pass drops. The second drops `SECOND_PASS_BITS` more.
enum { SECOND_PASS_BITS = 7 };
INLINE int first_pass_shift(int side) {
    return side == 8 ? 11 : side == 4 ? 12 : 13;
}
