#include "adjust.h"

enum { BELL_BITS = 15, FINE_BITS = 7 }; // Between a blur's passes, a value keeps 7 more bits.

u64 adjust(const Loops *loops, Adjustment adjustment, double amount, u8 *pixels, size_t count) {
    u64 sum = 0;
    for (size_t start = 0; start < count; start += COLOUR_RUN) {
        u8 bands[3][COLOUR_RUN];
        int run = MIN(count - start, COLOUR_RUN);
        loops->separate(pixels + 3 * start, run, bands[0], bands[1], bands[2]);
        if (adjustment == SUM_GREYS) {
            sum += loops->sum_greys(bands[0], bands[1], bands[2], run);
            continue;
        }
        if (adjustment == SATURATE)
            loops->saturate(bands[0], bands[1], bands[2], run, amount);
        else
            loops->turn_hue(bands[0], bands[1], bands[2], run, amount);
        loops->interleave(bands[0], bands[1], bands[2], run, pixels + 3 * start);
    }
    return sum;
}

INLINE void look_up_with(Image source, const u8 *tables, size_t entry_size, Image out) {
    for (int row = 0; row < source.height; row++)
        for (int band = 0; band < source.bands; band++) {
            const u8 *table = tables + band * 256 * entry_size;
            const u8 *from = row_of(&source, row, band);
            u8 *to = row_of(&out, row, band);
            UNROLLED for (ptrdiff_t x = 0; x < source.width; x++) {
                memcpy(to + x * out.column_step, table + from[x * source.column_step] * entry_size,
                       entry_size);
            }
        }
}

void look_up(const Image *source, const u8 *tables, int entry_size, const Image *out) {
    if (entry_size == 1)
        look_up_with(*source, tables, 1, *out);
    else if (entry_size == 2)
        look_up_with(*source, tables, 2, *out);
    else
        look_up_with(*source, tables, 4, *out);
}

static int mirrored(int at, int count) {
    return at < 0 ? -at : at < count ? at : 2 * (count - 1) - at;
}

// A bell's middle weight is counted for both of its sides, so it is halved. It is even.
static u16 weight_of(Bell bell, int distance) {
    return distance ? bell.weights[distance] : bell.weights[0] / 2;
}

bool blur(const Loops *loops, const Image *source, Bell across, Bell down, const Image *out) {
    if (MIN(across.count, down.count) < 1 || across.count > source->width ||
        down.count > source->height)
        return false;
    ptrdiff_t bands = source->bands;
    ptrdiff_t count = source->width * bands;
    ptrdiff_t margin = (across.count - 1) * bands;
    u32 *sums = malloc(count * sizeof(u32) + (count + 2 * margin) * sizeof(u16));
    if (!sums)
        return false;
    u16 *line = (u16 *)(sums + count) + margin;
    for (int row = 0; row < source->height; row++) {
        memset(sums, 0, count * sizeof *sums);
        for (int distance = 0; distance < down.count; distance++)
            loops->add_byte_rows(sums, row_of(source, mirrored(row - distance, source->height), 0),
                                 row_of(source, mirrored(row + distance, source->height), 0),
                                 weight_of(down, distance), count);
        for (ptrdiff_t x = 0; x < count; x++)
            line[x] = sums[x] >> (BELL_BITS - FINE_BITS);
        for (int distance = 1; distance < across.count; distance++) {
            ptrdiff_t offset = distance * bands;
            memcpy(line - offset, line + offset, bands * sizeof *line);
            memcpy(line + count - bands + offset, line + count - bands - offset,
                   bands * sizeof *line);
        }
        memset(sums, 0, count * sizeof *sums);
        for (int distance = 0; distance < across.count; distance++)
            loops->add_fine_rows(sums, line - distance * bands, line + distance * bands,
                                 weight_of(across, distance), count);
        u8 *results = row_of(out, row, 0);
        for (ptrdiff_t x = 0; x < count; x++)
            results[x] = (sums[x] + (1 << (BELL_BITS + FINE_BITS - 1))) >> (BELL_BITS + FINE_BITS);
    }
    free(sums);
    return true;
}
