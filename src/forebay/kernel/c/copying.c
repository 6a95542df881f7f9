#include "copying.h"

enum {
    LINE = 64,
    RECORDS_AHEAD = 12,
    RANGES_AHEAD = 3,
    MOST_PREFETCHED = 512, // Further on, the CPU finds the run by itself.
};

INLINE void prefetch(const u8 *first, size_t size) {
    for (size_t at = 0; at < MIN(size, MOST_PREFETCHED); at += LINE)
        __builtin_prefetch(first + at);
    __builtin_prefetch(first + size - (size > 0));
}

INLINE void gather(const u8 *source, const int64_t *offsets, size_t count, size_t size, u8 *out) {
    for (size_t at = 0; at < count; at++) {
        prefetch(source + offsets[MIN(at + RECORDS_AHEAD, count - 1)], size);
        memcpy(out + at * size, source + offsets[at], size);
    }
}

bool gather_records(const u8 *source, size_t source_size, const int64_t *offsets, size_t count,
                    size_t record_size, u8 *out) {
    u64 last = 0;
    for (size_t at = 0; at < count; at++)
        last = MAX(last, (u64)offsets[at]);
    if (record_size > source_size || last > source_size - record_size)
        return false;
    if (record_size == 8) // A size that the compiler knows takes no call.
        gather(source, offsets, count, 8, out);
    else if (record_size == 4)
        gather(source, offsets, count, 4, out);
    else
        gather(source, offsets, count, record_size, out);
    return true;
}

void copy_ranges(const u8 *source, const int64_t *starts, const int64_t *stops, size_t count,
                 u8 *const *places) {
    for (size_t at = 0; at < count; at++) {
        size_t next = MIN(at + RANGES_AHEAD, count - 1);
        if (stops[next] > starts[next])
            prefetch(source + starts[next], stops[next] - starts[next]);
        if (stops[at] > starts[at])
            memcpy(places[at], source + starts[at], stops[at] - starts[at]);
    }
}
