// The loops for x86 with AVX2. loops_portable.c is the plainer statement of what each computes.

#include "loops.h"

#ifndef __x86_64__

const Loops *avx2_loops(void) {
    return NULL;
}

#else

#include <immintrin.h>

#define TARGET __attribute__((target("avx2,bmi,bmi2")))
#define VECTOR_INLINE TARGET INLINE
#include "colour_loops.h"
#include "loops_shared.h"

typedef __m256i Vector;
typedef __m128i Half;

#define V(operation) _mm256_##operation
#define LOAD(address) V(loadu_si256)((const Vector *)(address))
#define STORE(address, vector) V(storeu_si256)((Vector *)(address), vector)
#define ADD V(add_epi32)
#define SUBTRACT V(sub_epi32)
#define IN_BOTH_HALVES(...) V(setr_epi8)(__VA_ARGS__, __VA_ARGS__)
#define BY_COLUMNS 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15 // Transposes 4 x 4 bytes.
// Of each four 32-bit numbers in `a` and then in `b`: the first and third, or the other two.
#define PICK(a, b, which)                                                                          \
    V(castps_si256)(V(shuffle_ps)(V(castsi256_ps)(a), V(castsi256_ps)(b), which))
#define EVENS(a, b) PICK(a, b, 0x88)
#define ODDS(a, b) PICK(a, b, 0xDD)

VECTOR_INLINE Vector pair_of(int first, int second) {
    return V(set1_epi32)((i32)((u16)first | (u32)(u16)second << 16));
}

// For each pair of 16-bit numbers, their sum with these two weights.
VECTOR_INLINE Vector weighted(Vector pairs, int first, int second) {
    return V(madd_epi16)(pairs, pair_of(first, second));
}

// The inverse DCT.
//
// A block is four vectors, each with two of its rows paired: (0, 4), (2, 6), (1, 3) and (5, 7). The
// columns come in that order too, so that the first pass leaves the second its pairs.

#define PAIRED_ORDER(n) ((0x73615240 >> 4 * (n)) & 7)
#define SLOT(row, column)                                                                          \
    (PAIRED_ORDER(row) / 2 * 16 + PAIRED_ORDER(column) * 2 + PAIRED_ORDER(row) % 2)

VECTOR_INLINE void transform_lines(const Vector in[4], Vector out[8], int side, int shift) {
    Vector rounding = V(set1_epi32)(1 << (shift - 1));
    UNROLLED for (int sample = 0; sample < side / 2; sample++) {
        const i32 *factors = dct_factors(side, sample);
        // 32,768 does not fit 16 bits, so its negative is used.
        Vector even = side == 2 ? SUBTRACT(rounding, weighted(in[0], -factors[0], 0))
                                : ADD(rounding, weighted(in[0], factors[0], factors[4]));
        if (side == 8 && sample >= 2) // This is a product that an earlier sample has made.
            even = SUBTRACT(even, weighted(in[1], -factors[2], -factors[6]));
        else if (side > 2)
            even = ADD(even, weighted(in[1], factors[2], factors[6]));
        Vector odd =
            ADD(weighted(in[2], factors[1], factors[3]), weighted(in[3], factors[5], factors[7]));
        out[sample] = V(srai_epi32)(ADD(even, odd), shift);
        out[side - 1 - sample] = V(srai_epi32)(SUBTRACT(even, odd), shift);
    }
}

// `columns` has each column of the block's samples, less 128.
VECTOR_INLINE void store_block(const Vector columns[8], u8 *samples, ptrdiff_t row_step, int side) {
    Vector quarters[2]; // Four columns each: rows 0 to 3 in the low half, and 4 to 7 in the high.
    UNROLLED for (int at = 0; at < DIVIDE_UP(side, 4); at++) {
        const Vector *four = columns + 4 * at;
        Vector left = V(packs_epi32)(four[0], four[1]);
        Vector right = side == 2 ? left : V(packs_epi32)(four[2], four[3]);
        Vector bytes = V(xor_si256)(V(packs_epi16)(left, right), V(set1_epi8)(-128));
        quarters[at] = V(shuffle_epi8)(bytes, IN_BOTH_HALVES(BY_COLUMNS));
    }
    if (side < 8) {
        u8 rows[4][4];
        _mm_storeu_si128((Half *)rows, V(castsi256_si128)(quarters[0]));
        UNROLLED for (int row = 0; row < side; row++) {
            memcpy(samples + row * row_step, rows[row], side);
        }
        return;
    }
    Vector upper = V(unpacklo_epi32)(quarters[0], quarters[1]);
    Vector lower = V(unpackhi_epi32)(quarters[0], quarters[1]);
    Half two_rows[4] = {V(castsi256_si128)(upper), V(castsi256_si128)(lower),
                        V(extracti128_si256)(upper, 1), V(extracti128_si256)(lower, 1)};
    UNROLLED for (int at = 0; at < 4; at++) {
        _mm_storeu_si64(samples + 2 * at * row_step, two_rows[at]);
        _mm_storeu_si64(samples + (2 * at + 1) * row_step, _mm_srli_si128(two_rows[at], 8));
    }
}

VECTOR_INLINE bool transform_blocks(BlockRow blocks, int side) {
    Vector magnitudes = V(setzero_si256)();
    for (int block = 0; block < blocks.count; block++) {
        const i16 *coefficients = blocks.coefficients + block * blocks.coefficients_step;
        Vector pairs[4];
        Vector lines[8];
        UNROLLED for (int at = 0; at < 4; at++) {
            pairs[at] =
                V(mullo_epi16)(LOAD(coefficients + 16 * at), LOAD(blocks.quantisers + 16 * at));
        }
        transform_lines(pairs, lines, side, first_pass_shift(side));
        UNROLLED for (int at = 0; at < side / 2; at++) {
            pairs[at] = V(packs_epi32)(lines[2 * at], lines[2 * at + 1]);
            magnitudes |= V(abs_epi16)(pairs[at]);
        }
        Vector upper_evens = EVENS(pairs[0], pairs[side > 2]);
        Vector upper_odds = ODDS(pairs[0], pairs[side > 2]);
        Vector lower_evens = side < 8 ? upper_evens : EVENS(pairs[2], pairs[3]);
        Vector lower_odds = side < 8 ? upper_odds : ODDS(pairs[2], pairs[3]);
        pairs[0] = V(permute2x128_si256)(upper_evens, lower_evens, 0x20);
        pairs[1] = V(permute2x128_si256)(upper_odds, lower_odds, 0x20);
        pairs[2] = V(permute2x128_si256)(upper_evens, lower_evens, 0x31);
        pairs[3] = V(permute2x128_si256)(upper_odds, lower_odds, 0x31);
        transform_lines(pairs, lines, side, first_pass_shift(side) + SECOND_PASS_BITS);
        store_block(lines, blocks.samples + block * blocks.samples_step, blocks.row_step, side);
    }
    return V(testz_si256)(magnitudes, V(set1_epi16)(-FIRST_PASS_LIMIT));
}

TARGET static bool inverse_dct(const BlockRow *blocks, int side) {
    if (side == 8)
        return transform_blocks(*blocks, 8);
    return side == 4 ? transform_blocks(*blocks, 4) : transform_blocks(*blocks, 2);
}

// Colour.

// The first or the second eight bytes of each half, as 16-bit numbers.
VECTOR_INLINE Vector widened(Vector bytes, bool second) {
    Vector zero = V(setzero_si256)();
    return second ? V(unpackhi_epi8)(bytes, zero) : V(unpacklo_epi8)(bytes, zero);
}

VECTOR_INLINE Vector green_change(Vector blues_and_reds) {
    return V(srai_epi32)(ADD(weighted(blues_and_reds, -22554, 18734), V(set1_epi32)(32768)), 16);
}

// Each factor is split into a whole number and a fraction that fits 16 bits.
TARGET static void to_rgb(const u8 *luma, const u8 *blue, const u8 *red, const Image *out,
                          int row) {
    Image image = *out;
    for (int x = 0; x < image.width; x += 32) {
        Vector bands[3][2];
        UNROLLED for (int part = 0; part < 2; part++) {
            Vector y = widened(LOAD(luma + x), part);
            Vector cb = V(sub_epi16)(widened(LOAD(blue + x), part), V(set1_epi16)(128));
            Vector cr = V(sub_epi16)(widened(LOAD(red + x), part), V(set1_epi16)(128));
            Vector more_red = V(mulhrs_epi16)(cr, V(set1_epi16)(13173));
            Vector more_green = V(packs_epi32)(green_change(V(unpacklo_epi16)(cb, cr)),
                                               green_change(V(unpackhi_epi16)(cb, cr)));
            Vector more_blue = V(mulhrs_epi16)(cb, V(set1_epi16)(-7471));
            bands[0][part] = V(add_epi16)(V(add_epi16)(y, cr), more_red);
            bands[1][part] = V(add_epi16)(V(sub_epi16)(y, cr), more_green);
            bands[2][part] = V(add_epi16)(V(add_epi16)(y, V(add_epi16)(cb, cb)), more_blue);
        }
        UNROLLED for (int band = 0; band < 3; band++) {
            STORE(row_of(&image, row, band) + x, V(packus_epi16)(bands[band][0], bands[band][1]));
        }
    }
}

// Sixteen RGB pixels are three parts of 16 bytes. These give a shuffle's index for byte `n`.
#define OF_BAND(n, part, band) ((3 * (n) + (band)) / 16 == (part) ? (3 * (n) + (band)) % 16 : -1)
#define OF_PART(n, part, band) ((16 * (part) + (n)) % 3 == (band) ? (16 * (part) + (n)) / 3 : -1)
#define FOUR(INDEX, n, ...)                                                                        \
    INDEX(n, __VA_ARGS__), INDEX(n + 1, __VA_ARGS__), INDEX(n + 2, __VA_ARGS__),                   \
        INDEX(n + 3, __VA_ARGS__)
#define SHUFFLE(vector, INDEX, ...)                                                                \
    V(shuffle_epi8)(vector,                                                                        \
                    IN_BOTH_HALVES(FOUR(INDEX, 0, __VA_ARGS__), FOUR(INDEX, 4, __VA_ARGS__),       \
                                   FOUR(INDEX, 8, __VA_ARGS__), FOUR(INDEX, 12, __VA_ARGS__)))

// The pixels of these two are the user's, with no slack. So the last turn overlaps the one before.
TARGET static void separate(const u8 *pixels, int count, u8 *red, u8 *green, u8 *blue) {
    if (count < 32) {
        portable_loops()->separate(pixels, count, red, green, blue);
        return;
    }
    u8 *bands[3] = {red, green, blue};
    for (int next = 0; next < count; next += 32) {
        ptrdiff_t x = MIN(next, count - 32);
        const Half *parts = (const Half *)(pixels + 3 * x);
        Vector first = V(loadu2_m128i)(parts + 3, parts);
        Vector second = V(loadu2_m128i)(parts + 4, parts + 1);
        Vector third = V(loadu2_m128i)(parts + 5, parts + 2);
        UNROLLED for (int band = 0; band < 3; band++) {
            STORE(bands[band] + x, SHUFFLE(first, OF_BAND, 0, band) |
                                       SHUFFLE(second, OF_BAND, 1, band) |
                                       SHUFFLE(third, OF_BAND, 2, band));
        }
    }
}

TARGET static void interleave(const u8 *red, const u8 *green, const u8 *blue, int count,
                              u8 *pixels) {
    if (count < 32) {
        portable_loops()->interleave(red, green, blue, count, pixels);
        return;
    }
    for (int next = 0; next < count; next += 32) {
        ptrdiff_t x = MIN(next, count - 32);
        Half *parts = (Half *)(pixels + 3 * x);
        Vector reds = LOAD(red + x);
        Vector greens = LOAD(green + x);
        Vector blues = LOAD(blue + x);
        UNROLLED for (int part = 0; part < 3; part++) {
            Vector mixed = SHUFFLE(reds, OF_PART, part, 0) | SHUFFLE(greens, OF_PART, part, 1) |
                           SHUFFLE(blues, OF_PART, part, 2);
            V(storeu2_m128i)(parts + 3 + part, parts + part, mixed);
        }
    }
}

// Resizing.

VECTOR_INLINE void down_with(Filter filter, int number, Image source, Image out, int pairs) {
    Vector rounding = V(set1_epi32)(1 << (filter.shift - 1));
    Vector shift = V(set1_epi32)(filter.shift);
    int last = filter.lengths[number] - 1;
    for (int band = 0; band < source.bands; band++) {
        const u8 *top = row_of(&source, filter.starts[number], band);
        for (int x = 0; x < source.width; x += 32) {
            Vector sums[4] = {rounding, rounding, rounding, rounding};
            for (ptrdiff_t pair = 0; pair < pairs; pair++) {
                Vector upper = LOAD(top + 2 * pair * source.row_step + x);
                Vector lower = LOAD(top + MIN(2 * pair + 1, last) * source.row_step + x);
                Vector both[2] = {V(unpacklo_epi8)(upper, lower), V(unpackhi_epi8)(upper, lower)};
                Half two_weights = _mm_loadu_si32(filter.weights + pair * filter.stride + number);
                Vector weights = V(broadcastd_epi32)(two_weights);
                UNROLLED for (int at = 0; at < 4; at++) {
                    sums[at] = ADD(sums[at], V(madd_epi16)(widened(both[at / 2], at % 2), weights));
                }
            }
            UNROLLED for (int at = 0; at < 4; at++) {
                sums[at] = V(srav_epi32)(sums[at], shift);
            }
            Vector first = V(packs_epi32)(sums[0], sums[1]);
            Vector second = V(packs_epi32)(sums[2], sums[3]);
            STORE(row_of(&out, 0, band) + x, V(packus_epi16)(first, second));
        }
    }
}

// The usual numbers of pairs are constants here and below, so that their loops are unrolled.
TARGET static void filter_down(const Filter *filter, int number, const Image *source,
                               const Image *out) {
    int pairs = DIVIDE_UP(filter->lengths[number], 2);
    if (pairs == 1)
        down_with(*filter, number, *source, *out, 1);
    else if (pairs == 2)
        down_with(*filter, number, *source, *out, 2);
    else
        down_with(*filter, number, *source, *out, pairs);
}

// Eight new pixels at a time. In a compact filter, each four find their pairs in one load.
VECTOR_INLINE void across_with(Filter filter, Image source, Image out, int bands, int pairs,
                               bool is_compact) {
    Vector rounding = V(set1_epi32)(1 << (filter.shift - 1));
    Vector shift = V(set1_epi32)(filter.shift);
    for (int x = 0; x < filter.count; x += 8) {
        Vector starts = LOAD(filter.starts + x);
        Vector offsets = SUBTRACT(starts, V(shuffle_epi32)(starts, 0));
        if (!is_compact)
            offsets = IN_BOTH_HALVES(0, 0, 0, 0, 4, 0, 0, 0, 8, 0, 0, 0, 12, 0, 0, 0);
        Vector picks = ADD(offsets | V(slli_epi32)(offsets, 16), pair_of(0x8000, 0x8001));
        Vector sums[3] = {rounding, rounding, rounding};
        for (ptrdiff_t pair = 0; pair < pairs; pair++) {
            Vector weights = LOAD(filter.weights + pair * filter.stride + x);
            UNROLLED for (int band = 0; band < bands; band++) {
                const u8 *line = row_of(&source, 0, band) + 2 * pair;
                Vector pixels = is_compact
                                    ? V(loadu2_m128i)((const Half *)(line + filter.starts[x + 4]),
                                                      (const Half *)(line + filter.starts[x]))
                                    : V(i32gather_epi32)((const int *)line, starts, 1);
                sums[band] =
                    ADD(sums[band], V(madd_epi16)(V(shuffle_epi8)(pixels, picks), weights));
            }
        }
        Vector first = V(packs_epi32)(V(srav_epi32)(sums[0], shift), V(srav_epi32)(sums[1], shift));
        Vector second = V(packs_epi32)(V(srav_epi32)(sums[2], shift), rounding);
        Vector bytes = V(permutevar8x32_epi32)(V(packus_epi16)(first, second),
                                               V(setr_epi32)(0, 4, 1, 5, 2, 6, 3, 7));
        _mm_storeu_si64(out.first + x, V(castsi256_si128)(bytes));
        if (bands == 3) {
            _mm_storeu_si64(row_of(&out, 0, 1) + x, _mm_srli_si128(V(castsi256_si128)(bytes), 8));
            _mm_storeu_si64(row_of(&out, 0, 2) + x, V(extracti128_si256)(bytes, 1));
        }
    }
}

TARGET static void filter_across(const Filter *filter, const Image *source, const Image *out,
                                 int row) {
    Image line = *out;
    line.first = row_of(out, row, 0);
    if (!filter->is_compact || source->bands == 1)
        across_with(*filter, *source, line, source->bands, filter->pairs, filter->is_compact);
    else if (filter->pairs == 1)
        across_with(*filter, *source, line, 3, 1, true);
    else if (filter->pairs == 2)
        across_with(*filter, *source, line, 3, 2, true);
    else
        across_with(*filter, *source, line, 3, filter->pairs, true);
}

const Loops *avx2_loops(void) {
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
    bool has_bit_instructions = __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
    return __builtin_cpu_supports("avx2") && has_bit_instructions ? &loops : NULL;
}

#endif
