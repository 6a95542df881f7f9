// The types that every file of the kernel uses.
//
// A function that returns false has refused its input, because that is damaged or unusual or there
// is no memory for it. The caller in Python then takes the path without the kernel.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian CPU."
#endif

#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define DIVIDE_UP(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (DIVIDE_UP(a, b) * (b))

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int16_t i16;
typedef int32_t i32;

// Vector loops read and write whole vectors, so each row that they touch has this room after it.
enum { ROW_SLACK = 64 };

// Pixels in any layout. The steps are in bytes, and may be negative.
typedef struct {
    u8 *first;
    int width;
    int height;
    int bands;
    ptrdiff_t row_step;
    ptrdiff_t column_step;
    ptrdiff_t band_step;
} Image;

typedef struct {
    int left;
    int top;
    int width;
    int height;
} Box;

// Memory that is kept from one image to the next.
typedef struct {
    void *memory;
    size_t size;
} Buffer;

// The buffer's memory, with room for `size` bytes, or NULL. What it held may be lost.
static inline void *reserve(Buffer *buffer, size_t size) {
    if (size > buffer->size) {
        free(buffer->memory);
        buffer->memory = malloc(size);
        buffer->size = buffer->memory ? size : 0;
    }
    return buffer->memory;
}

// An image in `buffer` in which each row holds one band after another. Its `first` may be NULL.
static inline Image planar_image(Buffer *buffer, int width, int height, int bands) {
    ptrdiff_t pitch = ROUND_UP(width, 32);
    u8 *first = reserve(buffer, pitch * bands * height + ROW_SLACK);
    return (Image){first, width, height, bands, pitch * bands, 1, pitch};
}

INLINE u8 *row_of(const Image *image, int row, int band) {
    return image->first + row * image->row_step + band * image->band_step;
}

// ITU-R 601, as Pillow has it.
INLINE u8 grey_of(u8 red, u8 green, u8 blue) {
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16;
}

INLINE u8 clamped(i32 value) {
    return MIN(MAX(value, 0), 255);
}
