// The order of the operations on doubles decides how weights are rounded, and so shows in pixels.
// For the same reason the kernel is compiled with -ffp-contract=off.

#include "filter.h"

#include <math.h>

enum { LARGEST_SHIFT = 21 }; // Sums of weighted bytes then fit 32 bits.

static double sinc(double x) {
    double angle = x * 3.14159265358979323846;
    return x == 0 ? 1 : sin(angle) / angle;
}

INLINE double weight_at(Interpolation interpolation, double offset) {
    double x = fabs(offset);
    if (interpolation == BILINEAR)
        return x < 1 ? 1 - x : 0;
    if (interpolation == LANCZOS)
        return offset >= -3 && offset < 3 ? sinc(offset) * sinc(offset / 3) : 0;
    if (x < 1) // Catmull and Rom's spline.
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// Fill `exact` with `taps` weights for each new pixel, which add up to one. Returns the largest.
static double find_weights(Filter *filter, double *exact, size_t taps, Interpolation interpolation,
                           int whole, Extent extent) {
    double step = (extent.start + extent.length - extent.start) / filter->count;
    double radius = interpolation * MAX(step, 1);
    double narrowing = 1 / MAX(step, 1);
    double largest = 0;
    for (int number = 0; number < filter->count; number++) {
        double *weights = exact + number * taps;
        double centre = extent.start + (number + 0.5) * step;
        int start = MAX(centre - radius, 0);
        int stop = MIN((int)(centre + radius) + 1, whole);
        int length = 0;
        double sum = 0;
        for (int x = start; x < stop; x++) {
            double weight = weight_at(interpolation, (x - (centre - 0.5)) * narrowing);
            weights[length] = weight;
            sum += weight;
            bool leads = !length && weight == 0;
            start += leads;
            length += !leads;
        }
        while (length && weights[length - 1] == 0)
            length--;
        for (int tap = 0; tap < length; tap++) {
            weights[tap] /= sum;
            largest = MAX(largest, weights[tap]);
        }
        filter->starts[number] = start;
        filter->lengths[number] = length;
        filter->pairs = MAX(filter->pairs, DIVIDE_UP(length, 2));
    }
    return largest;
}

bool make_filter(Filter *filter, Buffer *buffer, Interpolation interpolation, int whole,
                 Extent extent, int count) {
    // The extent must not pass the line's ends, even by a rounding error.
    extent.start = MAX(extent.start, 0.0);
    extent.length = MIN(extent.length, (whole - extent.start) * (1 - 1e-12));
    if (!(extent.start + extent.length > extent.start))
        return false;
    size_t stride = ROUND_UP(count, 8);
    size_t taps = 2 * (size_t)(interpolation * MAX(extent.length / count, 1)) + 6;
    size_t pixel_bytes = taps * (sizeof(double) + sizeof(i16)) + 2 * sizeof(i32);
    double *exact = reserve(buffer, stride * pixel_bytes);
    if (!exact)
        return false;
    *filter = (Filter){.count = count, .stride = stride, .is_compact = true};
    filter->starts = (i32 *)(exact + stride * taps);
    filter->lengths = filter->starts + stride;
    filter->weights = (i16(*)[2])(filter->lengths + stride);

    double largest = find_weights(filter, exact, taps, interpolation, whole, extent);
    while (filter->shift < LARGEST_SHIFT && largest * (2 << filter->shift) < INT16_MAX + 0.5)
        filter->shift++;
    memset(filter->weights, 0, filter->pairs * stride * sizeof *filter->weights);
    for (int number = 0; number < count; number++)
        for (int tap = 0; tap < filter->lengths[number]; tap++) {
            double weight = exact[number * taps + tap] * (1 << filter->shift);
            filter->weights[tap / 2 * stride + number][tap % 2] = weight + copysign(0.5, weight);
        }
    for (int number = 0; number < filter->stride; number++) {
        filter->starts[number] = filter->starts[MIN(number, count - 1)];
        int offset = filter->starts[number] - filter->starts[number / 4 * 4];
        filter->is_compact &= offset >= 0 && offset < 15;
    }
    return true;
}
