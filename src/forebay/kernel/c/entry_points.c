#include "entry_points.h"

// So the entry points take about 1% of the file. Four times as many would save a tenth of the time.
enum { CODED_BYTES_A_POINT = 1000 };

// The blocks that one stream has passed.
typedef struct {
    u32 *starts; // The bit at which each begins, and then the bit after the last.
    u32 count;
    u32 stop; // The stream begins no batch at or after this bit.
} Trail;

Spacing spacing_of(const Header *header) {
    int wanted_per_row = header->coded_size / CODED_BYTES_A_POINT / header->mcus_down;
    int mcus_apart = DIVIDE_UP(header->mcus_across, MAX(wanted_per_row, 1));
    int per_row = DIVIDE_UP(header->mcus_across, mcus_apart);
    return (Spacing){mcus_apart, per_row, (size_t)per_row * header->mcus_down};
}

// Add the blocks of a stream's full batch to its trail.
static void extend(Trail *trail, const Huffman *huffman, int number) {
    const Stream *stream = &huffman->streams[number];
    int blocks = stream->mcus * huffman->mcu_blocks;
    const u32 *ends = huffman->block_ends[number] + first_block(huffman, stream);
    memcpy(trail->starts + trail->count + 1, ends, blocks * sizeof *ends);
    trail->count += blocks;
}

// Run the busy streams until each has reached its stop or passed `most_blocks`.
static void follow(Trail *trails, Huffman *huffman, const Loops *loops, int busy, u32 most_blocks) {
    while (busy) {
        int number = loops->find_block_ends(huffman);
        Stream *stream = &huffman->streams[number];
        Trail *trail = &trails[number];
        extend(trail, huffman, number);
        bool goes_on = stream->bit < trail->stop && trail->count < most_blocks;
        busy -= !begin_batch(huffman, stream, goes_on ? BATCH_BLOCKS : 0);
    }
}

// Without restart markers, only the first MCU's start is known. Each other stream guesses that an
// MCU starts where it does, and soon falls in step with the true codes. Once the first trail ends
// an MCU at a bit where another did, the rest of that other trail is true too.
static const u32 *find_blocks_by_guessing(Huffman *huffman, const Loops *loops, Buffer *buffer,
                                          u32 blocks) {
    size_t trail_size = blocks + BATCH_BLOCKS + 1;
    u32 *memory = reserve(buffer, STREAMS * trail_size * sizeof *memory);
    if (!memory)
        return NULL;
    Trail trails[STREAMS];
    u32 share = huffman->bits / STREAMS;
    for (int number = 0; number < STREAMS; number++) {
        trails[number] = (Trail){memory + number * trail_size, 0, share * (number + 1)};
        trails[number].starts[0] = share * number;
        huffman->streams[number] = (Stream){.bit = share * number};
        begin_batch(huffman, &huffman->streams[number], BATCH_BLOCKS);
    }
    follow(trails, huffman, loops, STREAMS, blocks);

    Trail *truth = &trails[0];
    truth->stop = 0; // From here on, it takes one batch at a time.
    int next = 1;
    u32 skipped = 0; // The blocks of the next trail that begin before the true one's end.
    while (truth->count < blocks) {
        u32 bit = truth->starts[truth->count];
        const Trail *guess = next < STREAMS ? &trails[next] : NULL;
        while (guess && skipped < guess->count && guess->starts[skipped] < bit)
            skipped += huffman->mcu_blocks;
        if (guess && (skipped == guess->count || guess->starts[skipped] == bit)) {
            u32 taken = MIN(guess->count - skipped, blocks - truth->count);
            if (taken && huffman->streams[next].bad_code_end > bit)
                return NULL;
            memcpy(truth->starts + truth->count + 1, guess->starts + skipped + 1,
                   taken * sizeof bit);
            truth->count += taken;
            next++;
            skipped = 0;
        } else if (bit < huffman->bits) {
            huffman->streams[0].bit = bit;
            begin_batch(huffman, &huffman->streams[0], BATCH_BLOCKS);
            follow(trails, huffman, loops, 1, blocks);
        } else {
            return NULL;
        }
    }
    bool ends_with_the_data = ROUND_UP(truth->starts[blocks], 8) == huffman->bits;
    return ends_with_the_data && !huffman->streams[0].bad_code_end ? truth->starts : NULL;
}

// Each restart interval begins at a known byte, so the streams take one interval after another.
static const u32 *find_blocks_by_restarts(Huffman *huffman, const Loops *loops, Buffer *buffer,
                                          u32 blocks, u32 interval_blocks) {
    u32 *starts = reserve(buffer, (blocks + (size_t)1) * sizeof *starts);
    if (!starts)
        return NULL;
    Trail trails[STREAMS] = {0};
    u32 blocks_due[STREAMS] = {0};
    u32 intervals = DIVIDE_UP(blocks, interval_blocks);
    u32 next = 0;
    memset(huffman->streams, 0, sizeof huffman->streams);
    for (int started = 0, busy = STREAMS; busy;) {
        int number = started < STREAMS ? started++ : loops->find_block_ends(huffman);
        Stream *stream = &huffman->streams[number];
        Trail *trail = &trails[number];
        if (stream->mcus)
            extend(trail, huffman, number);
        bool is_done = trail->count == blocks_due[number];
        if (stream->bad_code_end || stream->bit > trail->stop)
            return NULL;
        if (is_done && ROUND_UP(stream->bit, 8) != trail->stop)
            return NULL;
        if (is_done && next < intervals) {
            *trail = (Trail){starts + next * interval_blocks, 0, huffman->restarts[next + 1]};
            blocks_due[number] = MIN(interval_blocks, blocks - next * interval_blocks);
            stream->bit = huffman->restarts[next++];
        }
        int mcus = (blocks_due[number] - trail->count) / huffman->mcu_blocks;
        busy -= !begin_batch(huffman, stream, mcus);
    }
    for (u32 interval = 0; interval < intervals; interval++)
        starts[interval * interval_blocks] = huffman->restarts[interval];
    return starts;
}

// The first code of a block gives the difference between its DC coefficient and the one before.
INLINE int dc_difference(const Huffman *huffman, int table, u32 bit) {
    u64 word = peek(huffman->data, bit);
    Answer answer = huffman->lookup[(table << LOOKUP_BITS) + (word >> (64 - LOOKUP_BITS))];
    if (RARELY(!answer.passed))
        answer = long_answer(huffman, table, word);
    return value_of(word, answer.bits, answer.bias);
}

bool find_entry_points(Huffman *huffman, const Header *header, const Loops *loops, Buffer *buffer,
                       EntryPoint *points) {
    u32 blocks = header->mcus_across * header->mcus_down * header->mcu_blocks;
    u32 interval_blocks = header->restart_mcus * header->mcu_blocks;
    const u32 *starts =
        interval_blocks < blocks
            ? find_blocks_by_restarts(huffman, loops, buffer, blocks, interval_blocks)
            : find_blocks_by_guessing(huffman, loops, buffer, blocks);
    if (!starts)
        return false;
    int mcus_apart = spacing_of(header).mcus_apart;
    u16 dc[3] = {0}; // They wrap around, as libjpeg-turbo's coefficients do.
    int until_restart = 0;
    for (int row = 0; row < header->mcus_down; row++)
        for (int column = 0; column < header->mcus_across;) {
            if (!until_restart) {
                memset(dc, 0, sizeof dc);
                until_restart = header->restart_mcus;
            }
            if (column % mcus_apart == 0)
                *points++ = (EntryPoint){*starts, {dc[0], dc[1], dc[2]}};
            int until_point = MIN(mcus_apart - column % mcus_apart, header->mcus_across - column);
            int mcus = MIN(until_point, until_restart);
            for (int block = 0; block < header->mcu_blocks; block++) {
                int band = header->blocks[block].component;
                int table = header->components[band].dc_table;
                u16 sum = dc[band];
                for (int mcu = 0; mcu < mcus; mcu++)
                    sum += dc_difference(huffman, table, starts[mcu * header->mcu_blocks + block]);
                dc[band] = sum;
            }
            starts += mcus * header->mcu_blocks;
            column += mcus;
            until_restart -= mcus;
        }
    return true;
}
