// Copies scattered pieces of memory. Each is asked for early, so that their loads overlap.
#pragma once

#include "common.h"

// Lays the records at these offsets end to end. It refuses one that is not within the source.
bool gather_records(const u8 *source, size_t source_size, const int64_t *offsets, size_t count,
                    size_t record_size, u8 *out);

// Copies each range to its own place. The ranges must be within the source.
void copy_ranges(const u8 *source, const int64_t *starts, const int64_t *stops, size_t count,
                 u8 *const *places);
