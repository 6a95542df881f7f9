#include "pixels.h"

// Each pass rounds to bytes, so the order of the two shows in the result. As in resample.py, the
// pass across goes first where the source has under this share of the result's rows.
static const double WIDEN_FIRST_BELOW = 0.8;

Image turned(Image image, Turn turn) {
    if (turn.transposes)
        image = (Image){image.first,       image.height,   image.width,    image.bands,
                        image.column_step, image.row_step, image.band_step};
    if (turn.mirrors) {
        image.first += (image.width - 1) * image.column_step;
        image.column_step = -image.column_step;
    }
    if (turn.inverts) {
        image.first += (image.height - 1) * image.row_step;
        image.row_step = -image.row_step;
    }
    return image;
}

// In strips, so that the rows of a transposed source stay in the CPU's cache.
static void copy_in_any_layout(Image source, Image copy) {
    enum { STRIP = 32 };
    for (int left = 0; left < source.width; left += STRIP)
        for (int band = 0; band < source.bands; band++)
            for (int row = 0; row < source.height; row++) {
                const u8 *from = row_of(&source, row, band);
                u8 *to = row_of(&copy, row, band);
                for (int x = left; x < MIN(left + STRIP, source.width); x++)
                    to[x] = from[x * source.column_step];
            }
}

static void copy_row(const Image *source, int row, const Image *copy, int copy_row) {
    for (int band = 0; band < source->bands; band++)
        memcpy(row_of(copy, copy_row, band), row_of(source, row, band), source->width);
}

Image copy_planar(const Image *image, Buffer *buffer, const Loops *loops) {
    Image copy = planar_image(buffer, image->width, image->height, image->bands);
    if (!copy.first)
        return copy;
    if (image->column_step == 1) {
        for (int row = 0; row < image->height; row++)
            copy_row(image, row, &copy, row);
    } else if (image->bands == 3 && image->column_step == 3 && image->band_step == 1) {
        for (int row = 0; row < image->height; row++)
            loops->separate(row_of(image, row, 0), image->width, row_of(&copy, row, 0),
                            row_of(&copy, row, 1), row_of(&copy, row, 2));
    } else {
        copy_in_any_layout(*image, copy);
    }
    return copy;
}

void make_grey(Image *image) {
    int width = image->width;
    for (int row = 0; row < image->height; row++) {
        u8 *red = row_of(image, row, 0);
        const u8 *green = row_of(image, row, 1);
        const u8 *blue = row_of(image, row, 2);
        for (int x = 0; x < width; x++)
            red[x] = grey_of(red[x], green[x], blue[x]);
    }
    image->bands = 1;
}

static void reverse(u8 *bytes, int count) {
    u8 *end = bytes + count;
    for (; end - bytes >= 16; bytes += 8, end -= 8) {
        u64 head;
        u64 tail;
        memcpy(&head, bytes, 8);
        memcpy(&tail, end - 8, 8);
        memcpy(bytes, &(u64){__builtin_bswap64(tail)}, 8);
        memcpy(end - 8, &(u64){__builtin_bswap64(head)}, 8);
    }
    for (; end - bytes >= 2; bytes++, end--) {
        u8 head = bytes[0];
        bytes[0] = end[-1];
        end[-1] = head;
    }
}

static void write_row(const Loops *loops, const Image *source, int row, bool flips,
                      const Image *out, int out_row) {
    for (int band = 0; flips && band < source->bands; band++)
        reverse(row_of(source, row, band), out->width);
    int last = source->bands - 1;
    if (out->bands == 1)
        memcpy(row_of(out, out_row, 0), row_of(source, row, 0), out->width);
    else
        loops->interleave(row_of(source, row, 0), row_of(source, row, last / 2),
                          row_of(source, row, last), out->width, row_of(out, out_row, 0));
}

static bool write_resized(Resizer *resizer, const Loops *loops, const Image *source, Finish finish,
                          const Image *out) {
    Filter across;
    Filter down;
    if (!make_filter(&across, &resizer->filters[0], finish.interpolation, source->width,
                     finish.across, out->width) ||
        !make_filter(&down, &resizer->filters[1], finish.interpolation, source->height, finish.down,
                     out->height))
        return false;
    bool widens_first = source->height < WIDEN_FIRST_BELOW * out->height;
    int bands = source->bands;
    Image line = planar_image(&resizer->line, source->width + 2 * across.pairs, 1, bands);
    Image finished = planar_image(&resizer->finished_line, out->width, 1, bands);
    Image widened =
        planar_image(&resizer->widened, out->width, widens_first * source->height, bands);
    if (!line.first || !finished.first || !widened.first)
        return false;
    for (int row = 0; row < widened.height; row++) {
        copy_row(source, row, &line, 0);
        loops->filter_across(&across, &line, &widened, row);
    }
    for (int row = 0; row < out->height; row++) {
        if (widens_first) {
            loops->filter_down(&down, row, &widened, &finished);
        } else {
            loops->filter_down(&down, row, source, &line);
            loops->filter_across(&across, &line, &finished, 0);
        }
        write_row(loops, &finished, 0, finish.flips, out, row);
    }
    return true;
}

bool write_finished(Resizer *resizer, const Loops *loops, const Image *source, Finish finish,
                    const Image *out) {
    if (finish.interpolation != NO_RESIZE)
        return write_resized(resizer, loops, source, finish, out);
    if (source->width != out->width || source->height != out->height)
        return false;
    for (int row = 0; row < out->height; row++)
        write_row(loops, source, row, finish.flips, out, row);
    return true;
}
