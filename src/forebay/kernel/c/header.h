// A JPEG's header: where its tables and its coded data are, and how its blocks are arranged.
//
// A block is 8 x 8 samples of one component. An MCU is the few blocks that cover one small area in
// all components. The coded data hold the MCUs row by row.
#pragma once

#include "common.h"

enum { MOST_MCU_BLOCKS = 10, HUFFMAN_TABLES = 8, FIRST_AC_TABLE = 4 };

typedef struct {
    int blocks_across; // In one MCU.
    int blocks_down;
    int dc_table;
    int ac_table;
    const u8 *quantisers; // 64 of them, in zigzag order.
} Component;

// One of an MCU's blocks, and its place among its component's blocks in that MCU.
typedef struct {
    int component;
    int column;
    int row;
} McuBlock;

// Its pointers point into the file.
typedef struct {
    int width;
    int height;
    int bands;
    Component components[3];
    McuBlock blocks[MOST_MCU_BLOCKS];
    int mcu_blocks;
    int mcus_across;
    int mcus_down;
    int restart_mcus; // The MCUs between restart markers. All of them if there is no marker.
    const u8 *huffman_tables[HUFFMAN_TABLES]; // Each has 16 counts of codes, then the symbols.
    const u8 *exif;
    size_t exif_size;
    const u8 *coded;
    size_t coded_size; // Up to the end of the file.
} Header;

// Takes only 8-bit grey or YCbCr in one Huffman-coded scan, with nothing odd before it.
bool read_header(Header *header, const u8 *file, size_t size);
