#include "numbers.h"

#include <stdio.h>

enum {
    MOST_INTEGER_DIGITS = 18,
    MOST_WHOLE_FLOAT_DIGITS = 15, // A longer whole number may be an id, which a double would round.
    DIGITS_IN_64_BITS = 19,
    MOST_DIGITS = 64,
    LARGEST_EXPONENT = 230, // With `MOST_DIGITS`, this keeps clear of infinity and subnormals.
    EXACT_TENS = 23,
    EXACT_FIVES = 28,
};

static const double TENS[EXACT_TENS] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                        1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                        1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

INLINE bool is_digit(u8 byte) {
    return (u8)(byte - '0') < 10;
}

INLINE bool is_break(u8 byte) {
    return byte == '\n' || byte == '\r';
}

INLINE const u8 *add_digits(const u8 *at, u64 *number) {
    for (; is_digit(*at); at++)
        *number = *number * 10 + (*at - '0');
    return at;
}

// The double nearest to number / 10^places. The remainder's bit breaks ties as the true value
// would.
static double divided(u64 number, int places) {
    u64 fives = 1;
    for (int left = places; left; left--)
        fives *= 5;
    int first_shift = __builtin_clzll(number);
    int second_shift = 63 - __builtin_clzll(fives);
    unsigned __int128 scaled = (unsigned __int128)(number << first_shift) << second_shift;
    u64 quotient = scaled / fives;
    quotient |= (unsigned __int128)quotient * fives != scaled;
    u64 scale_bits = (u64)(1023 - first_shift - second_shift - places) << 52;
    double scale;
    memcpy(&scale, &scale_bits, sizeof scale);
    return (double)quotient * scale;
}

// The C library's result. It is given no decimal mark, since it would expect the locale's.
static double by_library(const u8 *first, const u8 *end, int exponent) {
    char text[MOST_DIGITS + 16];
    char *at = text;
    for (; first < end; first++)
        if (is_digit(*first))
            *at++ = *first;
    snprintf(at, 16, "e%d", exponent);
    return strtod(text, NULL);
}

// Each of these functions gives the position after what it has read, or NULL if it refuses that.

static const u8 *read_exponent(const u8 *at, int *exponent) {
    bool is_negative = *at == '-';
    at += is_negative || *at == '+';
    u64 number = 0;
    const u8 *end = add_digits(at, &number);
    if (end == at || end - at > 3 || number > LARGEST_EXPONENT)
        return NULL;
    *exponent += is_negative ? -(int)number : (int)number;
    return end;
}

INLINE const u8 *read_number(const u8 *at, int kind, u8 decimal_mark, u64 *cell) {
    u64 is_negative = *at == '-';
    const u8 *first = at + is_negative;
    u64 number = 0;
    at = add_digits(first, &number);
    ptrdiff_t digits = at - first;
    if (RARELY(!digits || ((digits > 1) & (*first == '0'))))
        return NULL;
    if (kind == INTEGER) {
        *cell = is_negative ? -number : number;
        return digits <= MOST_INTEGER_DIGITS ? at : NULL;
    }
    ptrdiff_t places = 0;
    if (*at == decimal_mark) {
        const u8 *fraction = at + 1;
        at = add_digits(fraction, &number);
        places = at - fraction;
        digits += places;
        if (RARELY(!places || digits > MOST_DIGITS))
            return NULL;
    } else if (digits > MOST_WHOLE_FLOAT_DIGITS) {
        return NULL;
    }
    const u8 *digits_end = at;
    int exponent = -places;
    if (RARELY((*at | 32) == 'e') && !(at = read_exponent(at + 1, &exponent)))
        return NULL;
    if (RARELY(digits > DIGITS_IN_64_BITS)) // Those of 0.00123 that are zeros take no room.
        for (const u8 *zero = first; zero < digits_end && (*zero == '0' || !is_digit(*zero));
             zero++)
            digits -= *zero == '0';
    double value;
    bool is_divided = digits <= DIGITS_IN_64_BITS && exponent <= 0;
    if (is_divided && number <= UINT64_C(1) << 53 && -exponent < EXACT_TENS)
        value = (int64_t)number / TENS[-exponent]; // Both are exact, so this rounds only once.
    else if (is_divided && number && -exponent < EXACT_FIVES)
        value = divided(number, -exponent);
    else
        value = by_library(first, digits_end, exponent);
    memcpy(cell, &value, sizeof value);
    *cell |= is_negative << 63;
    return at;
}

static const u8 *pass_over(const u8 *at, const u8 *end, const RowLayout *layout) {
    if (*at != layout->quote) {
        while (*at != layout->delimiter && !is_break(*at))
            at++;
        return at;
    }
    do { // A doubled quote ends one such stretch, and begins the next.
        if (!(at = memchr(at + 1, layout->quote, end - at - 1)))
            return NULL;
    } while (*++at == layout->quote);
    return at;
}

static bool is_missing(const u8 *first, size_t size, const RowLayout *layout) {
    const u8 *end = layout->missing + layout->missing_size;
    const u8 *word = layout->missing;
    for (const u8 *stop; (stop = memchr(word, '\n', end - word)); word = stop + 1)
        if ((size_t)(stop - word) == size && !memcmp(word, first, size))
            return true;
    return false;
}

// A field that is not a bare number: one in quotes, or a missing value.
static const u8 *read_unusual(const u8 *at, const u8 *end, const RowLayout *layout,
                              const Field *field, Numbers *out, u64 *cell) {
    const u8 *stop = pass_over(at, end, layout);
    if (!stop)
        return NULL;
    bool is_quoted = *at == layout->quote;
    const u8 *first = at + is_quoted;
    const u8 *last = stop - is_quoted;
    if (read_number(first, field->kind, layout->decimal_mark, cell) == last)
        return stop;
    *cell = NO_VALUE;
    out->lacks_integers |= field->kind == INTEGER;
    return is_missing(first, last - first, layout) ? stop : NULL;
}

static const u8 *read_row(const u8 *at, const u8 *end, const RowLayout *layout, Numbers *out,
                          u64 *cells) {
    const u8 delimiter = layout->delimiter;
    const u8 decimal_mark = layout->decimal_mark;
    const Field *last = layout->fields + layout->width - 1;
    for (const Field *field = layout->fields;; field++) {
        const u8 *stop;
        if (field->kind == PASSED_OVER)
            stop = pass_over(at, end, layout);
        else if (RARELY(!(stop = read_number(at, field->kind, decimal_mark, cells + field->cell))))
            stop = read_unusual(at, end, layout, field, out, cells + field->cell);
        if (RARELY(!stop))
            return NULL;
        if (field == last)
            return is_break(*stop) ? stop : NULL;
        if (RARELY(*stop != delimiter))
            return NULL;
        at = stop + 1;
    }
}

// No loop reads past a line break, so the text's last byte stops them all.
static bool is_safe(const u8 *text, size_t size, const RowLayout *layout, const Numbers *out) {
    for (size_t at = 0; at < layout->width; at++)
        if (layout->fields[at].cell < 0 || (size_t)layout->fields[at].cell >= out->width)
            return false;
    return size && is_break(text[size - 1]) && layout->width && !is_break(layout->delimiter) &&
           !is_break(layout->decimal_mark) && !is_break(layout->quote);
}

bool parse_numbers(const u8 *text, size_t size, const RowLayout *layout, Numbers *out) {
    if (!is_safe(text, size, layout, out))
        return false;
    const u8 *end = text + size;
    size_t row = 0;
    for (const u8 *at = text; at < end; at++) {
        if (is_break(*at))
            continue;
        if (row == out->rows ||
            !(at = read_row(at, end, layout, out, out->cells + row * out->width)))
            return false;
        row++;
    }
    return row == out->rows;
}
