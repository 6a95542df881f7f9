#include "huffman.h"

enum {
    LARGEST_SIZE = 11, // Of a value, in bits. Two codes and their values then fit one `peek`.
    // A batch that begins inside the data reads fewer bytes than this past their end.
    OVERRUN = BATCH_BLOCKS * 64 * 4 + 64,
    FIRST_RESTART = 0xD0,
    END_OF_IMAGE = 0xD9,
};

static Answer *fill(Answer *next, Answer answer, int count) {
    for (int at = 0; at < count; at++)
        next[at] = answer;
    return next + count;
}

static bool build_table(Huffman *huffman, int table, const u8 *counts) {
    LongCodes *codes = &huffman->long_codes[table];
    Answer *next = huffman->lookup + (table << LOOKUP_BITS);
    Answer *end = next + (1 << LOOKUP_BITS);
    codes->symbols = counts + 16;
    u32 code = 0;
    int number = 0;
    for (int length = 1; length <= 16; length++) {
        code <<= 1;
        codes->offsets[length] = number - (i32)code;
        for (int left = counts[length - 1]; left; left--) {
            int symbol = codes->symbols[number++];
            int size = table < FIRST_AC_TABLE ? symbol : symbol & 15;
            if ((code + 1) >> length || size > LARGEST_SIZE) // No code may be all ones.
                return false;
            for (int positive = 0; length < LOOKUP_BITS && positive < 2; positive++) {
                Answer answer = answer_for(table, symbol, length, code, positive);
                next = fill(next, answer, 1 << (LOOKUP_BITS - length - 1));
            }
            code++;
        }
        codes->ends[length] = code;
    }
    fill(next, (Answer){0}, end - next);
    return true;
}

static void map_places(Huffman *huffman, const Header *header, const u8 slots[64]) {
    u64 layout = slots[1];
    for (int block = 0; block < header->mcu_blocks; block++) {
        Component component = header->components[header->blocks[block].component];
        layout = layout << 5 | component.dc_table << 3 | component.ac_table;
    }
    if (layout == huffman->layout)
        return;
    huffman->layout = layout;
    huffman->mcu_blocks = header->mcu_blocks;
    huffman->batch_mcus = BATCH_BLOCKS / header->mcu_blocks;
    int blocks = huffman->batch_mcus * header->mcu_blocks;
    for (int block = 0; block < blocks; block++) {
        Component component =
            header->components[header->blocks[block % header->mcu_blocks].component];
        for (int number = 0; number < 64; number++) {
            int place = block * 64 + number;
            int table = number ? component.ac_table : component.dc_table;
            huffman->places[place].table = table << LOOKUP_BITS;
            huffman->places[place].limit = (block + 1) * 64;
            huffman->places[place + 1].slot = block * 64 + slots[number];
        }
    }
    huffman->places[blocks * 64].table = FULL_TABLE << LOOKUP_BITS;
    huffman->places[IDLE_PLACE].table = IDLE_TABLE << LOOKUP_BITS;
    huffman->places[IDLE_PLACE].limit = IDLE_PLACE;
    huffman->places[IDLE_PLACE].slot = BATCH_BLOCKS * 64;
}

void prepare_false_tables(Huffman *huffman) {
    fill(huffman->lookup + (FULL_TABLE << LOOKUP_BITS), (Answer){0}, 1 << LOOKUP_BITS);
    fill(huffman->lookup + (IDLE_TABLE << LOOKUP_BITS), (Answer){.passed = 1}, 1 << LOOKUP_BITS);
}

bool prepare_tables(Huffman *huffman, const Header *header, const u8 slots[64]) {
    bool used[HUFFMAN_TABLES] = {false};
    for (int band = 0; band < header->bands; band++) {
        used[header->components[band].dc_table] = true;
        used[header->components[band].ac_table] = true;
    }
    for (int table = 0; table < HUFFMAN_TABLES; table++)
        if (used[table] && !build_table(huffman, table, header->huffman_tables[table]))
            return false;
    map_places(huffman, header, slots);
    huffman->bits = 0;
    huffman->is_whole = false;
    return true;
}

bool unstuff(Huffman *huffman, const Header *header, Buffer *buffer, u32 wanted_bits) {
    if (huffman->is_whole || wanted_bits < huffman->bits)
        return true;
    size_t intervals = DIVIDE_UP(header->mcus_across * header->mcus_down, header->restart_mcus);
    u32 *restarts = reserve(buffer, (intervals + 1) * sizeof(u32) + header->coded_size + OVERRUN);
    if (!restarts)
        return false;
    u8 *data = (u8 *)(restarts + intervals + 1);
    const u8 *next = header->coded;
    const u8 *end = next + header->coded_size;
    size_t size = 0;
    size_t markers = 0;
    restarts[0] = 0;
    while (size <= wanted_bits / 8 && !huffman->is_whole) {
        const u8 *mark = memchr(next, 0xFF, end - next);
        if (!mark || mark + 1 == end)
            return false;
        memcpy(data + size, next, mark + 1 - next);
        size += mark - next;
        next = mark + 2;
        if (mark[1] == 0)
            size++; // The 0xFF is data.
        else if (mark[1] == FIRST_RESTART + markers % 8 && markers + 1 < intervals)
            restarts[++markers] = 8 * size;
        else if (mark[1] == END_OF_IMAGE && markers + 1 == intervals)
            huffman->is_whole = true;
        else
            return false;
    }
    memset(data + size, 0, OVERRUN);
    restarts[intervals] = 8 * size;
    huffman->data = data;
    huffman->bits = 8 * size;
    huffman->restarts = restarts;
    return true;
}
