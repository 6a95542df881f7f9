// Huffman decoding of three places in the coded data at once.
//
// Each code has to wait for the lookup of the one before it. So one loop takes turns among three
// streams, whose waits overlap. A stream decodes a batch of MCUs, and then its caller takes the
// result and begins its next batch.
#pragma once

#include "header.h"

enum {
    STREAMS = 3,
    LOOKUP_BITS = 10,  // Codes shorter than this are found by one lookup.
    BATCH_BLOCKS = 24, // The three batches' coefficients fit the L1 cache.
    // Two false tables follow the file's. They save the loop a test for each of these cases.
    FULL_TABLE = HUFFMAN_TABLES,                   // Has no code: the batch is full.
    IDLE_TABLE,                                    // Takes no bits: the stream has no work.
    SPARE_ENTRY = (IDLE_TABLE + 1) << LOOKUP_BITS, // Holds the answer for a long code.
    IDLE_PLACE = BATCH_BLOCKS * 64 + 1,
};

// What a lookup says of a code and the value after it.
typedef struct {
    u8 bits;   // That both take.
    u8 passed; // The coefficients that they pass. 0 means that the lookup has no answer.
    u16 bias;  // What to add to those bits, read as a number, to get the value.
} Answer;

// For the codes that are too long for the lookup, by their length.
typedef struct {
    u32 ends[17];    // One more than the last code.
    i32 offsets[17]; // Added to a code, it gives its place in `symbols`.
    const u8 *symbols;
} LongCodes;

// What to do at one coefficient of a batch.
typedef struct {
    _Alignas(8) u16 table; // Where in `lookup` its table begins.
    u16 limit;             // No code leads past this place, which begins the next block.
    u16 slot;              // Where in the batch the coefficient before it is stored.
} Place;

typedef struct {
    u32 bit;          // The next one to read.
    u32 place;        // The next coefficient of the batch: 64 times its block, plus its number.
    u32 bad_code_end; // Just after the start of the last code that no table has, or 0.
    int mcus;         // In the batch.
} Stream;

typedef struct {
    _Alignas(64) i16 coefficients[STREAMS][BATCH_BLOCKS + 1][64]; // Idle streams fill the last.
    Answer lookup[SPARE_ENTRY + 1];
    Place places[IDLE_PLACE + 1];
    u32 block_ends[STREAMS][BATCH_BLOCKS + 1]; // The bit after each block of the batch.
    LongCodes long_codes[HUFFMAN_TABLES];
    Stream streams[STREAMS];
    int mcu_blocks;
    int batch_mcus;
    u64 layout;     // Stands for the slots and the blocks' tables that `places` was made for.
    const u8 *data; // The coded data, without stuffed zeros and restart markers.
    u32 bits;       // How much of it is there.
    bool is_whole;
    const u32 *restarts; // The bit where each restart interval begins, and then `bits`.
} Huffman;

// Call it once, before the first file.
void prepare_false_tables(Huffman *huffman);

// `slots` says where in a block each coefficient is stored, in zigzag order.
bool prepare_tables(Huffman *huffman, const Header *header, const u8 slots[64]);

// Copy the coded data into `buffer`, at least up to `wanted_bits`, as `Huffman.data` has it.
bool unstuff(Huffman *huffman, const Header *header, Buffer *buffer, u32 wanted_bits);

// Let a stream decode these MCUs next, or as many as a batch holds. With none it idles.
static inline bool begin_batch(Huffman *huffman, Stream *stream, int mcus) {
    stream->mcus = MIN(mcus, huffman->batch_mcus);
    // A short batch starts late, so that all batches end at one place.
    stream->place = (huffman->batch_mcus - stream->mcus) * huffman->mcu_blocks * 64;
    if (!mcus) {
        stream->place = IDLE_PLACE;
        stream->bit = 0;
    }
    return mcus > 0;
}

// The number of the first block of a stream's batch, in `coefficients` and `block_ends`.
INLINE int first_block(const Huffman *huffman, const Stream *stream) {
    return (huffman->batch_mcus - stream->mcus) * huffman->mcu_blocks;
}

// At least 57 bits from `bit` on, at the top of a word.
INLINE u64 peek(const u8 *data, u32 bit) {
    u64 word;
    memcpy(&word, data + (bit >> 3), sizeof word);
    return __builtin_bswap64(word) << (bit & 7);
}

// Of the value, the answer needs only the first bit, which says whether it is positive.
INLINE Answer answer_for(int table, int symbol, int length, u32 code, bool positive) {
    int size = symbol & 15;
    int zeros = symbol >> 4;
    bool ends_block = table >= FIRST_AC_TABLE && !size && zeros != 15;
    u32 passed = ends_block ? 64 : zeros + 1;
    u32 bias = -(code << size) - (positive ? 0 : (1 << size) - 1);
    return (Answer){length + size, passed, bias};
}

INLINE Answer long_answer(const Huffman *huffman, int table, u64 word) {
    const LongCodes *codes = &huffman->long_codes[table];
    for (int length = LOOKUP_BITS; length <= 16; length++) {
        u32 code = word >> (64 - length);
        if (code < codes->ends[length]) {
            int symbol = codes->symbols[(i32)code + codes->offsets[length]];
            return answer_for(table, symbol, length, code, word << length >> 63);
        }
    }
    return (Answer){0};
}

INLINE i16 value_of(u64 word, u64 bits, u16 bias) {
    return (word >> (-bits & 63)) + bias;
}

// Two codes of one stream, or false if its batch is full. No branch depends on where a block ends,
// since `places` picks the table. It keeps either the coefficients or the ends of the blocks.
INLINE bool take_two_codes(Huffman *huffman, const u8 *data, int stream, u32 *bit, u64 *place,
                           bool keeps_coefficients) {
    const Place *places = huffman->places;
    Answer *lookup = huffman->lookup;
    u64 word = peek(data, *bit);
    UNROLLED for (int turn = 0; turn < 2; turn++) {
        u64 entry = places[*place].table + (word >> (64 - LOOKUP_BITS));
        u64 passed = lookup[entry].passed;
        if (RARELY(!passed)) {
            if (entry >> LOOKUP_BITS == FULL_TABLE)
                return false;
            Answer answer = long_answer(huffman, entry >> LOOKUP_BITS, word);
            if (!answer.passed && *bit + 8 <= huffman->bits) // Any bits may fill the last byte.
                huffman->streams[stream].bad_code_end = *bit + 1;
            entry = SPARE_ENTRY;
            lookup[entry] = answer.passed ? answer : (Answer){16, 1, 0};
            passed = lookup[entry].passed;
        }
        u64 bits = lookup[entry].bits;
        u64 limit = places[*place].limit;
        *bit += bits;
        if (!keeps_coefficients)
            huffman->block_ends[stream][*place >> 6] = *bit;
        *place = MIN(*place + passed, limit);
        if (keeps_coefficients) {
            i16 *batch = (i16 *)huffman->coefficients[stream];
            batch[places[*place].slot] = value_of(word, bits, lookup[entry].bias);
        }
        word <<= bits;
    }
    return true;
}

// Run the streams until one has a full batch, and return its number. One of them must have work.
// The streams are written out, because GCC keeps their state in memory if it is given a loop.
#define EACH_STREAM(DO) DO(0) DO(1) DO(2)
#define TAKE_UP(n)                                                                                 \
    u32 bit##n = huffman->streams[n].bit;                                                          \
    u64 place##n = huffman->streams[n].place;
#define TAKE_TURN(n)                                                                               \
    if (RARELY(!take_two_codes(huffman, data, n, &bit##n, &place##n, keeps_coefficients))) {       \
        full = n;                                                                                  \
        break;                                                                                     \
    }
#define PUT_DOWN(n)                                                                                \
    huffman->streams[n].bit = bit##n;                                                              \
    huffman->streams[n].place = place##n;

INLINE int run_streams(Huffman *huffman, bool keeps_coefficients) {
    const u8 *data = huffman->data;
    int full;
    EACH_STREAM(TAKE_UP)
    for (;;) {
        EACH_STREAM(TAKE_TURN)
    }
    EACH_STREAM(PUT_DOWN)
    return full;
}
