// The loops in plain C, written so that compilers can vectorise them.

#define TARGET
#include "colour_loops.h"
#include "loops_shared.h"

// Transforms the columns of `in`, and writes them as the rows of `out`. The sums are unsigned
// because a damaged block may overflow them.
INLINE void transform_columns(i32 in[8][8], i32 out[8][8], int columns, int side, int shift) {
    i32 samples[8][8];
    UNROLLED for (int sample = 0; sample < side / 2; sample++) {
        const i32 *factors = dct_factors(side, sample);
        for (int column = 0; column < columns; column++) {
            u32 even = 1 << (shift - 1);
            u32 odd = 0;
            UNROLLED for (int row = 0; row < 8; row += 2) {
                even += (u32)in[row][column] * factors[row];
                odd += (u32)in[row + 1][column] * factors[row + 1];
            }
            samples[sample][column] = (i32)(even + odd) >> shift;
            samples[side - 1 - sample][column] = (i32)(even - odd) >> shift;
        }
    }
    for (int column = 0; column < columns; column++)
        for (int sample = 0; sample < side; sample++)
            out[column][sample] = samples[sample][column];
}

INLINE bool transform_blocks(const BlockRow *blocks, int side) {
    i32 magnitudes = 0;
    for (int block = 0; block < blocks->count; block++) {
        const i16 *coefficients = blocks->coefficients + block * blocks->coefficients_step;
        u8 *samples = blocks->samples + block * blocks->samples_step;
        i32 values[8][8];
        i32 turned[8][8];
        for (int row = 0; row < 8; row++)
            for (int at = 0; at < 8; at++)
                values[row][at] =
                    (i16)(coefficients[8 * row + at] * blocks->quantisers[8 * row + at]);
        transform_columns(values, turned, 8, side, first_pass_shift(side));
        for (int row = 0; row < 8; row++)
            for (int column = 0; column < side; column++)
                magnitudes |= abs(turned[row][column]);
        transform_columns(turned, values, side, side, first_pass_shift(side) + SECOND_PASS_BITS);
        for (int row = 0; row < side; row++) {
            u8 *out = samples + row * blocks->row_step;
            for (int column = 0; column < side; column++)
                out[column] = clamped(values[row][column] + 128);
        }
    }
    return magnitudes < FIRST_PASS_LIMIT;
}

static bool inverse_dct(const BlockRow *blocks, int side) {
    if (side == 8)
        return transform_blocks(blocks, 8);
    return side == 4 ? transform_blocks(blocks, 4) : transform_blocks(blocks, 2);
}

// The factors are JFIF's, in 65,536ths.
static void to_rgb(const u8 *luma, const u8 *blue, const u8 *red, const Image *out, int row) {
    u8 *restrict reds = row_of(out, row, 0);
    u8 *restrict greens = row_of(out, row, 1);
    u8 *restrict blues = row_of(out, row, 2);
    int width = out->width;
    for (int x = 0; x < width; x++)
        reds[x] = clamped(luma[x] + ((91881 * (red[x] - 128) + 32768) >> 16));
    for (int x = 0; x < width; x++) {
        i32 change = -22554 * (blue[x] - 128) - 46802 * (red[x] - 128);
        greens[x] = clamped(luma[x] + ((change + 32768) >> 16));
    }
    for (int x = 0; x < width; x++)
        blues[x] = clamped(luma[x] + ((116130 * (blue[x] - 128) + 32768) >> 16));
}

static void filter_down(const Filter *filter, int number, const Image *source, const Image *out) {
    enum { AT_ONCE = 32 };
    int shift = filter->shift;
    for (int band = 0; band < source->bands; band++)
        for (int left = 0; left < source->width; left += AT_ONCE) {
            i32 sums[AT_ONCE] = {0};
            for (int tap = 0; tap < filter->lengths[number]; tap++) {
                const u8 *pixels = row_of(source, filter->starts[number] + tap, band) + left;
                i16 weight = filter->weights[tap / 2 * (ptrdiff_t)filter->stride + number][tap % 2];
                for (int x = 0; x < AT_ONCE; x++)
                    sums[x] += pixels[x] * weight;
            }
            u8 *results = row_of(out, 0, band) + left;
            for (int x = 0; x < AT_ONCE; x++)
                results[x] = clamped((sums[x] + (1 << (shift - 1))) >> shift);
        }
}

static void filter_across(const Filter *filter, const Image *source, const Image *out, int row) {
    enum { AT_ONCE = 8 };
    int shift = filter->shift;
    for (int band = 0; band < source->bands; band++)
        for (int left = 0; left < filter->count; left += AT_ONCE) {
            i32 sums[AT_ONCE] = {0};
            for (ptrdiff_t pair = 0; pair < filter->pairs; pair++) {
                const u8 *line = row_of(source, 0, band) + 2 * pair;
                i16(*weights)[2] = filter->weights + pair * filter->stride + left;
                u8 pixels[AT_ONCE][2];
                for (int x = 0; x < AT_ONCE; x++)
                    memcpy(pixels[x], line + filter->starts[left + x], 2);
                for (int x = 0; x < AT_ONCE; x++)
                    sums[x] += pixels[x][0] * weights[x][0] + pixels[x][1] * weights[x][1];
            }
            u8 *results = row_of(out, row, band) + left;
            for (int x = 0; x < AT_ONCE; x++)
                results[x] = clamped((sums[x] + (1 << (shift - 1))) >> shift);
        }
}

static void separate(const u8 *restrict pixels, int count, u8 *restrict red, u8 *restrict green,
                     u8 *restrict blue) {
    for (ptrdiff_t x = 0; x < count; x++) {
        red[x] = pixels[3 * x];
        green[x] = pixels[3 * x + 1];
        blue[x] = pixels[3 * x + 2];
    }
}

static void interleave(const u8 *red, const u8 *green, const u8 *blue, int count,
                       u8 *restrict pixels) {
    for (ptrdiff_t x = 0; x < count; x++) {
        pixels[3 * x] = red[x];
        pixels[3 * x + 1] = green[x];
        pixels[3 * x + 2] = blue[x];
    }
}

#define SLOT(row, column) (8 * (row) + (column))

const Loops *portable_loops(void) {
    static const Loops loops = {
        .slots = {EACH_IN_ZIGZAG(SLOT)},
        SHARED_LOOPS,
        COLOUR_LOOPS,
        .inverse_dct = inverse_dct,
        .to_rgb = to_rgb,
        .filter_down = filter_down,
        .filter_across = filter_across,
        .separate = separate,
        .interleave = interleave,
    };
    return &loops;
}
