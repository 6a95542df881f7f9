#include "crop.h"

// The MCUs under a box, and their components' samples.
typedef struct {
    Box mcus;
    Box box;      // In the luma samples of these MCUs.
    int sides[3]; // How many samples a side of each component's blocks has at this scale.
    int wider;    // How many luma samples there are for one of chroma, across and down.
    int taller;
    bool blends;     // Whether chroma is interpolated to full size. If not, it is repeated.
    Image planes[3]; // Their sizes leave out what the MCUs have past the image's edges.
    i16 quantisers[3][64];
} Patch;

// The part of a row of MCUs that one stream is decoding, from one entry point up to the next.
typedef struct {
    int row;
    int column; // Of the first MCU of the stream's batch.
    int end;
    u16 dc[3];
} Run;

// Follows libjpeg-turbo's choices. At a reduced scale it gives 4:2:0 chroma a larger inverse DCT
// instead of upsampling it, and at an eighth it never interpolates.
static void choose_sampling(Patch *patch, const Header *header, int scale) {
    const Component *luma = &header->components[0];
    const Component *chroma = &header->components[header->bands - 1];
    int wider = luma->blocks_across / chroma->blocks_across;
    int taller = luma->blocks_down / chroma->blocks_down;
    int enlarged = scale > 1 && wider == 2 && taller == 2 ? 2 : 1;
    for (int band = 0; band < header->bands; band++)
        patch->sides[band] = 8 / scale * (band ? enlarged : 1);
    patch->wider = wider / enlarged;
    patch->taller = taller / enlarged;
    patch->blends = scale < 8 && patch->wider <= 2;
}

static bool plan_patch(Patch *patch, Jpeg *jpeg, int scale, Box box) {
    const Header *header = &jpeg->header;
    int width = DIVIDE_UP(header->width, scale);
    int height = DIVIDE_UP(header->height, scale);
    if (MIN(header->width, header->height) < 8 * scale || MIN(box.left, box.top) < 0)
        return false;
    if (MIN(box.width, box.height) < 1 || box.width > width - box.left ||
        box.height > height - box.top)
        return false;
    choose_sampling(patch, header, scale);
    int mcu_width = patch->sides[0] * header->components[0].blocks_across;
    int mcu_height = patch->sides[0] * header->components[0].blocks_down;
    int side_margin = patch->wider == 2; // Interpolating needs the chroma next to the box too.
    int top_margin = patch->taller == 2;
    int left = MAX(box.left - side_margin, 0) / mcu_width;
    int top = MAX(box.top - top_margin, 0) / mcu_height;
    int right = DIVIDE_UP(MIN(box.left + box.width + side_margin, width), mcu_width);
    int bottom = DIVIDE_UP(MIN(box.top + box.height + top_margin, height), mcu_height);
    patch->mcus = (Box){left, top, right - left, bottom - top};
    patch->box =
        (Box){box.left - left * mcu_width, box.top - top * mcu_height, box.width, box.height};
    for (int band = 0; band < header->bands; band++) {
        int wider = band ? patch->wider : 1;
        int taller = band ? patch->taller : 1;
        Image *plane = &patch->planes[band];
        *plane = planar_image(&jpeg->components[band], patch->mcus.width * mcu_width / wider,
                              patch->mcus.height * mcu_height / taller, 1);
        if (!plane->first)
            return false;
        plane->width = MIN(plane->width, DIVIDE_UP(width - left * mcu_width, wider));
        plane->height = MIN(plane->height, DIVIDE_UP(height - top * mcu_height, taller));
        for (int number = 0; number < 64; number++) {
            int slot = jpeg->loops->slots[number];
            patch->quantisers[band][slot] = header->components[band].quantisers[number];
        }
    }
    return true;
}

// At an eighth of the size a block is one sample: its mean.
static bool store_means(const BlockRow *blocks) {
    for (int block = 0; block < blocks->count; block++) {
        int dc = blocks->coefficients[block * blocks->coefficients_step];
        int mean = (dc * blocks->quantisers[0] + 4) >> 3;
        if (abs(mean) >= 512) // libjpeg-turbo wraps around.
            return false;
        blocks->samples[block * blocks->samples_step] = clamped(mean + 128);
    }
    return true;
}

// Turn a stream's batch into samples, leaving out the MCUs before the patch, and empty it.
static bool store_batch(Patch *patch, Jpeg *jpeg, int number, Run *run) {
    const Header *header = &jpeg->header;
    const Stream *stream = &jpeg->huffman.streams[number];
    i16(*batch)[64] = jpeg->huffman.coefficients[number] + first_block(&jpeg->huffman, stream);
    int mcu_blocks = header->mcu_blocks;
    for (int mcu = 0; mcu < stream->mcus; mcu++)
        for (int block = 0; block < mcu_blocks; block++) {
            u16 *dc = &run->dc[header->blocks[block].component];
            *dc += batch[mcu * mcu_blocks + block][0];
            batch[mcu * mcu_blocks + block][0] = *dc;
        }
    int skipped = MAX(patch->mcus.left - run->column, 0);
    for (int block = 0; block < mcu_blocks && skipped < stream->mcus; block++) {
        McuBlock place = header->blocks[block];
        const Component *component = &header->components[place.component];
        const Image *plane = &patch->planes[place.component];
        int side = patch->sides[place.component];
        int row = (run->row - patch->mcus.top) * component->blocks_down + place.row;
        int mcu = run->column + skipped - patch->mcus.left;
        BlockRow blocks = {
            .coefficients = batch[skipped * mcu_blocks + block],
            .coefficients_step = 64 * mcu_blocks,
            .quantisers = patch->quantisers[place.component],
            .count = stream->mcus - skipped,
            .samples = row_of(plane, row * side, 0) +
                       (mcu * component->blocks_across + place.column) * side,
            .samples_step = component->blocks_across * side,
            .row_step = plane->row_step,
        };
        if (!(side == 1 ? store_means(&blocks) : jpeg->loops->inverse_dct(&blocks, side)))
            return false;
    }
    memset(batch, 0, stream->mcus * mcu_blocks * sizeof *batch);
    run->column += stream->mcus;
    return true;
}

// How many MCUs the run can decode next: up to its end, or to the next restart marker.
static int next_mcus(Run *run, Stream *stream, const Header *header) {
    int since_restart = (run->row * header->mcus_across + run->column) % header->restart_mcus;
    if (!since_restart) {
        stream->bit = ROUND_UP(stream->bit, 8);
        memset(run->dc, 0, sizeof run->dc);
    }
    return MIN(run->end - run->column, header->restart_mcus - since_restart);
}

static bool decode_mcus(Patch *patch, Jpeg *jpeg) {
    Huffman *huffman = &jpeg->huffman;
    const Header *header = &jpeg->header;
    Spacing spacing = spacing_of(header);
    int right = patch->mcus.left + patch->mcus.width;
    int bottom = patch->mcus.top + patch->mcus.height;
    u32 last_bit = bottom < header->mcus_down ? jpeg->points[bottom * spacing.per_row].bit : ~0u;
    if (!unstuff(huffman, header, &jpeg->coded, last_bit))
        return false;
    int first_point = patch->mcus.left / spacing.mcus_apart;
    int runs_per_row = DIVIDE_UP(right, spacing.mcus_apart) - first_point;
    int begun = 0;
    Run runs[STREAMS] = {0};
    memset(huffman->coefficients, 0, sizeof huffman->coefficients);
    memset(huffman->streams, 0, sizeof huffman->streams);
    for (int started = 0, busy = STREAMS; busy;) {
        int number = started < STREAMS ? started++ : jpeg->loops->read_coefficients(huffman);
        Stream *stream = &huffman->streams[number];
        Run *run = &runs[number];
        if (stream->bit > huffman->bits || stream->bad_code_end)
            return false;
        if (!store_batch(patch, jpeg, number, run))
            return false;
        if (run->column == run->end && begun < runs_per_row * patch->mcus.height) {
            int row = patch->mcus.top + begun / runs_per_row;
            int point_number = first_point + begun++ % runs_per_row;
            int column = point_number * spacing.mcus_apart;
            EntryPoint point = jpeg->points[row * spacing.per_row + point_number];
            if (point.bit > huffman->bits)
                return false;
            stream->bit = point.bit;
            *run = (Run){row,
                         column,
                         MIN(right, column + spacing.mcus_apart),
                         {point.dc[0], point.dc[1], point.dc[2]}};
        }
        busy -= !begin_batch(huffman, stream, next_mcus(run, stream, header));
    }
    return true;
}

// A row of chroma with a sample for each one of luma. `spare` is where it is made, if need be.
static const u8 *chroma_row(const Patch *patch, const Loops *loops, int band, int row,
                            const Image *spare) {
    const Image *plane = &patch->planes[band];
    int near = row / patch->taller;
    const u8 *stored = row_of(plane, near, 0);
    u8 *full = row_of(spare, band - 1, 0);
    if (patch->wider == 1 && (patch->taller == 1 || !patch->blends))
        return stored;
    if (!patch->blends) {
        for (int x = 0; x < plane->width * patch->wider; x++)
            full[x] = stored[x >> (patch->wider / 2)];
        return full;
    }
    int beside = row % 2 ? MIN(near + 1, plane->height - 1) : MAX(near - 1, 0);
    ChromaRow chroma = {
        .near = stored,
        .far = patch->taller == 2 ? row_of(plane, beside, 0) : stored,
        .count = plane->width,
        .widens = patch->wider == 2,
        .heightens = patch->taller == 2,
        .is_lower = row % 2,
    };
    loops->upsample(&chroma, (i16 *)row_of(spare, 2, 0), full);
    return full;
}

static bool convert_colours(const Patch *patch, Jpeg *jpeg, Image *pixels) {
    Box box = patch->box;
    // Two rows of chroma, and the sums that `upsample` needs.
    Image spare = planar_image(&jpeg->chroma_rows, patch->planes[0].width + ROW_SLACK, 3, 1);
    *pixels = planar_image(&jpeg->colours, box.width, box.height, 3);
    if (!spare.first || !pixels->first)
        return false;
    for (int row = 0; row < box.height; row++) {
        const u8 *luma = row_of(&patch->planes[0], box.top + row, 0);
        const u8 *blue = chroma_row(patch, jpeg->loops, 1, box.top + row, &spare);
        const u8 *red = chroma_row(patch, jpeg->loops, 2, box.top + row, &spare);
        jpeg->loops->to_rgb(luma + box.left, blue + box.left, red + box.left, pixels, row);
    }
    return true;
}

bool decode_box(Jpeg *jpeg, int scale, Box box, Image *pixels) {
    Patch patch;
    if (scale != 1 && scale != 2 && scale != 4 && scale != 8)
        return false;
    if (!plan_patch(&patch, jpeg, scale, box) || !decode_mcus(&patch, jpeg))
        return false;
    if (jpeg->header.bands == 3)
        return convert_colours(&patch, jpeg, pixels);
    *pixels = patch.planes[0];
    pixels->first = row_of(pixels, patch.box.top, 0) + patch.box.left;
    pixels->width = box.width;
    pixels->height = box.height;
    return true;
}
