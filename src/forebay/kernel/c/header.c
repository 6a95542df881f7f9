#include "header.h"

enum {
    BASELINE_FRAME = 0xC0,
    EXTENDED_FRAME = 0xC1,
    HUFFMAN_SEGMENT = 0xC4,
    SCAN = 0xDA,
    QUANTISER_SEGMENT = 0xDB,
    RESTART_INTERVAL = 0xDD,
    JFIF_NOTE = 0xE0,
    EXIF_NOTE = 0xE1,
    ADOBE_NOTE = 0xEE,
    LAST_NOTE = 0xEF,
    COMMENT = 0xFE,
};
enum {
    SHORTEST_SIDE = 8,      // libjpeg-turbo upsamples narrower images in another way.
    LONGEST_SIDE = 65500,   // libjpeg-turbo refuses a longer one.
    LARGEST_FILE = 1 << 28, // Offsets in bits then fit 32 bits, with room to spare.
};

// What the segments before the scan say, besides what goes straight into the `Header`.
typedef struct {
    const u8 *frame;
    const u8 *quantisers[4];
    bool not_ycbcr;
} Segments;

static int read_16_bits(const u8 *bytes) {
    return bytes[0] << 8 | bytes[1];
}

static bool begins_with(const u8 *body, int length, const char *text, int count) {
    return length >= count && !memcmp(body, text, count);
}

static bool read_frame(Header *header, Segments *segments, const u8 *body, int length) {
    if (segments->frame || length < 6 || length != 6 + 3 * body[5] || body[0] != 8)
        return false;
    segments->frame = body;
    header->height = read_16_bits(body + 1);
    header->width = read_16_bits(body + 3);
    header->bands = body[5];
    return (header->bands == 1 || header->bands == 3) &&
           MIN(header->width, header->height) >= SHORTEST_SIDE &&
           MAX(header->width, header->height) <= LONGEST_SIDE;
}

static bool read_huffman_tables(Header *header, const u8 *body, int length) {
    while (length) {
        if (length < 17 || body[0] & 0xEC)
            return false;
        int symbols = 0;
        for (int bits = 1; bits <= 16; bits++)
            symbols += body[bits];
        if (symbols > 256 || 17 + symbols > length)
            return false;
        header->huffman_tables[(body[0] >> 4) * FIRST_AC_TABLE + (body[0] & 3)] = body + 1;
        body += 17 + symbols;
        length -= 17 + symbols;
    }
    return true;
}

static bool read_quantisers(Segments *segments, const u8 *body, int length) {
    for (int at = 0; at < length; at += 65) {
        if (length - at < 65 || body[at] > 3) // A larger number marks a table of 16 bits.
            return false;
        segments->quantisers[body[at]] = body + at + 1;
    }
    return true;
}

static bool read_segment(Header *header, Segments *segments, int marker, const u8 *body,
                         int length) {
    switch (marker) {
    case BASELINE_FRAME:
    case EXTENDED_FRAME:
        return read_frame(header, segments, body, length);
    case HUFFMAN_SEGMENT:
        return read_huffman_tables(header, body, length);
    case QUANTISER_SEGMENT:
        return read_quantisers(segments, body, length);
    case RESTART_INTERVAL:
        header->restart_mcus = length == 2 ? read_16_bits(body) : 0;
        return length == 2;
    case JFIF_NOTE: // libjpeg-turbo complains of any version but 1.
        return !begins_with(body, length, "JFIF", 5) || (length >= 14 && body[5] == 1);
    case EXIF_NOTE:
        if (!header->exif && length > 6 && begins_with(body, length, "Exif", 5)) {
            header->exif = body + 6;
            header->exif_size = length - 6;
        }
        return true;
    case ADOBE_NOTE:
        segments->not_ycbcr |= length >= 12 && !memcmp(body, "Adobe", 5) && body[11] != 1;
        return true;
    default:
        return (marker > JFIF_NOTE && marker <= LAST_NOTE) || marker == COMMENT;
    }
}

// `in_frame` is the component's id, sampling and quantisers, and `in_scan` its id and tables.
static bool read_component(Header *header, const Segments *segments, int number, const u8 *in_frame,
                           const u8 *in_scan) {
    int across = in_frame[1] >> 4;
    int down = in_frame[1] & 15;
    if (in_scan[0] != in_frame[0] || in_frame[2] > 3 || in_scan[1] & 0xCC)
        return false;
    if (MIN(across, down) < 1 || MAX(across, down) > 4)
        return false;
    Component *component = &header->components[number];
    *component = (Component){
        .blocks_across = header->bands == 1 ? 1 : across,
        .blocks_down = header->bands == 1 ? 1 : down,
        .dc_table = in_scan[1] >> 4,
        .ac_table = FIRST_AC_TABLE + (in_scan[1] & 15),
        .quantisers = segments->quantisers[in_frame[2]],
    };
    for (int row = 0; row < component->blocks_down; row++)
        for (int column = 0; column < component->blocks_across; column++) {
            if (header->mcu_blocks == MOST_MCU_BLOCKS)
                return false;
            header->blocks[header->mcu_blocks++] = (McuBlock){number, column, row};
        }
    return component->quantisers && header->huffman_tables[component->dc_table] &&
           header->huffman_tables[component->ac_table];
}

// Whether the colours are YCbCr at 4:4:4, 4:2:2, 4:2:0, 4:4:0 or 4:1:1.
static bool has_usual_colours(const Header *header, const Segments *segments) {
    const u8 *first = segments->frame + 6;
    const Component *luma = &header->components[0];
    const Component *chroma = &header->components[1];
    bool distinct_ids = first[0] != first[3] && first[0] != first[6] && first[3] != first[6];
    bool named_rgb = first[0] == 'R';
    if (segments->not_ycbcr || named_rgb || !distinct_ids || first[4] != first[7])
        return false;
    if (luma->blocks_across % chroma->blocks_across || luma->blocks_down % chroma->blocks_down)
        return false;
    int wider = luma->blocks_across / chroma->blocks_across;
    int taller = luma->blocks_down / chroma->blocks_down;
    return (wider <= 2 && taller <= 2) || (wider == 4 && taller == 1);
}

static bool read_scan(Header *header, const Segments *segments, const u8 *body, int length) {
    if (!segments->frame || length != 4 + 2 * header->bands || body[0] != header->bands)
        return false;
    if (memcmp(body + length - 3, (u8[]){0, 63, 0}, 3)) // All coefficients, with all their bits.
        return false;
    for (int at = 0; at < header->bands; at++)
        if (!read_component(header, segments, at, segments->frame + 6 + 3 * at, body + 1 + 2 * at))
            return false;
    if (header->bands == 3 && !has_usual_colours(header, segments))
        return false;
    header->mcus_across = DIVIDE_UP(header->width, 8 * header->components[0].blocks_across);
    header->mcus_down = DIVIDE_UP(header->height, 8 * header->components[0].blocks_down);
    int mcus = header->mcus_across * header->mcus_down;
    if (!header->restart_mcus || header->restart_mcus > mcus)
        header->restart_mcus = mcus;
    // A block takes two bits or more. So a small file cannot ask for much memory or time.
    return (size_t)mcus * header->mcu_blocks <= 4 * header->coded_size;
}

bool read_header(Header *header, const u8 *file, size_t size) {
    *header = (Header){0};
    Segments segments = {0};
    if (size < 2 || size > LARGEST_FILE || file[0] != 0xFF || file[1] != 0xD8)
        return false;
    for (size_t at = 2; at + 4 <= size && file[at] == 0xFF;) {
        int marker = file[at + 1];
        int length = read_16_bits(file + at + 2) - 2;
        const u8 *body = file + at + 4;
        at += 4 + length;
        if (length < 0 || at > size)
            return false;
        if (marker == SCAN) {
            header->coded = file + at;
            header->coded_size = size - at;
            return read_scan(header, &segments, body, length);
        }
        if (!read_segment(header, &segments, marker, body, length))
            return false;
    }
    return false;
}
